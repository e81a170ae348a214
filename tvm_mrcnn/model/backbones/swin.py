"""Swin Transformer."""

from tvm_mrcnn.graph import transformer
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model import parts
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.backbones.swin import Stage, Swin


@parts.backbone.register
def swin(part: Swin, layers: Layers, image: Map) -> parts.Pyramid:
    first, eps, outputs = part.stages[0], layers.config.layer_norm_eps, []
    x = layers.conv(image, first.entry, window=Window((part.patch,) * 2, (part.patch,) * 2))
    if first.entry_norm:
        x = layers.layer_norm(x, first.entry_norm, eps)
    for stage in part.stages:
        x = x if stage is first else _merged(layers, stage, x)
        for index, block in enumerate(stage.blocks):
            shift, offsets = index % 2 * (block.window // 2), layers.arrays[f"{block.offsets}.weight"]
            x = transformer.window_attention(layers, block.attention, x, block.heads, block.window, shift, offsets)
            x = transformer.mlp(layers, block.mlp, x, plus=x)
        outputs.append(layers.layer_norm(x, stage.outlet.norm, eps) if stage.outlet.read else x)
    return parts.Pyramid(outputs, list(part.strides))


def _merged(layers: Layers, stage: Stage, x: Map) -> Map:
    assert stage.entry_norm is not None
    x = layers.layer_norm(x, stage.entry_norm, layers.config.layer_norm_eps, bare=True, merge=2)
    weight, bias = transformer.after_norm(layers, stage.entry_norm, stage.entry)
    return layers.conv(x, stage.entry, weights=transformer.pointwise(transformer.in_padded_parts(weight, 1, 4), bias))
