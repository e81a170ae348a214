"""The measurements behind `bench`. docs/bench.md gives the method. Nothing here is public."""
