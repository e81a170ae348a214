"""ConvNeXt."""

from tvm_mrcnn.graph import transformer
from tvm_mrcnn.graph.layers import Layers, Map, same_size
from tvm_mrcnn.model import parts
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.backbones.convnext import ConvNeXt


@parts.backbone.register
def convnext(part: ConvNeXt, layers: Layers, image: Map) -> parts.Pyramid:
    first, eps, outputs = part.stages[0], layers.config.layer_norm_eps, []
    x = layers.conv(image, first.down, window=Window((part.patch,) * 2, (part.patch,) * 2))
    for stage in part.stages:
        x = layers.layer_norm(x, stage.down_norm, eps)
        x = x if stage is first else layers.conv(x, stage.down, window=Window((2, 2), (2, 2)))
        for block in stage.blocks:
            mixed = layers.depthwise(x, block.depthwise, same_size(layers.weights(block.depthwise)[0].shape[-1]))
            gain = layers.arrays[f"{block.gamma}.weight"] if block.gamma else None
            x = transformer.mlp(layers, block.mlp, mixed, x, gain)
        outputs.append(layers.layer_norm(x, stage.outlet.norm, eps) if stage.outlet.read else x)
    return parts.Pyramid(outputs, list(part.strides))
