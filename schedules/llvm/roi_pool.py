"""RoIAlign and deformable RoI pooling: RoIs across threads, channels across vector lanes."""

from dataclasses import dataclass

from tvm_mrcnn.ops import roi_pool as ops
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.llvm.tiles import largest_divisor, vectorize_rows
from tvm_mrcnn.schedules.lowering import Lowering
from tvm_mrcnn.targets import Target


@dataclass(frozen=True)
class RoiPoolKnobs:
    vectors: int  # summed in registers, at most; a sample's position is worked out once for so many

    @classmethod
    def default(cls, target: Target) -> "RoiPoolKnobs":
        return cls(16 if target.registers == 32 else 8)


def build(op: ops.RoiPool, knobs: RoiPoolKnobs, target: Target) -> Kernel:
    low = Lowering(ops.roi_pool(op))
    sch, stage, adaptive = low.sch, low.sch.get_sblock, op.sampling_ratio <= 0
    roi, _, column, channel = sch.get_loops(stage("result"))
    vectors = largest_divisor(op.stored_channels // target.lanes, knobs.vectors)
    chunk, _ = sch.split(channel, [None, vectors * target.lanes])
    sch.compute_at(stage("pooled"), chunk, preserve_unit_loops=True)
    *_, channel, i, j = sch.get_loops(stage("pooled"))
    sch.reorder(i, j, channel)
    vectorize_rows(sch, stage("pooled"), target.lanes, 0)
    vectorize_rows(sch, stage("result"), target.lanes, 0)

    tables = {
        j: ["corner_row", "corner_weight"],
        column: ["count", "first"] * adaptive + ["start"],
        roi: ["span"] + ["level"] * (len(op.scales) > 1),
    }
    for loop, names in tables.items():
        for name in names:
            sch.compute_at(stage(name), loop, preserve_unit_loops=True)
            sch.set_scope(stage(name), 0, "local")
            for inner in sch.get_loops(stage(name))[{"level": 1, "span": -2}.get(name, -1) :]:
                sch.unroll(inner)
    sch.set_scope(stage("pooled"), 0, "local")
    sch.parallel(roi)
    sch.decompose_reduction(stage("pooled"), i)
    if adaptive:
        low.trim(i)
        low.trim(j)
    name = "roi_align" if op.gamma is None else "deform_roi_pool"
    return Kernel(low.kernel(), f"{name}{op.size[0]}x{op.size[1]}_{op.channels}")
