"""A map in another number format."""

from tvm import te

from tvm_mrcnn.ops.coding import narrowed, widened


def recoded(x: te.Tensor, factor: te.Tensor, *, dtype: str) -> te.Tensor:
    """`factor` is each channel's old step over its new one."""
    return te.compute(x.shape, lambda row, c: narrowed(widened(x[row, c]) * factor[c], dtype), "recoded")
