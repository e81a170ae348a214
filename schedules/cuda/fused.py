"""A convolution with its block's shortcut, or with the predictor that reads it. The map between is never stored."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from tvm_mrcnn.ops import conv as ops
from tvm_mrcnn.ops import fused
from tvm_mrcnn.ops.compute import Expr, ceil_div, size
from tvm_mrcnn.ops.fused import PredictingConv, ShortcutConv
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.code import WARP, load, most_dynamic_bytes, parameter
from tvm_mrcnn.schedules.cuda import conv, summing
from tvm_mrcnn.schedules.cuda import instructions as ptx
from tvm_mrcnn.schedules.cuda.conv import ConvKnobs
from tvm_mrcnn.schedules.cuda.operands import Terms, sum_length
from tvm_mrcnn.schedules.cuda.pipeline import PIECE, PipelinedProduct, WarpProduct
from tvm_mrcnn.schedules.cuda.products import SIDE, StripProduct
from tvm_mrcnn.schedules.cuda.stages import LANE
from tvm_mrcnn.targets import Target


def shortcut_knobs(op: ShortcutConv, pixels: int, target: Target) -> ConvKnobs:
    return dataclasses.replace(ConvKnobs.default(op.conv, pixels, target), splits=1)


def shortcut_conv(op: ShortcutConv, knobs: ConvKnobs, target: Target) -> Kernel:
    """One sum runs through the terms of both."""
    main = conv.stages_of(op.conv, knobs)
    code, panels, convs = main.code, op.conv.stored_outputs // knobs.panel, (op.conv, op.shortcut)
    side, threads = conv.stages_of(op.shortcut, knobs, code), summing.block_size(op.conv, knobs, target)
    both, lengths = (main, side), [sum_length(own, knobs.panel) for own in convs]

    with code.launch(main.shape("result")[0] * panels, threads, roomy=True) as (block, thread):
        tile, panel = code.split(block, [None, panels])

        def prepare(row: Expr, column: Expr, sums: Expr, lanes: int) -> Callable[[], None]:
            bias = code.array("shortcut_bias", [lanes], "float32")
            code.copy(bias, [0], side.input("bias"), [panel * knobs.panel + column], lanes)
            return conv.epilogue(main, tile, panel)(row, column, sums + bias[LANE], lanes)

        sums = [Terms(stages, own, tile, panel, 0, end) for stages, own, end in zip(both, convs, lengths, strict=True)]
        summing.sum_up(sums, knobs, target, thread, prepare)

    def pack(weight: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
        first, second = fused.parted(*convs, weight, bias)
        return [*conv.pack(op.conv, knobs, *first), *conv.pack(op.shortcut, knobs, *second)]

    weights = [stages.input(name) for stages in both for name in ("weight", "bias")]
    parameters = [main.input("x"), side.input("x"), *weights, *main.compute.sizes, *side.compute.sizes, main.output]
    name = f"{conv.kernel_name(op.conv)}_plus_{op.shortcut.channels}"
    return Kernel(code.function(parameters), name, pack, 2 * sum(lengths) * op.conv.stored_outputs)


def predicting_knobs(op: PredictingConv, pixels: int, target: Target) -> ConvKnobs:
    """One panel, and the highest tile that fills the GPU."""
    panel, oldest = op.conv.stored_outputs, min(target.gpu_architectures)
    for rows in (128, 64, 32):
        # `wmma` needs more registers beside its sums.
        most = 128 * 128 if oldest >= ptx.ASYNC_COPIES or panel < 256 else 64 * 128
        knobs = ConvKnobs.for_warps(rows, panel, 8 if rows * panel > most else 4)
        fits = PipelinedProduct.operand_bytes(knobs) <= most_dynamic_bytes(target.gpu_architectures)
        if fits and ceil_div(pixels, rows) >= conv.ENOUGH_PIPELINES:
            break
    return knobs if summing.can_pipeline(op.conv, target) else dataclasses.replace(knobs, stages=1)


def predicting_conv(op: PredictingConv, knobs: ConvKnobs, target: Target) -> Kernel:
    """Each finished strip goes back to shared memory as float16, where a warp multiplies 16 rows by 16 outputs."""
    stages, threads = conv.stages_of(op.conv, knobs), summing.block_size(op.conv, knobs, target)
    code, width, outputs = stages.code, op.conv.stored_outputs, op.predictor.stored_outputs
    if knobs.panel != width or knobs.slices > 1 or knobs.splits > 1:
        raise ValueError(f"{knobs} does not give a block whole pixels")
    weight = parameter("predictor_weight", [outputs // SIDE, width // SIDE, WARP * PIECE], "float16")
    bias = parameter("predictor_bias", [outputs], "float32")
    output = parameter("predictions", [size("pixels"), outputs], "float32")
    length, pitch, downs = sum_length(op.conv, width), width + PIECE, knobs.parts[0]

    with code.launch(stages.shape("result")[0], threads, roomy=True) as (tile, thread):
        start, room = StripProduct.strip_bytes(knobs), 2 * downs * SIDE * pitch
        memory = summing.dynamic_memory(code, knobs, target, after_strips=room)
        hidden = code.view(memory, "hidden", start, start + room, "float16")
        warp, lane = code.split(thread, [None, WARP])

        def keep(row: Expr, column: Expr, sums: Expr, lanes: int) -> Callable[[], None]:
            stages.held["product"] = lambda *_: sums
            value, _, _ = stages.result_vector([tile, 0, row, 0, column + LANE], lanes)
            at = (row // knobs.part_rows * SIDE + row % SIDE) * pitch + column
            return functools.partial(stages.assign, hidden, [at], value, lanes)

        def predict(strip: Expr) -> None:
            with code.strided(warp, downs * outputs // SIDE, threads // WARP) as job:
                (down, group), product = code.split(job, [None, outputs // SIDE]), WarpProduct(code, 1, 1)
                run = min(width // SIDE, 8)  # whose weights are all loaded at once
                with code.loop(width // SIDE // run, unroll=False) as i, code.loop(run, "j", unroll=True) as j:
                    k = i * run + j
                    at = (down * SIDE + (lane & 15)) * pitch + k * SIDE + (lane >> 4) * PIECE
                    ptx.load_matrices(code, product.left[0, 0, 0], hidden[at])
                    code.copy(product.right, [0, 0, 0], weight, [group, k, lane * PIECE], PIECE)
                    product.accumulate()

                def store(row: Expr, column: Expr, pair: Expr) -> None:
                    row, column = tile * knobs.rows + down * knobs.part_rows + strip * SIDE + row, group * SIDE + column
                    with code.when(row < stages.output_rows):
                        stages.assign(output, [row, column], pair[LANE] + load(bias, column + LANE), 2)

                product.pairs(0, lane, store)

        terms = Terms(stages, op.conv, tile, 0, 0, length)
        summing.on_tensor_cores([terms], knobs, target, thread, memory, lambda sums: sums.finish(keep, predict))

    def pack(weights: np.ndarray, biases: np.ndarray) -> list[np.ndarray]:
        first, second = fused.parted(op.conv, op.predictor, weights, biases)
        # (group, k's matrix, k's half, lane % 4, pair, output's half, lane // 4), to the order of the lanes' registers
        matrices = ops.pack_weight(op.predictor, SIDE, second[0]).reshape(-1, width // SIDE, 2, 4, 2, 2, 8)
        fragments = matrices.transpose(0, 1, 6, 3, 5, 2, 4).reshape(*matrices.shape[:2], -1)
        return [*conv.pack(op.conv, knobs, *first), fragments, ops.pack_bias(op.predictor, second[1])]

    parameters = [*map(stages.input, ("x", "weight", "bias")), weight, bias, *stages.compute.sizes, output]
    name = f"{conv.kernel_name(op.conv)}_to_{op.outputs}"
    return Kernel(code.function(parameters), name, pack, 2 * (length + outputs) * width)
