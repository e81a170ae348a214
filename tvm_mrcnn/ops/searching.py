"""Finding the set elements of a mask, with counts in two levels so that no stage is sequential."""

from tvm import te, tirx

from tvm_mrcnn.ops.compute import Expr, i64

_BLOCK = 128


def _flag(mask: te.Tensor, index: Expr) -> Expr:
    return tirx.if_then_else(index < mask.shape[0], i64(mask[index]), i64(0))


def block_ends(mask: te.Tensor) -> te.Tensor:
    """How many elements are set up to the end of each block. There is at least one block."""
    blocks = mask.shape[0] // _BLOCK + 1
    i, other = te.reduce_axis((0, _BLOCK), "i"), te.reduce_axis((0, blocks), "other")
    counts = te.compute((blocks,), lambda b: te.sum(_flag(mask, b * _BLOCK + i), i), "counts")
    return te.compute((blocks,), lambda b: te.sum(i64(other <= b) * counts[other], other), "ends")


def set_count(ends: te.Tensor) -> te.Tensor:
    return te.compute((1,), lambda _: ends[ends.shape[0] - 1], "total")


def set_positions(mask: te.Tensor, ends: te.Tensor, count: Expr) -> te.Tensor:
    """The index of each set element, in rising order."""
    i, j = te.reduce_axis((0, _BLOCK), "i"), te.reduce_axis((0, _BLOCK), "j")
    b = te.reduce_axis((0, ends.shape[0]), "b")
    later = te.compute(
        (ends.shape[0] * _BLOCK,),
        lambda at: te.sum(i64(i > at % _BLOCK) * _flag(mask, at // _BLOCK * _BLOCK + i), i),
        "later",
    )
    block = te.compute((count,), lambda k: te.sum(i64(ends[b] <= k), b), "block")
    within = te.compute(
        (count,), lambda k: te.sum(i64(ends[block[k]] - later[block[k] * _BLOCK + j] <= k), j), "within"
    )
    return te.compute((count,), lambda k: block[k] * _BLOCK + within[k], "positions")
