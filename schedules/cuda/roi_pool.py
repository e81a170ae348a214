"""RoIAlign and deformable RoI pooling. The threads of a bin read neighbouring vectors of each sample's corners."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_mrcnn.ops import roi_pool as ops
from tvm_mrcnn.ops.compute import Expr
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.code import i32, vector_lanes
from tvm_mrcnn.schedules.cuda.stages import LANE, Stages, at_lane
from tvm_mrcnn.targets import Target


@dataclass(frozen=True)
class RoiPoolKnobs:
    vectors: int  # per thread; a sample's position is worked out once for so many
    threads: int = 128

    @classmethod
    def default(cls, op: ops.RoiPool) -> "RoiPoolKnobs":
        """Eight threads side by side still read whole cache lines."""
        vectors = op.stored_channels // vector_lanes(op.dtype)
        return cls(next(count for count in (4, 2, 1) if count == 1 or vectors % (8 * count) == 0))

    @staticmethod
    def candidates(op: ops.RoiPool, target: Target) -> dict[str, list[int]]:
        vectors = op.stored_channels // vector_lanes(op.dtype)
        return {"vectors": [count for count in (1, 2, 4, 8) if vectors % count == 0], "threads": [64, 128, 256]}


def sample_counts(op: ops.RoiPool, stages: Stages, at: Sequence[Expr]) -> list[Expr]:
    """The rows and columns of samples in a bin."""
    return [op.sampling_ratio if op.sampling_ratio > 0 else stages.read("count", *at, axis) for axis in (0, 1)]


def build(op: ops.RoiPool, knobs: RoiPoolKnobs) -> Kernel:
    lanes = vector_lanes(op.dtype)
    if knobs.vectors < 1 or op.stored_channels % (knobs.vectors * lanes):
        raise ValueError(f"{op.stored_channels} channels do not divide into {knobs.vectors} vectors per thread")
    stages, team = Stages(ops.roi_pool(op), narrow=True), op.stored_channels // (knobs.vectors * lanes)
    code = stages.code
    with code.each(stages.shape("result")[0].astype("int64") * (math.prod(op.size) * team), knobs.threads) as thread:
        *at, member = (code.let("at", i32(part)) for part in code.split(thread, [None, *op.size, team]))
        totals = code.array("totals", [knobs.vectors, lanes], "float32")
        with code.loop(knobs.vectors, "v", unroll=True) as v, code.loop(lanes, "lane", unroll=True) as lane:
            code.store(totals, [v, lane], stages.identity("pooled"))

        with contextlib.ExitStack() as loops:
            sample = [loops.enter_context(code.loop(count, "sample")) for count in sample_counts(op, stages, at)]
            v = loops.enter_context(code.loop(knobs.vectors, "v", unroll=True))
            bindings = stages.bind("pooled", [*at, (v * team + member) * lanes + LANE], sample)
            term = stages.vector(stages.body("pooled").source[0], bindings, lanes)
            with code.loop(lanes, "lane", unroll=True) as lane:
                code.store(totals, [v, lane], stages.combined("pooled", totals[v, lane], at_lane(term, lane)))

        with code.loop(knobs.vectors, "v", unroll=True) as v:
            stages.held["pooled"] = lambda *_: totals[v, LANE]
            stages.write([*at, (v * team + member) * lanes + LANE], lanes)
    name = "roi_align" if op.gamma is None else "deform_roi_pool"
    return Kernel(stages.function(), f"{name}{op.size[0]}x{op.size[1]}_{op.channels}")
