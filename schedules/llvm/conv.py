"""Direct convolution, plain or deformable, and dense layers."""

from dataclasses import dataclass

from tvm import s_tir, tirx

from tvm_mrcnn.ops import conv as ops
from tvm_mrcnn.ops.compute import i64
from tvm_mrcnn.ops.conv import Conv, Tiling
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.schedules.llvm.tiles import SumLoop, default_tile, vectorize_rows
from tvm_mrcnn.schedules.lowering import Loop, Lowering
from tvm_mrcnn.targets import Target


@dataclass(frozen=True)
class DirectKnobs:
    rows: int  # of the register tile
    vectors: int
    tiles: int  # per block, at most
    depth: int  # input channels summed in one pass over a block; 0 takes the whole sum in one
    panels: int  # that share such a pass
    unroll: int = 4
    prefetch: int = 7

    @classmethod
    def default(cls, op: Conv, target: Target) -> "DirectKnobs":
        rows, vectors = default_tile(target, op.stored_outputs)
        return cls(rows, vectors, 16, 0, 1)


def build(op: Conv, knobs: DirectKnobs, target: Target) -> Kernel:
    panel = knobs.vectors * target.lanes
    low = Lowering(ops.conv(op, Tiling(knobs.rows, panel, knobs.tiles, 2 if op.gathers else 1)))
    _schedule(low, op, knobs, target.lanes)
    kind = "dcn" if op.deformation else "conv"
    return Kernel(
        low.kernel(),
        f"{kind}{op.window.kernel[0]}x{op.window.kernel[1]}_{op.channels}_{op.outputs}",
        lambda weight, bias: [ops.pack_weight(op, panel, weight), ops.pack_bias(op, bias)],
        flops_per_row=2 * op.window.taps * ops.panel_depth(op, panel) * op.stored_outputs,
        overwrites=1 + bool(op.deformation) if op.residual == "same" else None,
    )


def _schedule(low: Lowering, op: Conv, knobs: DirectKnobs, lanes: int) -> None:
    sch, stage = low.sch, low.sch.get_sblock
    product, result = stage("product"), stage("result")
    if not op.gathers:
        sch.compute_inline(stage("columns"))

    # block > band of panels > [pass over the channels >] panel > tile > the sum > registers
    block, tile, row, panel, k = sch.get_loops(result)
    band, panel = sch.split(panel, [None, knobs.panels])
    sch.reorder(block, band, panel, tile, row, k)
    tile_loops = [tile]
    if knobs.depth:
        sch.compute_at(product, band, preserve_unit_loops=True)
        *_, tile, row, panel, k, ky, kx, c = sch.get_loops(product)
        passes, c = sch.split(c, [None, knobs.depth])
        sch.reorder(ky, kx, passes, panel, tile, c, row, k)
        tile_loops.append(tile)
    else:
        sch.compute_at(product, tile, preserve_unit_loops=True)
        sch.set_scope(product, 0, "local")
        *_, row, _, k, ky, kx, c = sch.get_loops(product)
        sch.reorder(ky, kx, c, row, k)
    vectorize_rows(sch, product, lanes)
    vectorize_rows(sch, result, lanes)
    total = SumLoop(low, c, knobs.unroll)

    if op.gathers:
        tile_loops.append(_schedule_columns(sch, op, block, lanes))
    tables = ["origin"] * (not op.gathers and op.window != Window()) + ["coarse"] * (op.residual == "upsampled")
    for name in tables:
        sch.compute_at(stage(name), band, preserve_unit_loops=True)
        tile_loops.append(sch.get_loops(stage(name))[-2])
    if op.gathers:  # a block's columns serve all its bands
        sch.parallel(block)
        b, n = low.index(block), low.index(band)
    else:
        bands = sch.get(band).extent
        task = sch.fuse(block, band)
        sch.parallel(task)
        b, n = tirx.truncdiv(low.index(task), bands), tirx.truncmod(low.index(task), bands)
    sch.decompose_reduction(product, ky)
    tiles = low.compute.derived.get("block_tiles", i64(1))
    for loop in tile_loops:
        low.limit(loop, tiles)

    weight, width = "weight", knobs.vectors * lanes
    t, p, panels = low.index(tile), n * knobs.panels + low.index(panel), op.stored_outputs // width
    usual = knobs.tiles * 2 // 3
    if knobs.prefetch & 1 and knobs.depth:
        wraps = low.index(panel) == knobs.panels - 1
        channel = (low.index(passes) + i64(wraps)) * knobs.depth
        start = [tirx.Select(wraps, p + 1 - knobs.panels, p + 1), low.index(ky), low.index(kx), channel, 0]
        total.stream(weight, start, knobs.depth * width, t, tiles, usual)
    elif knobs.prefetch & 1:
        taps, tap = op.window.taps, low.index(ky) * op.window.kernel[1] + low.index(kx)
        start = [tirx.truncmod(p + 1, panels), 0, 0, 0, 0]
        total.stream(weight, start, taps * total.depth * width, t * taps + tap, tiles * taps, usual * taps)
    below = (b * tiles + t + 1) * knobs.rows
    if knobs.prefetch & 2 and not knobs.depth and op.window.taps == 1:
        touched = "residual" if op.residual == "same" else "output"
        total.tile(touched, [below, p * width], knobs.rows, width, op.stored_outputs)
    if knobs.prefetch & 4 and op.window == Window() and not op.gathers:
        if knobs.depth:
            total.tile("x", [below, low.index(passes) * knobs.depth], knobs.rows, knobs.depth, op.stored_channels)
        else:
            start = [((b + 1) * tiles + t) * knobs.rows, 0]
            total.stream("x", start, knobs.rows * op.stored_channels, p, i64(panels), panels)


def _schedule_columns(sch: s_tir.Schedule, op: Conv, block: Loop, lanes: int) -> Loop:
    """Gather a block's columns ahead of its products. Returns the loop over tiles."""
    columns = sch.get_sblock("columns")
    sch.compute_at(columns, block, preserve_unit_loops=True)
    *_, tile, row, _, _, c = sch.get_loops(columns)
    for name in ("corner_row", "corner_weight") if op.deformation else ("origin",):
        table = sch.get_sblock(name)
        sch.compute_at(table, row, preserve_unit_loops=True)
        if op.deformation:
            sch.unroll(sch.get_loops(table)[-1])
    shared = op.channels // op.deformation.groups if op.deformation and op.deformation.groups > 1 else lanes
    if shared % lanes == 0 and op.stored_channels % lanes == 0:
        sch.vectorize(sch.split(c, [None, lanes])[1])
    return tile
