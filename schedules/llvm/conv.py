"""Direct convolution, plain or deformable, and dense layers.

The loops, outermost first: block of pixels, band of panels, [pass over some channels,] panel, tile, the sum, and
the register tile. A thread takes a run of (block, band) pairs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import tirx

from tvm_mrcnn.ops import conv as ops
from tvm_mrcnn.ops import rounding
from tvm_mrcnn.ops.coding import FLOAT32
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, ceil_div, i64
from tvm_mrcnn.ops.conv import Conv, Tiling
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.llvm import zeros
from tvm_mrcnn.schedules.llvm.dot import Instruction, in_order, instruction_of, int16_of, use
from tvm_mrcnn.schedules.llvm.tiles import SumLoop, check_tile, round_rows, start_squares, vectorize_rows
from tvm_mrcnn.schedules.lowering import Block, Loop, Lowering
from tvm_mrcnn.targets import Target


@dataclass(frozen=True)
class DirectKnobs:
    rows: int  # of the register tile
    vectors: int  # of the register tile, and so of a panel of weights
    tiles: int  # per block, at most. Each panel is read once per block
    panels: int = 1  # per band. Gathered columns are built once per band
    depth: int = 0  # channels of one tap per pass, for sums too long for the cache; 0 keeps the sum in registers
    unroll: int = 4
    prefetch: bool = True
    int16: bool = False  # round each block's inputs for 16-bit products. A pass is then one stretch
    sparse: bool = False  # sum only over the channels that are not zero in all of a tile's rows


class _Nest(NamedTuple):
    """Where the innermost sum runs."""

    block: Expr
    panel: Expr  # counted over all bands
    panel_in_band: Expr
    tile: Expr
    tap: Expr
    part: Expr  # the pass within a tap


def build(op: Conv, knobs: DirectKnobs, target: Target) -> Kernel:
    width = check_tile(op, knobs.rows, knobs.vectors, target)
    depth = ops.panel_depth(op, width)
    if op.stored_outputs % (width * knobs.panels) or depth % (knobs.depth or 1) or (knobs.depth and op.groups > 1):
        raise ValueError(f"{knobs} does not divide {op}")
    if knobs.int16:
        instruction = int16_of(op, target)
        if instruction is None or knobs.depth > rounding.LONGEST_STRETCH or knobs.depth % CHANNEL_MULTIPLE:
            raise ValueError(f"{knobs} does not fit {op}")
        stretch = knobs.depth or rounding.stretch_of(depth)
        tiling = Tiling(knobs.rows, width, knobs.tiles, 2, stretch, instruction.dot, target.lanes)
    else:
        instruction = instruction_of(op, target)
        tiling = Tiling(knobs.rows, width, knobs.tiles, 2, knobs.depth, instruction.dot if instruction else FLOAT32)
    if knobs.sparse and not zeros.fits(op, (tiling.depth or depth) // tiling.dot.width, knobs.rows, knobs.unroll):
        raise ValueError(f"{knobs} does not fit {op}")
    instruction = in_order(instruction, target) if knobs.sparse else instruction
    low = Lowering(ops.conv(op, tiling))
    total, nest = _schedule(low, op, knobs, tiling, target.lanes, instruction)
    if knobs.prefetch:
        _prefetch(low, total, nest, op, knobs, tiling)
    return Kernel(
        low.kernel(),
        f"{'dcn' if op.deformation else 'conv'}{op.window.kernel[0]}x{op.window.kernel[1]}_{op.channels}_{op.outputs}"
        + "_int16" * knobs.int16
        + "_sparse" * knobs.sparse,
        lambda weight, bias: ops.pack(op, tiling, weight, bias),
        flops_per_row=2 * op.window.taps * depth * op.stored_outputs,
        overwrites=1 + bool(op.deformation) if op.in_place else None,
    )


def _schedule(
    low: Lowering, op: Conv, knobs: DirectKnobs, tiling: Tiling, lanes: int, instruction: Instruction | None
) -> tuple[SumLoop, _Nest]:
    sch, stage = low.sch, low.sch.get_sblock
    product, result = stage("product"), stage("result")
    converts = op.coding is not None and op.dtype != tiling.dot.operand and not knobs.int16
    if converts or not op.gathers:
        sch.compute_inline(stage("columns"))
    block, tile, row, panel, k = sch.get_loops(result)
    band, panel = sch.split(panel, [None, knobs.panels])
    sch.reorder(block, band, panel, tile, row, k)
    vectorize_rows(sch, result, lanes)
    tile_loops, passes, stretches = [tile], None, None

    sch.compute_at(product, band if knobs.depth else tile, preserve_unit_loops=True)
    if knobs.depth:
        *_, tile, row, panel, k, ky, kx, passes = sch.get_loops(product)
        sch.reorder(ky, kx, passes, panel, tile, row, k)
        vectorize_rows(sch, product, lanes)
        tile_loops.append(tile)
        registers = stage("partial")
        sch.compute_at(registers, tile, preserve_unit_loops=True)
        *_, row, _, k, c = sch.get_loops(registers)
        sch.reorder(c, row, k)
    elif knobs.int16:
        *_, row, _, k, ky, kx, stretches = sch.get_loops(product)
        sch.reorder(ky, kx, stretches, row, k)
        sch.set_scope(product, 0, "local")
        vectorize_rows(sch, product, lanes)
        registers = stage("partial")
        sch.compute_at(registers, stretches, preserve_unit_loops=True)
        *_, row, _, k, c = sch.get_loops(registers)
        sch.reorder(c, row, k)
    else:
        registers = product
        *_, row, _, k, ky, kx, c = sch.get_loops(product)
        sch.reorder(ky, kx, c, row, k)
    sch.set_scope(registers, 0, "local")
    vectorize_rows(sch, registers, lanes)
    total = (zeros.ListedSum if knobs.sparse else SumLoop)(low, c, knobs.unroll)

    tables = ["coarse"] if op.residual == "upsampled" else []
    if knobs.int16:
        tile_loops.append(_round_columns(low, op, band if passes is None else passes, tiling))
    elif converts or op.gathers:
        columns = stage("operands" if converts else "columns")
        tile_loops.append(_gather_columns(low, op, columns, band if passes is None else passes, lanes))
    if not op.gathers and not op.contiguous:
        tables.append("origin")
    for name in tables:
        sch.compute_at(stage(name), band, preserve_unit_loops=True)
        tile_loops.append(sch.get_loops(stage(name))[-2])

    bands = sch.get(band).extent
    task = sch.fuse(block, band)
    sch.parallel(task)
    sch.decompose_reduction(product, ky)
    if tiling.depth:
        sch.decompose_reduction(registers, total.outer)
    if knobs.int16:
        start_squares(sch)
    if instruction:
        use(instruction, low, sch.get_loops(registers)[-1], task)
    for loop in tile_loops:
        low.limit(loop, low.compute.derived.get("block_tiles", i64(1)))
    part = stretches if passes is None else passes
    nest = _Nest(
        block=tirx.truncdiv(low.index(task), bands),
        panel=tirx.truncmod(low.index(task), bands) * knobs.panels + low.index(panel),
        panel_in_band=low.index(panel),
        tile=low.index(tile),
        tap=low.index(ky) * op.window.kernel[1] + low.index(kx),
        part=i64(0) if part is None else low.index(part),
    )
    if isinstance(total, zeros.ListedSum):
        # The first panel of a band makes the lists that the others read: one for each sum of a panel, or of a pass.
        parts = op.stored_channels // (tiling.depth or op.stored_channels)
        sums = [(nest.tile, knobs.tiles), *([] if knobs.depth else [(nest.tap, op.window.taps), (nest.part, parts)])]
        total.skip_zeros(task, row, tiling.dot.width, sums, nest.panel_in_band, knobs.panels)
    return total, nest


def _round_columns(low: Lowering, op: Conv, at: Loop, tiling: Tiling) -> Loop:
    """Round the columns that the products inside `at` read, a tile at a time. Returns the loop over their tiles."""
    sch = low.sch
    tile, *_ = round_rows(sch, at, (0, 2, 3, 4, 1), tiling.depth)
    if op.gathers:
        _gather_columns(low, op, sch.get_sblock("columns"), tile, tiling.lanes)
    return tile


def _gather_columns(low: Lowering, op: Conv, columns: Block, at: Loop, lanes: int) -> Loop:
    """Build the columns that the products inside `at` read. Returns the loop over their tiles."""
    sch = low.sch
    sch.compute_at(columns, at, preserve_unit_loops=True)
    *_, tile, row, _, _, c = sch.get_loops(columns)
    for name in ("corner_weight", "corner_row") if op.deformation else ("origin",) * op.gathers:
        table = sch.get_sblock(name)
        sch.compute_at(table, row, preserve_unit_loops=True)
        sch.set_scope(table, 0, "local")
        if op.deformation:
            sch.unroll(sch.get_loops(table)[-1])
    # A vector must lie within one deformable group, since its lanes share their sampling positions.
    shared = op.channels // op.deformation.groups if op.deformation and op.deformation.groups > 1 else lanes
    extent = sch.get(c).extent
    if shared % lanes == 0 and isinstance(extent, tirx.IntImm) and extent.value % lanes == 0:
        # A plain copy of narrow values fills the register with more of them.
        wider = lanes * 4 // np.dtype(op.dtype).itemsize
        copies = not op.deformation and op.coding and not op.coding.floating and extent.value % wider == 0
        sch.vectorize(sch.split(c, [None, wider if copies else lanes])[1])
    return tile


def _prefetch(low: Lowering, total: SumLoop, at: _Nest, op: Conv, knobs: DirectKnobs, tiling: Tiling) -> None:
    """While a tile is summed, fetch a share of the weights, inputs and outputs that come next."""
    tiles, usual = low.compute.derived.get("block_tiles", i64(1)), ceil_div(knobs.tiles * 2, 3)
    width, per_word = tiling.panel, tiling.dot.width
    taps, panels, top = op.window.taps, op.stored_outputs // width, (at.block * tiles + at.tile) * knobs.rows
    if knobs.depth:
        wraps = at.panel_in_band == knobs.panels - 1
        panel = tirx.Select(wraps, at.panel + 1 - knobs.panels, at.panel + 1)
        start = [panel, 0, at.tap, (at.part + i64(wraps)) * (knobs.depth // per_word), 0]
        total.stream("weight", start, knobs.depth * width, at.tile, tiles, usual)
        if op.contiguous:
            share = ceil_div(knobs.depth, knobs.panels)
            start = [top * taps + at.tap, (at.part + 1) * knobs.depth + at.panel_in_band * share]
            total.tile("x", start, knobs.rows, share, taps * op.stored_channels)
        return
    parts = op.stored_channels // (tiling.depth or op.stored_channels)
    start, sums, turn = [tirx.truncmod(at.panel + 1, panels), 0, 0, 0, 0], taps * parts, at.tap * parts + at.part
    total.stream(
        "weight", start, sums * total.depth * per_word * width, at.tile * sums + turn, tiles * sums, usual * sums
    )
    if taps == 1:
        touched = "residual" if op.residual == "same" else "output"
        start = [top + knobs.rows, at.panel * width]
        if knobs.panels > 1:  # the same tile of the next panel
            start = [
                top + i64(at.panel == panels - 1) * tiles * knobs.rows,
                tirx.truncmod(at.panel + 1, panels) * width,
            ]
        total.tile(touched, start, knobs.rows, width, op.stored_outputs)
    if op.contiguous:
        start, turns = [(top + tiles * knobs.rows) * taps, 0], panels * sums
        total.stream("x", start, knobs.rows * taps * op.stored_channels, at.panel * sums + turn, i64(turns), turns)
