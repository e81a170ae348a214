"""The CUDA back end. docs/cuda.md describes its kernels."""

from collections.abc import Callable
from typing import Any

from tvm_mrcnn.ops.attention import Attention
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.depthwise import Depthwise
from tvm_mrcnn.ops.fused import PooledStem, PredictingConv, ShortcutConv
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.layer_norm import LayerNorm
from tvm_mrcnn.ops.masks import Paste, Predictor, Windows
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.ops.selection import Nms, TopK
from tvm_mrcnn.schedules import searches
from tvm_mrcnn.schedules.backend import Space, Template
from tvm_mrcnn.schedules.cuda import (
    attention,
    conv,
    depthwise,
    fused,
    gradients,
    instructions,
    layer_norm,
    nms,
    paste,
    roi_pool,
    stem,
    top_k,
)
from tvm_mrcnn.schedules.cuda.passes import PASS_CONFIG, lowering
from tvm_mrcnn.schedules.cuda.plain import build as build_plain
from tvm_mrcnn.targets import Target

__all__ = ["PASS_CONFIG", "TEMPLATES", "build_plain", "lowering"]


def _tunable(build: Callable[[Any, Any], Kernel], default: Callable[[Any, int], Any]) -> Template:
    """A template with one class of knobs, which lists its own candidates."""

    def candidates(op: Any, target: Target) -> Space:
        knobs = default(op, 1)
        return {type(knobs): knobs.candidates(op, target)}

    return Template(lambda op, knobs, target: build(op, knobs), lambda op, rows, target: default(op, rows), candidates)


TEMPLATES: dict[type, Template] = {
    Conv: Template(conv.build, conv.ConvKnobs.default, conv.candidates),
    ShortcutConv: Template(fused.shortcut_conv, fused.shortcut_knobs),
    PredictingConv: Template(fused.predicting_conv, fused.predicting_knobs, suits=instructions.loads_matrices),
    PooledStem: Template(lambda op, knobs, target: stem.build(op), suits=instructions.loads_matrices),
    Depthwise: Template(lambda op, knobs, target: depthwise.build(op, target)),
    Attention: Template(lambda op, knobs, target: attention.build(op)),
    LayerNorm: Template(lambda op, knobs, target: layer_norm.build(op)),
    RoiPool: _tunable(roi_pool.build, lambda op, rows: roi_pool.RoiPoolKnobs.default(op)),
    TopK: _tunable(top_k.build, lambda op, rows: top_k.TopKKnobs()),
    Nms: _tunable(nms.build, lambda op, rows: nms.NmsKnobs()),
    Paste: _tunable(paste.build, lambda op, rows: paste.PasteKnobs()),
    Predictor: Template(lambda op, knobs, target: paste.predictor(op)),
    Windows: Template(lambda op, knobs, target: paste.windows(op)),
    **searches.TEMPLATES,
    **dict.fromkeys(gradients.TEMPLATES, Template(lambda op, knobs, target: gradients.build(op))),
}
