"""Mask paste: a few blocks per detection, whose threads stride over the bytes of its window."""

from dataclasses import dataclass

from tvm_mrcnn.ops import masks as ops
from tvm_mrcnn.ops.compute import ceil_div, i64
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.cuda.code import i32
from tvm_mrcnn.schedules.cuda.stages import Stages
from tvm_mrcnn.targets import Target


@dataclass(frozen=True)
class PasteKnobs:
    blocks: int = 16  # per detection
    threads: int = 256

    @staticmethod
    def candidates(op: ops.Paste, target: Target) -> dict[str, list[int]]:
        return {"blocks": [1, 4, 16, 64], "threads": [64, 128, 256, 512]}


def build(op: ops.Paste, knobs: PasteKnobs) -> Kernel:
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
