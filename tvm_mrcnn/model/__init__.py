"""Mask R-CNN as a Relax function, a file per stage. It sees plain settings and canonical weights."""
