"""Winograd convolution.

A block of patches goes through three steps: the input transform, a matrix product per frequency, and the output
transform. Its spectra stay in cache between them.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tvm import s_tir, tirx

from tvm_mrcnn.ops import rounding
from tvm_mrcnn.ops import winograd as ops
from tvm_mrcnn.ops.coding import FLOAT32
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, ceil_div, i64
from tvm_mrcnn.ops.conv import Conv, Tiling
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.llvm.dot import Instruction, instruction_of, int16_of, use
from tvm_mrcnn.schedules.llvm.tiles import (
    LINE,
    Start,
    SumLoop,
    check_tile,
    prefetch,
    round_rows,
    start_squares,
    vectorize_rows,
)
from tvm_mrcnn.schedules.lowering import Block, Loop, Lowering
from tvm_mrcnn.targets import Target


@dataclass(frozen=True)
class WinogradKnobs:
    patch: int  # the m of F(m x m, 3 x 3)
    rows: int  # patches in the register tile
    vectors: int
    tiles: int  # per block, at most. The transformed weights are read once per block
    # True: the threads share each block, and so each reads only its own frequencies' weights.
    # False: a thread has blocks to itself, which suits weights that fit its cache.
    shared: bool
    unroll: int = 4
    prefetch: bool = True
    # True: the weights are stored as a direct kernel's are, and each call transforms them into scratch memory.
    compact: bool = False
    int16: bool = False  # round the transformed patches and weights for 16-bit products


class _Transform(NamedTuple):
    """The loops of a transform. For each patch and vector of channels it runs down the columns, then along the rows."""

    patches: Loop
    channel: Expr
    column: Loop
    row: Loop


def build(op: Conv, knobs: WinogradKnobs, target: Target) -> Kernel:
    width, m = check_tile(op, knobs.rows, knobs.vectors, target), knobs.patch
    if not ops.applies(op) or m not in ops.PATCH_SIZES:
        raise ValueError(f"{knobs} cannot compute {op}")
    instruction = instruction_of(op, target)
    compact = replace(FLOAT32, weight=(instruction.dot if instruction else FLOAT32).weight) if knobs.compact else None
    tiling = Tiling(knobs.rows, width, knobs.tiles, 1 if knobs.shared else 2)
    pairs = int16_of(op, target) if knobs.int16 else None
    if pairs:
        tiling = replace(tiling, depth=rounding.stretch_of(op.stored_channels), dot=pairs.dot, lanes=target.lanes)
    elif knobs.int16:
        raise ValueError(f"{knobs} does not fit {op}")
    low = Lowering(ops.winograd(op, tiling, m, compact))
    if compact:
        _weight_transform(low.sch, CHANNEL_MULTIPLE if pairs else target.lanes)
    _schedule(low, op, knobs, tiling, target.lanes, pairs)
    return Kernel(
        low.kernel(),
        f"winograd{m}_{op.channels}_{op.outputs}" + "_int16" * knobs.int16,
        partial(ops.pack_compact, op, tiling, m, compact) if compact else partial(ops.pack, op, tiling, m),
        flops_per_row=2 * op.stored_channels * op.stored_outputs * ((m + 2) / m) ** 2,
        overwrites=1 if op.in_place else None,
    )


def _schedule(
    low: Lowering, op: Conv, knobs: WinogradKnobs, tiling: Tiling, lanes: int, pairs: Instruction | None
) -> None:
    sch, stage, width = low.sch, low.sch.get_sblock, tiling.panel
    product, block = stage("product"), sch.get_loops(stage("result"))[0]
    left = "operands" if pairs else "spectrum"
    after = _output_transform(low, width, lanes)
    sch.compute_at(product, block, preserve_unit_loops=True)

    *_, u, v, tile, row, panel, k, c = sch.get_loops(product)
    sch.reorder(u, v, panel, tile, c, row, k)
    if pairs:
        store, registers, part = product, stage("partial"), low.index(c)
        vectorize_rows(sch, store, lanes)
        sch.compute_at(registers, c, preserve_unit_loops=True)
        sch.set_scope(registers, 0, "local")
        *_, row, _, k, c = sch.get_loops(registers)
        sch.reorder(c, row, k)
    else:
        store, registers, part = sch.cache_write(product, 0, "local"), product, i64(0)
        sch.reverse_compute_at(store, tile, preserve_unit_loops=True)
        vectorize_rows(sch, store, lanes, 2)
    vectorize_rows(sch, registers, lanes)
    before = _rounding_input_transform(low, block, tiling) if pairs else _input_transform(low, block, lanes)
    total, frequency = SumLoop(low, c, knobs.unroll), sch.fuse(u, v)
    for loop in (before.patches, frequency, after.patches) if knobs.shared else (block,):
        sch.parallel(loop)
    # An odd number of lines apart, frequencies share no cache set.
    for spectra, line in ((stage(left), LINE * tiling.dot.width), (store, LINE)):
        sch.storage_align(spectra, 0, 2, 2 * line, line)
    sch.decompose_reduction(registers, total.outer)
    if pairs:
        start_squares(sch)
        use(pairs, low, sch.get_loops(registers)[-1], block)

    tiles = low.compute.derived.get("block_tiles", i64(1))
    low.limit(tile, tiles)
    low.limit(before.patches, tiles * knobs.rows)
    low.limit(after.patches, tiles * knobs.rows)
    if not knobs.prefetch:
        return
    f, p, t, panels = low.index(frequency), low.index(panel), low.index(tile), op.stored_outputs // width
    parts, channels = op.stored_channels // (tiling.depth or op.stored_channels), op.stored_channels
    usual = ceil_div(knobs.tiles * 2, 3) * parts
    total.stream("weight", [0, f, p + 1, 0, 0], channels * width, t * parts + part, tiles * parts, usual)
    _prefetch_pixels(low, before, after, knobs.patch)
    if knobs.shared:  # a shared block is larger than a core's own cache
        total.tile("product", [0, 0, f, t + 1, 0, p, 0], knobs.rows, width, op.stored_outputs)
        turns = panels * parts
        total.stream(left, [0, 0, f + 1, t, 0, 0], knobs.rows * channels, p * parts + part, i64(turns), turns)
        for other in range(knobs.patch + 2):
            at = [0, low.index(before.row), other, 0, low.index(before.patches) + 1, before.channel]
            prefetch(low, before.row, left, at, 1)
            at = [0, other, low.index(after.column), 0, low.index(after.patches) + 1, 0, after.channel]
            prefetch(low, after.column, "product", at, 1)


def _weight_transform(sch: s_tir.Schedule, lanes: int) -> None:
    weight, half = sch.get_sblock("weight"), sch.get_sblock("half_weight")
    u, v, panel, c, k = sch.get_loops(weight)
    vector, lane = sch.split(k, [None, lanes])
    sch.reorder(u, panel, c, vector, v, lane)
    sch.compute_at(half, vector)
    sch.set_scope(half, 0, "local")
    for stage in (half, weight):
        *_, column, lane = sch.get_loops(stage)
        sch.unroll(column)
        sch.vectorize(lane)
    sch.unroll(vector)
    sch.parallel(sch.fuse(u, panel))
    sch.storage_align(weight, 0, 1, 2 * LINE, LINE)


def _input_transform(low: Lowering, block: Loop, lanes: int) -> _Transform:
    sch, stage = low.sch, low.sch.get_sblock
    sch.compute_at(stage("spectrum"), block, preserve_unit_loops=True)
    *_, u, v, tile, row, c = sch.get_loops(stage("spectrum"))
    vector, lane = sch.split(c, [None, lanes])
    sch.reorder(tile, row, vector, u, v, lane)
    column = _transform_vector(sch, row, vector, v, lane)
    return _Transform(sch.fuse(tile, row), low.index(vector) * lanes, column, u)


def _rounding_input_transform(low: Lowering, block: Loop, tiling: Tiling) -> _Transform:
    """A stretch of a patch is transformed whole, and then rounded a row of frequencies at a time."""
    sch, stage = low.sch, low.sch.get_sblock
    tile, row, part, _ = round_rows(sch, block, (2, 3, 4, 0, 1), tiling.depth)
    sch.compute_at(stage("spectrum"), part, preserve_unit_loops=True)
    sch.storage_align(stage("spectrum"), 0, 2, 2 * LINE, LINE)
    *_, u, v, _, _, c = sch.get_loops(stage("spectrum"))
    vector, lane = sch.split(c, [None, tiling.lanes])
    sch.reorder(vector, u, v, lane)
    column = _transform_vector(sch, row, vector, v, lane)
    channel = low.index(part) * tiling.depth + low.index(vector) * tiling.lanes
    return _Transform(sch.fuse(tile, row), channel, column, u)


def _transform_vector(sch: s_tir.Schedule, row: Loop, vector: Loop, v: Loop, lane: Loop) -> Loop:
    """The input transform of a vector of channels. Returns the loop over the patch's columns."""
    stage = sch.get_sblock
    sch.unroll(v)
    sch.vectorize(lane)
    column = _down_columns(sch, stage("half_in"), vector, trailing=1)
    sch.compute_at(stage("patch"), column, preserve_unit_loops=True)
    sch.set_scope(stage("patch"), 0, "local")
    *_, i, _, lane = sch.get_loops(stage("patch"))
    sch.unroll(i)
    sch.vectorize(lane)
    sch.compute_at(stage("origin"), row)
    return column


