"""The builder of a Relax function, and the one library of layers that models and importers share."""
