"""The CPU back end."""

import contextlib

from tvm_mrcnn.ops.attention import Attention
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.depthwise import Depthwise
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.layer_norm import LayerNorm
from tvm_mrcnn.ops.masks import Paste, Predictor, Windows
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.ops.selection import Nms, TopK
from tvm_mrcnn.schedules import searches
from tvm_mrcnn.schedules.backend import Template
from tvm_mrcnn.schedules.llvm import (
    attention,
    conv,
    depthwise,
    gradients,
    layer_norm,
    paste,
    roi_pool,
    selection,
    winograd,
)
from tvm_mrcnn.schedules.llvm.choice import convolution_candidates, convolution_knobs
from tvm_mrcnn.schedules.llvm.plain import build as build_plain
from tvm_mrcnn.targets import Target

__all__ = ["PASS_CONFIG", "TEMPLATES", "build_plain", "lowering"]

# Merging buffers would take the accumulators off the stack, and so out of the registers.
PASS_CONFIG = {"tirx.disable_storage_rewrite": True}


def lowering() -> contextlib.AbstractContextManager[str]:
    return contextlib.nullcontext("default")


def _convolution(op: Conv, knobs: conv.DirectKnobs | winograd.WinogradKnobs, target: Target) -> Kernel:
    if isinstance(knobs, winograd.WinogradKnobs):
        return winograd.build(op, knobs, target)
    return conv.build(op, knobs, target)


TEMPLATES: dict[type, Template] = {
    Conv: Template(_convolution, convolution_knobs, convolution_candidates),
    Depthwise: Template(
        depthwise.build,
        lambda op, rows, target: depthwise.DepthwiseKnobs.default(op, target),
        lambda op, target: depthwise.candidates(),
    ),
    RoiPool: Template(
        roi_pool.build,
        lambda op, rows, target: roi_pool.RoiPoolKnobs.default(target),
        lambda op, target: {roi_pool.RoiPoolKnobs: {"vectors": [1, 2, 4, 8, 16]}},
    ),
    Attention: Template(lambda op, knobs, target: attention.build(op, target)),
    LayerNorm: Template(lambda op, knobs, target: layer_norm.build(op, target)),
    TopK: Template(lambda op, knobs, target: selection.top_k(op)),
    Nms: Template(lambda op, knobs, target: selection.nms(op)),
    Paste: Template(lambda op, knobs, target: paste.build(op)),
    Predictor: Template(lambda op, knobs, target: paste.predictor(op, target)),
    Windows: Template(lambda op, knobs, target: paste.windows(op)),
    **searches.TEMPLATES,
    **dict.fromkeys(gradients.TEMPLATES, Template(lambda op, knobs, target: gradients.build(op, target))),
}