def _output_transform(low: Lowering, width: int, lanes: int) -> _Transform:
    sch, stage = low.sch, low.sch.get_sblock
    _, tile, row, i, j, panel, k = sch.get_loops(stage("result"))
    vector, lane = sch.split(k, [None, lanes])
    sch.reorder(tile, row, panel, vector, i, j, lane)
    sch.unroll(j)
    sch.vectorize(lane)
    column = _down_columns(sch, stage("half_out"), vector, trailing=2)
    sch.compute_at(stage("target"), row)
    patches = sch.fuse(tile, row)
    return _Transform(patches, low.index(panel) * width + low.index(vector) * lanes, column, i)


def _down_columns(sch: s_tir.Schedule, half: Block, at: Loop, trailing: int) -> Loop:
    """A transform's first half, a column at a time in registers. `trailing` axes of channels follow row and column."""
    sch.compute_at(half, at, preserve_unit_loops=True)
    sch.set_scope(half, 0, "local")
    row, column, *channels = sch.get_loops(half)[-2 - trailing :]
    sch.reorder(column, row)
    sch.unroll(row)
    sch.vectorize(channels[-1])
    return column


def _prefetch_pixels(low: Lowering, before: _Transform, after: _Transform, m: int) -> None:
    """Fetch the pixels of the patch to the right, which is nearly always the next."""

    def next_patch(table: str, i: Expr, j: Expr, channel: Expr) -> Start:
        return lambda buffers: [tirx.BufferLoad(buffers[table], [i64(at) for at in (0, 0, 0, i, j)]) + m, channel]

    for i in range(m + 2):
        prefetch(low, before.column, "x", next_patch("origin", i, low.index(before.column), before.channel), 1)
    for j in range(m):
        prefetch(low, after.row, "output", next_patch("target", low.index(after.row), j, after.channel), 1)
