"""Winograd convolution."""

from dataclasses import dataclass

from tvm import s_tir

from tvm_mrcnn.ops import winograd as ops
from tvm_mrcnn.ops.compute import i64
from tvm_mrcnn.ops.conv import Conv, Tiling, pack_bias
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.llvm.tiles import LINE, SumLoop, vectorize_rows
from tvm_mrcnn.schedules.lowering import Lowering
from tvm_mrcnn.targets import Target


@dataclass(frozen=True)
class WinogradKnobs:
    patch: int
    rows: int
    vectors: int
    tiles: int
    shared: bool
    unroll: int = 4
    prefetch: int = 7


def build(op: Conv, knobs: WinogradKnobs, target: Target) -> Kernel:
    panel, m = knobs.vectors * target.lanes, knobs.patch
    low = Lowering(ops.winograd(op, Tiling(knobs.rows, panel, knobs.tiles, 1 if knobs.shared else 2), m))
    _schedule(low, op, knobs, target.lanes)
    return Kernel(
        low.kernel(),
        f"winograd{m}_{op.channels}_{op.outputs}",
        lambda weight, bias: [ops.pack_weight(op, panel, m, weight), pack_bias(op, bias)],
        flops_per_row=2 * op.stored_channels * op.stored_outputs * ((m + 2) / m) ** 2,
        overwrites=1 if op.residual == "same" else None,
    )


def _schedule(low: Lowering, op: Conv, knobs: WinogradKnobs, lanes: int) -> None:
    sch, stage = low.sch, low.sch.get_sblock
    product, spectrum, result = stage("product"), stage("spectrum"), stage("result")

    block, tile, row, i, j, panel, k = sch.get_loops(result)
    vector, lane = sch.split(k, [None, lanes])
    sch.reorder(tile, row, panel, vector, i, j, lane)
    sch.unroll(j)
    sch.vectorize(lane)
    _half(sch, stage("half_out"), vector, -4, -3)
    sch.compute_at(stage("target"), row)
    out_patches = tile, row

    sch.compute_at(product, block, preserve_unit_loops=True)
    sch.compute_at(spectrum, block, preserve_unit_loops=True)
    *_, u, v, tile, row, c = sch.get_loops(spectrum)
    vector, lane = sch.split(c, [None, lanes])
    sch.reorder(tile, row, vector, u, v, lane)
    sch.unroll(v)
    sch.vectorize(lane)
    _half(sch, stage("half_in"), vector, -3, -2)
    sch.compute_at(stage("patch"), sch.get_loops(stage("half_in"))[-3], preserve_unit_loops=True)
    sch.set_scope(stage("patch"), 0, "local")
    *_, i, _, lane = sch.get_loops(stage("patch"))
    sch.unroll(i)
    sch.vectorize(lane)
    sch.compute_at(stage("origin"), row)
    in_patches = tile, row

    *_, u, v, tile, row, panel, k, c = sch.get_loops(product)
    sch.reorder(u, v, panel, tile, c, row, k)
    store = sch.cache_write(product, 0, "local")
    sch.reverse_compute_at(store, tile, preserve_unit_loops=True)
    vectorize_rows(sch, store, lanes, 2)
    vectorize_rows(sch, product, lanes)
    total = SumLoop(low, c, knobs.unroll)
    frequency, gather, scatter = sch.fuse(u, v), sch.fuse(*in_patches), sch.fuse(*out_patches)
    for loop in (gather, frequency, scatter) if knobs.shared else (block,):
        sch.parallel(loop)
    sch.storage_align(spectrum, 0, 2, 2 * LINE, LINE)
    sch.storage_align(store, 0, 2, 2 * LINE, LINE)
    sch.decompose_reduction(product, total.outer)
    tiles = low.compute.derived.get("block_tiles", i64(1))
    low.limit(tile, tiles)
    low.limit(gather, tiles * knobs.rows)
    low.limit(scatter, tiles * knobs.rows)

    width, n = knobs.vectors * lanes, knobs.patch + 2
    panels = op.stored_outputs // width
    f, p, t, b = low.index(frequency), low.index(panel), low.index(tile), low.index(block)
    if knobs.prefetch & 1:
        total.stream("weight", [0, f, p + 1, 0, 0], total.depth * width, t, tiles, knobs.tiles * 2 // 3)
    if knobs.prefetch & 2:
        total.tile("product", [0, 0, f, t + 1, 0, p, 0], knobs.rows, width, op.stored_outputs)
    if knobs.prefetch & 4:
        total.stream("spectrum", [0, 0, f + 1, t, 0, 0], knobs.rows * total.depth, p, i64(panels), panels)


def _half(sch: s_tir.Schedule, half: object, at: object, transformed: int, other: int) -> None:
    """The first pass of a transform, for one vector of channels: a loop over columns that does each in registers."""
    sch.compute_at(half, at, preserve_unit_loops=True)
    sch.set_scope(half, 0, "local")
    loops = sch.get_loops(half)
    sch.reorder(loops[other], loops[transformed])
    sch.unroll(loops[transformed])
    sch.vectorize(loops[-1])
