"""ResNet and ResNeXt."""

from collections.abc import Iterable

from tvm_mrcnn.graph import fusion
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model import parts
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.backbones.resnet import Block, ResNet


@parts.backbone.register
def resnet(part: ResNet, layers: Layers, image: Map) -> parts.Pyramid:
    side = 2 * part.border + 1
    x, windows = image, [Window((side, side), (2, 2)), *[None] * (len(part.stem) - 1)]
    for layer, window in zip(part.stem[:-1], windows, strict=False):
        x = layers.conv(x, layer, "relu", window=window)
    x, outputs = fusion.pooled(layers, x, part.stem[-1], windows[-1]), []
    for blocks in part.stages:
        outputs.append(x := stage(layers, x, blocks))
    return parts.Pyramid(outputs, list(part.strides))


def stage(layers: Layers, x: Map, blocks: Iterable[Block]) -> Map:
    for block in blocks:
        *hidden, last = block.convs
        strided, y = 0 if len(hidden) == 1 or layers.config.stride_in_1x1 else 1, x
        for index, layer in enumerate(hidden):
            y = layers.conv(y, layer, "relu", stride=block.stride if index == strided else 1, dilation=block.dilation)
        if block.shortcut and layers.config.average_shortcuts:
            x = fusion.with_shortcut(layers, y, last, layers.average(x, block.stride), block.shortcut, 1)
        elif block.shortcut:
            x = fusion.with_shortcut(layers, y, last, x, block.shortcut, block.stride)
        else:
            x = layers.conv(y, last, "relu", plus=x)
    return x
