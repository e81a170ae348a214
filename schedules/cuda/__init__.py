"""The CUDA back end. docs/cuda.md describes its kernels."""

from typing import Any

from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.depthwise import Depthwise
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.masks import Paste
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.ops.selection import Nms, TopK
from tvm_mrcnn.schedules.cuda import conv, depthwise, gradients, nms, paste, roi_pool, top_k
from tvm_mrcnn.schedules.cuda.passes import PASS_CONFIG, lowering
from tvm_mrcnn.schedules.cuda.plain import build as build_plain
from tvm_mrcnn.targets import Target

__all__ = ["PASS_CONFIG", "build", "build_plain", "candidates", "default_knobs", "lowering"]


def default_knobs(op: object, pixels: int, target: Target) -> Any:
    """The knobs for an operator whose outputs usually have so many rows in all."""
    match op:
        case Conv():
            return conv.ConvKnobs.default(op, pixels)
        case RoiPool():
            return roi_pool.RoiPoolKnobs.default(op)
        case TopK():
            return top_k.TopKKnobs()
        case Nms():
            return nms.NmsKnobs()
        case Paste():
            return paste.PasteKnobs()
    return None


def candidates(op: object, target: Target) -> dict[type, dict[str, list[Any]]]:
    """By an operator's class of knobs, the values worth trying for each knob."""
    knobs = default_knobs(op, 1, target)
    return {} if knobs is None else {type(knobs): knobs.candidates(op, target)}


def build(op: object, knobs: Any, target: Target) -> Kernel:
    """Raises ValueError for knobs that cannot work together."""
    match op:
        case Conv():
            return conv.build(op, knobs)
        case RoiPool():
            return roi_pool.build(op, knobs)
        case TopK():
            return top_k.build(op, knobs)
        case Nms():
            return nms.build(op, knobs)
        case Paste():
            return paste.build(op, knobs)
        case Depthwise():
            return depthwise.build(op, target)
        case _ if type(op) in gradients.TEMPLATES:
            return gradients.build(op)
    raise NotImplementedError(f"no CUDA template for {op}")
