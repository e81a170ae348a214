"""Reads checkpoints and their configs, as data, into a ModelSpec. docs/checkpoints.md says what is accepted."""

from tvm_mrcnn.checkpoints.loading import from_state, load

__all__ = ["from_state", "load"]
