"""The backward kernels. No two threads add to one place, so results do not depend on the number of threads."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from tvm_mrcnn.ops import conv_gradients, roi_pool_gradients
from tvm_mrcnn.ops.compute import Compute
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.schedules.llvm.tiles import default_tile, largest_divisor, vectorize_rows
from tvm_mrcnn.schedules.lowering import Loop, Lowering
from tvm_mrcnn.targets import Target

# A scatter's threads each own so many channels, at most. Each works out every position anew, so fewer would cost more.
_OWNED_CHANNELS = 64


def build(op: Any, target: Target) -> Kernel:
    template = TEMPLATES[type(op)]
    return Kernel(template(op.forward, target), template.__name__.lstrip("_"))


def _pool_map_gradient(op: RoiPool, target: Target) -> tirx.PrimFunc:
    low = Lowering(roi_pool_gradients.map_gradient(op))
    sch, result = low.sch, low.sch.get_sblock("result")
    roi, y, x, i, j, corner, channel = sch.get_loops(result)
    chunk, _ = sch.split(channel, [None, largest_divisor(op.stored_channels // 16, _OWNED_CHANNELS // 16) * 16])
    sch.reorder(chunk, roi, y, x, i, j, corner)
    _tables(sch, j, ["target_row", "target_weight"])
    sample_loops = [i, j]
    if op.mode == "max":
        winner = sch.get_sblock("winner")
        sch.compute_at(winner, x, preserve_unit_loops=True)
        sch.set_scope(winner, 0, "local")
        *_, channel, i, j = sch.get_loops(winner)
        sch.reorder(i, j, channel)
        vectorize_rows(sch, winner, target.lanes, 0)
        _tables(sch, j, ["corner_row", "corner_weight"])
        sample_loops += [i, j]
    vectorize_rows(sch, result, target.lanes)
    _bin_tables(sch, op, roi, x)
    sch.parallel(chunk)
    if op.mode == "max":
        sch.decompose_reduction(winner, i)
    return _adding(_trimmed(low, op, sample_loops))


def _pool_offset_gradient(op: RoiPool, target: Target) -> tirx.PrimFunc:
    low = Lowering(roi_pool_gradients.offset_gradient(op))
    sch, lanes = low.sch, low.sch.get_sblock("lanes")
    roi, _, x, _ = sch.get_loops(sch.get_sblock("result"))
    _tables(sch, x, ["total", "lanes"], unrolled=0)
    *_, axis, lane, i, j, v = sch.get_loops(lanes)
    sch.reorder(i, j, v, axis, lane)
    vectorize_rows(sch, lanes, target.lanes)
    _tables(sch, j, ["corner_row"])
    _tables(sch, j, ["corner_slope"], unrolled=2)
    _bin_tables(sch, op, roi, x)
    sch.parallel(roi)
    sch.decompose_reduction(lanes, i)
    return _trimmed(low, op, [i, j])


def _bin_tables(sch: s_tir.Schedule, op: RoiPool, roi: Loop, column: Loop) -> None:
    _tables(sch, column, ["count", "first"] * (op.sampling_ratio <= 0) + ["start"])
    _tables(sch, roi, ["span"], unrolled=2)


def _trimmed(low: Lowering, op: RoiPool, sample_loops: Sequence[Loop]) -> tirx.PrimFunc:
    if op.sampling_ratio <= 0:
        for loop in sample_loops:
            low.trim(loop)
    return low.kernel()


def _column_gradient(op: Conv, target: Target) -> tirx.PrimFunc:
    return _product(conv_gradients.column_gradient, op, target)


def _weight_gradient(op: Conv, target: Target) -> tirx.PrimFunc:
    return _adding(_product(conv_gradients.weight_gradient, op, target))


def _product(compute: Callable[[Conv, int, int], Compute], op: Conv, target: Target) -> tirx.PrimFunc:
    """A thread takes a panel of one tap, whose operand then stays in cache for all the tiles."""
    rows, vectors = default_tile(target, op.stored_channels) if op.groups == 1 else (8, 1)
    low = Lowering(compute(op, rows, vectors * target.lanes))
    sch, product, result = low.sch, low.sch.get_sblock("product"), low.sch.get_sblock("result")
    panel, ky, kx, tile, _, _ = sch.get_loops(result)
    sch.compute_at(product, tile, preserve_unit_loops=True)
    sch.set_scope(product, 0, "local")
    *_, row, k, total = sch.get_loops(product)
    sch.reorder(total, row, k)
    vectorize_rows(sch, product, target.lanes)
    vectorize_rows(sch, result, target.lanes)
    sch.parallel(sch.fuse(panel, ky, kx))
    sch.decompose_reduction(product, total)
    return low.kernel()


def _columns(op: Conv, target: Target) -> tirx.PrimFunc:
    low = Lowering(conv_gradients.columns(op))
    sch = low.sch
    pixel, _, kx, channel = sch.get_loops(sch.get_sblock("result"))
    _tables(sch, kx, ["corner_row", "corner_weight"])
    _positions(sch, pixel, kx)
    sch.vectorize(sch.split(channel, [None, math.gcd(conv_gradients.group_width(op), target.lanes)])[1])
    sch.parallel(pixel)
    return low.kernel()


def _map_gradient(op: Conv, target: Target) -> tirx.PrimFunc:
    low = Lowering(conv_gradients.map_gradient(op))
    sch, result, span = low.sch, low.sch.get_sblock("result"), conv_gradients.group_width(op)
    pixel, ky, kx, group, corner, channel = sch.get_loops(result)
    lanes = math.gcd(span, target.lanes)
    chunk, _ = sch.split(channel, [None, largest_divisor(span // lanes, min(_OWNED_CHANNELS // lanes, 16)) * lanes])
    sch.reorder(group, chunk, pixel, ky, kx, corner)
    _tables(sch, kx, ["corner_row", "corner_weight"])
    _positions(sch, pixel, kx)
    vectorize_rows(sch, result, lanes)
    sch.parallel(sch.fuse(group, chunk))
    return _adding(low.kernel())


def _offset_gradient(op: Conv, target: Target) -> tirx.PrimFunc:
    low = Lowering(conv_gradients.offset_gradient(op))
    sch, lanes = low.sch, low.sch.get_sblock("lanes")
    pixel, _, _, group, field = sch.get_loops(sch.get_sblock("result"))
    _tables(sch, group, ["corner_slope"], unrolled=2)
    _tables(sch, group, ["dots", "lanes"], unrolled=0)
    *_, corner, lane, v = sch.get_loops(lanes)
    sch.reorder(v, corner, lane)
    vectorize_rows(sch, lanes, math.gcd(conv_gradients.group_width(op), target.lanes))
    _tables(sch, group, ["corner_row"])
    _positions(sch, pixel, group)
    sch.unroll(field)
    sch.parallel(pixel)
    sch.decompose_reduction(lanes, v)
    return low.kernel()


def _positions(sch: s_tir.Schedule, pixel: Loop, sample: Loop) -> None:
    _tables(sch, sample, ["displaced"])
    _tables(sch, pixel, ["position"])


def _tables(sch: s_tir.Schedule, loop: Loop, names: Sequence[str], unrolled: int = 1) -> None:
    """Compute small stages on the stack, in each pass of `loop`, with their last loops unrolled."""
    for name in names:
        table = sch.get_sblock(name)
        sch.compute_at(table, loop, preserve_unit_loops=True)
        sch.set_scope(table, 0, "local")
        loops = sch.get_loops(table)
        for inner in loops[len(loops) - unrolled :]:
            sch.unroll(inner)


def _adding(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func`, with each store to its output made an addition."""
    output = func.params[-1]

    def add(store: tirx.BufferStore) -> tirx.BufferStore:
        if not store.buffer.same_as(output):
            return store
        return tirx.BufferStore(output, tirx.BufferLoad(output, store.indices) + store.value, store.indices)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.BufferStore, add)))


TEMPLATES: dict[type, Callable[[Any, Target], tirx.PrimFunc]] = {
    roi_pool_gradients.PoolMapGradient: _pool_map_gradient,
    roi_pool_gradients.PoolOffsetGradient: _pool_offset_gradient,
    conv_gradients.ColumnGradient: _column_gradient,
    conv_gradients.WeightGradient: _weight_gradient,
    conv_gradients.Columns: _columns,
    conv_gradients.MapGradient: _map_gradient,
    conv_gradients.OffsetGradient: _offset_gradient,
}
