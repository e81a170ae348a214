"""The CPU back end."""

from typing import Any

from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.depthwise import Depthwise
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.masks import Paste
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.ops.selection import Nms, TopK
from tvm_mrcnn.schedules.llvm import conv, depthwise, gradients, paste, roi_pool, selection, winograd
from tvm_mrcnn.schedules.llvm.choice import convolution_candidates, convolution_knobs
from tvm_mrcnn.schedules.llvm.plain import build as build_plain
from tvm_mrcnn.targets import Target

__all__ = ["PASS_CONFIG", "build", "build_plain", "candidates", "default_knobs"]

# Merging buffers would take the accumulators off the stack, and so out of the registers.
PASS_CONFIG = {"tirx.disable_storage_rewrite": True}


def default_knobs(op: object, pixels: int, target: Target) -> Any:
    """The knobs for an operator whose outputs usually have so many rows in all, or None if it has none."""
    if isinstance(op, Conv):
        return convolution_knobs(op, pixels, target)
    if isinstance(op, Depthwise):
        return depthwise.DepthwiseKnobs.default(op, target)
    return roi_pool.RoiPoolKnobs.default(target) if isinstance(op, RoiPool) else None


def candidates(op: object, target: Target) -> dict[type, dict[str, list[Any]]]:
    """For each template that can compute an operator, by its class of knobs, the values worth trying for each knob."""
    if isinstance(op, Conv):
        return convolution_candidates(op, target)
    if isinstance(op, Depthwise):
        return depthwise.candidates()
    return {roi_pool.RoiPoolKnobs: {"vectors": [1, 2, 4, 8, 16]}} if isinstance(op, RoiPool) else {}


def build(op: object, knobs: Any, target: Target) -> Kernel:
    """Raises ValueError for knobs that do not fit the operator."""
    match op:
        case Conv() if isinstance(knobs, winograd.WinogradKnobs):
            return winograd.build(op, knobs, target)
        case Conv():
            return conv.build(op, knobs, target)
        case Depthwise():
            return depthwise.build(op, knobs, target)
        case RoiPool():
            return roi_pool.build(op, knobs, target)
        case TopK():
            return selection.top_k(op)
        case Nms():
            return selection.nms(op)
        case Paste():
            return paste.build(op)
        case _ if type(op) in gradients.TEMPLATES:
            return gradients.build(op, target)
    raise NotImplementedError(f"no CPU template for {op}")
