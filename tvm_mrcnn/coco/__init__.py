"""COCO annotations, results and average precision."""
