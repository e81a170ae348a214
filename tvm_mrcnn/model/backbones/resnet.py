"""ResNet and ResNeXt."""

from collections.abc import Iterable

from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model import parts
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.backbones.resnet import Block, ResNet


@parts.backbone.register
def resnet(part: ResNet, layers: Layers, image: Map) -> parts.Pyramid:
    side = 2 * part.border + 1
    x = layers.conv(image, part.stem[0], "relu", window=Window((side, side), (2, 2)))
    for layer in part.stem[1:]:
        x = layers.conv(x, layer, "relu")
    x, outputs = layers.max_pool(x, Window.square(3, 2)), []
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
            x = layers.conv(layers.average(x, block.stride), block.shortcut)
        elif block.shortcut:
            x = layers.conv(x, block.shortcut, stride=block.stride)
        x = layers.conv(y, last, "relu", plus=x)
    return x
