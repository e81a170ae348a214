"""Convolution, plain or deformable, and dense layers, as an implicit matrix product.

A block owns a tile of `rows` pixels by `panel` outputs, and walks along the taps and channels in steps of `depth`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_mrcnn.ops import conv as ops
from tvm_mrcnn.ops.compute import Expr, ceil_div, round_up
from tvm_mrcnn.ops.conv import Conv, Tiling
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.backend import Space
from tvm_mrcnn.schedules.code import Code, most_dynamic_bytes, vector_lanes
from tvm_mrcnn.schedules.cuda.operands import Terms, left_lanes, sum_length
from tvm_mrcnn.schedules.cuda.pipeline import PipelinedProduct
from tvm_mrcnn.schedules.cuda.products import SIDE, Prepare, Tile
from tvm_mrcnn.schedules.cuda.stages import LANE, Stages
from tvm_mrcnn.schedules.cuda.summing import block_size, can_pipeline, sum_up
from tvm_mrcnn.targets import Target

_ENOUGH_BLOCKS = 192  # to give each multiprocessor of a large GPU one, and many of them a second
ENOUGH_PIPELINES = 100  # a pipelined block needs no second one to hide its loads
_LEAST_RUN = 512  # terms; a shorter sum is not worth sharing out
_LONG_RUN = 4096  # terms, beside whose operands a tile's sums are little to move


@dataclass(frozen=True)
class ConvKnobs(Tile):
    splits: int = 1  # the blocks that share a tile's sum. A second launch adds their sums up, in order

    @classmethod
    def default(cls, op: Conv, pixels: int, target: Target) -> "ConvKnobs":
        """The largest tile that still fills the GPU, summed by 128 or 256 threads."""
        widest = 128 if op.groups == 1 else 1 << (op.outputs // op.groups - 1).bit_length()
        panel = math.gcd(op.stored_outputs, min(max(widest, 16), 128))
        # Narrow loads and a sample's four corners take registers, which a lower tile leaves free.
        narrow = left_lanes(op, panel) < vector_lanes(op.dtype)
        if can_pipeline(op, target) and not narrow and not op.dense_channels:
            return cls._pipelined(op, pixels, panel, target)
        rows = 64 if op.deformation or narrow else 128
        while rows > 32 and ceil_div(pixels, rows) * (op.stored_outputs // panel) < _ENOUGH_BLOCKS:
            # Each panel samples anew, so a deformable layer keeps them wide.
            rows, panel = (rows, panel // 2) if panel == 128 and not op.deformation else (rows // 2, panel)
        threads = 256 if rows * panel >= (64 if op.deformation else 128) * 128 else 128
        if op.dtype == "float16":
            columns = min(panel, 32)
            return cls(rows, panel, 16 if narrow else 32, max(rows * panel * 32 // (threads * columns), 16), columns)
        columns = 8 if rows * panel >= 64 * threads else 4
        return cls(rows, panel, 16, rows * panel // (threads * columns), columns)

    @classmethod
    def _pipelined(cls, op: Conv, pixels: int, panel: int, target: Target) -> "ConvKnobs":
        """Where tiles are too few, blocks share a long sum. Otherwise tiles shrink, and their warps share it."""
        rows, length = 128, sum_length(op, panel)

        def blocks() -> int:
            return max(ceil_div(pixels, rows), 1) * (op.stored_outputs // panel)

        def splits(least_run: int) -> int:
            most = min(length // least_run, 8)
            return 1 << max(most.bit_length() - 1, 0)

        if op.deformation:  # each panel samples anew, and a thread has registers for one sample
            rows, panel = 64, math.gcd(op.stored_outputs, 256) if op.groups == 1 else panel
            rows = 64 if blocks() >= ENOUGH_PIPELINES else 32
            knobs = cls.for_warps(rows, panel, rows // 8)
        else:
            smallest = (64, 64) if panel >= 64 else (32, panel)
            while blocks() * splits(_LONG_RUN) < ENOUGH_PIPELINES and (rows, panel) != smallest:
                rows, panel = (rows, 64) if panel > rows else (rows // 2, panel)
            knobs, sliced = cls.for_warps(rows, panel, 4), cls.for_warps(rows, panel, 4, slices=2)
            fits = PipelinedProduct.operand_bytes(sliced) <= most_dynamic_bytes(target.gpu_architectures)
            if rows < 128 and sliced.part_columns >= 2 * SIDE and length >= _LEAST_RUN and fits:
                knobs = sliced
        shared = 1  # a second launch is worth it for a long sum, or where half of the GPU would idle
        for run, wanted in ((_LONG_RUN, ENOUGH_PIPELINES), (_LEAST_RUN, ENOUGH_PIPELINES // 2)):
            while shared < splits(run) and blocks() * shared < wanted:
                shared *= 2
        return dataclasses.replace(knobs, splits=shared)

    @classmethod
    def for_warps(cls, rows: int, panel: int, warps: int, slices: int = 1) -> "ConvKnobs":
        """A pipelined tile for at most so many warps, with a fourth stage where two blocks still fit in 99 KiB."""
        part, depth = rows * panel * slices // warps, 2 * SIDE * slices
        columns = min(panel, 64 if part > 32 * 32 else 32)
        stages = 4 if 2 * 4 * (rows + panel) * depth <= 48 << 10 else 3
        return cls(rows, panel, depth, max(part // columns, SIDE), columns, stages, slices)

    @staticmethod
    def candidates(op: Conv, target: Target) -> dict[str, list[int]]:
        half, pipelines = op.dtype == "float16", can_pipeline(op, target)
        return {
            "rows": [16, 32, 64, 128, 256],
            "panel": [panel for panel in (16, 32, 64, 128, 256) if op.stored_outputs % panel == 0],
            "depth": [32, 64, 128] if pipelines else [16, 32, 64] if half else [8, 16, 32],
            "part_rows": [16, 32, 64] if half else [1, 2, 4, 8],
            "part_columns": [16, 32, 64] if half else [4, 8],
            "stages": [1, 3, 4, 5] if pipelines else [1],
            "slices": [1, 2, 4] if pipelines else [1],
            "splits": [splits for splits in (1, 2, 4, 8) if splits == 1 or sum_length(op, 16) >= splits * 128],
        }


def candidates(op: Conv, target: Target) -> Space:
    return {ConvKnobs: ConvKnobs.candidates(op, target)}


def build(op: Conv, knobs: ConvKnobs, target: Target) -> Kernel:
    stages, threads = stages_of(op, knobs), block_size(op, knobs, target)
    code, tiles, panels = stages.code, stages.shape("result")[0], op.stored_outputs // knobs.panel
    length = sum_length(op, knobs.panel)
    run = round_up(ceil_div(length, knobs.splits), knobs.depth)
    if run * (knobs.splits - 1) >= length:
        raise ValueError(f"a sum of {length} terms is too short for {knobs.splits} splits")
    if knobs.splits > 1:
        shape = [knobs.splits, tirx.max(tiles, 1) * knobs.rows, op.stored_outputs]
        partial = code.array("partial", shape, "float32", "global")

    with code.launch(tiles * panels * knobs.splits, threads, roomy=True) as (block, thread):
        tile, split, panel = code.split(block, [None, knobs.splits, panels])  # those of the same pixels run together

        def set_aside(row: Expr, column: Expr, sums: Expr, lanes: int) -> Callable[[], None]:
            place = [split, tile * knobs.rows + row, panel * knobs.panel + column]
            return functools.partial(stages.assign, partial, place, sums, lanes)

        if knobs.splits > 1:
            terms = Terms(stages, op, tile, panel, split * run, code.let("end", tirx.min((split + 1) * run, length)))
            sum_up([terms], knobs, target, thread, set_aside)
        else:
            sum_up([Terms(stages, op, tile, panel, 0, length)], knobs, target, thread, epilogue(stages, tile, panel))

    if knobs.splits > 1:
        lanes = vector_lanes(op.dtype)
        with code.launch(ceil_div(tiles * knobs.rows * (op.stored_outputs // lanes), 256), 256) as (block, thread):
            tile, row, panel, vector = code.split(
                block * 256 + thread, [None, knobs.rows, panels, knobs.panel // lanes]
            )
            with code.when(tile < tiles):
                sums, place = code.array("sums", [lanes], "float32"), [tile * knobs.rows + row, panel * knobs.panel]
                code.sum_vectors(sums, partial, [[n, place[0], place[1] + vector * lanes] for n in range(knobs.splits)])
                epilogue(stages, tile, panel)(row, vector * lanes, sums[LANE], lanes)()

    return Kernel(
        stages.function(),
        kernel_name(op),
        functools.partial(pack, op, knobs),
        flops_per_row=2 * length * op.stored_outputs,
    )


def pack(op: Conv, knobs: Tile, weight: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
    return [ops.pack_weight(op, knobs.panel, weight), ops.pack_bias(op, bias)]


def kernel_name(op: Conv) -> str:
    return (
        f"{'dcn' if op.deformation else 'conv'}{op.window.kernel[0]}x{op.window.kernel[1]}_{op.channels}_{op.outputs}"
    )


def stages_of(op: Conv, knobs: Tile, code: Code | None = None) -> Stages:
    if op.stored_outputs % knobs.panel:
        raise ValueError(f"{op.stored_outputs} outputs do not divide into panels of {knobs.panel}")
    return Stages(ops.conv(op, Tiling(knobs.rows, knobs.panel)), narrow=True, code=code)


def epilogue(stages: Stages, tile: Expr, panel: Expr) -> Prepare:
    """Bias, residual, activation and the store."""

    def prepare(row: Expr, column: Expr, sums: Expr, lanes: int) -> Callable[[], None]:
        stages.held["product"] = lambda *_: sums
        value, exists, place = stages.result_vector([tile, 0, row, panel, column + LANE], lanes)

        def store() -> None:
            with stages.code.when(exists):
                stages.assign(stages.output, place, value, lanes)

        return store

    return prepare
