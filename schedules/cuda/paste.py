"""The masks' last layer, their windows, and pasting them, in a launch each."""

import math
from dataclasses import dataclass

from tvm import tirx

from tvm_mrcnn.ops import masks as ops
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, ceil_div, i64
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.code import Code, i32
from tvm_mrcnn.schedules.cuda.scans import block_scan, warp_reduce
from tvm_mrcnn.schedules.cuda.stages import Stages
from tvm_mrcnn.targets import Target

_WINDOW_THREADS = 128


@dataclass(frozen=True)
class PasteKnobs:
    blocks: int = 16  # per detection
    threads: int = 256

    @staticmethod
    def candidates(op: ops.Paste, target: Target) -> dict[str, list[int]]:
        return {"blocks": [1, 4, 16, 64], "threads": [64, 128, 256, 512]}


def build(op: ops.Paste, knobs: PasteKnobs) -> Kernel:
    """A few blocks per detection, whose threads stride over the bytes of its window."""
    if knobs.blocks < 1:
        raise ValueError("a detection needs a block")
    stages = Stages(ops.paste(op), narrow=False)
    code = stages.code
    with code.launch(stages.shape("result")[0] * knobs.blocks, knobs.threads) as (block, thread):
        detection, part = code.split(block, [None, knobs.blocks])
        width, height = (stages.read("windows", detection, field) for field in (2, 3))
        row_bytes = code.let("row_bytes", i32(ceil_div(width, 8)))
        with code.strided(part * knobs.threads + thread, height * row_bytes, knobs.blocks * knobs.threads) as byte:
            stages.write([i64(at) for at in (detection, *code.split(byte, [height, row_bytes]))])
    return Kernel(stages.function(), "paste")


def windows(op: ops.Windows) -> Kernel:
    """One block, in which each thread takes a stretch of the masks."""
    code, layout = Code(), ops.Layout(op)
    with code.launch(1, _WINDOW_THREADS) as (_, thread):
        stretch = ceil_div(layout.count, _WINDOW_THREADS)
        first = code.let("first", tirx.min(i64(thread) * stretch, layout.count))
        masks, own = code.let("masks", tirx.min(stretch, layout.count - first)), code.variable("bytes", i64(0))
        with code.loop(masks) as step:
            code.emit(layout.store_window(first + step))
            code.store(own, 0, own[0] + layout.byte_count(first + step))
        before, total = block_scan(code, own[0], thread, _WINDOW_THREADS)
        code.store(own, 0, before)
        with code.loop(masks) as step:
            code.store(layout.offsets, first + step, own[0])
            code.store(own, 0, own[0] + layout.byte_count(first + step))
        with code.when(thread == 0):
            code.store(layout.total, 0, total)
    return Kernel(code.function(layout.parameters), "windows")


def predictor(op: ops.Predictor) -> Kernel:
    """A thread for each lane of a pixel's channels. A cell's four pixels fill whole warps."""
    stages = Stages(ops.probabilities(op), narrow=False)
    code, shape = stages.code, [*stages.shape("result"), CHANNEL_MULTIPLE]
    with code.each(math.prod(shape)) as thread:
        *index, lane = code.split(thread, shape)

        def logit(*at: Expr) -> Expr:
            return warp_reduce(code, stages.total("partial", [*at, lane]), team=CHANNEL_MULTIPLE)

        stages.held["logits"] = logit
        probability = stages.element("result", *index)
        with code.when(lane == 0):
            code.store(stages.output, index, probability)
    return Kernel(stages.function(), "probabilities")
