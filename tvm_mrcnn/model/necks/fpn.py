"""The feature pyramid network."""

from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model import parts
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.necks.fpn import Fpn


@parts.neck.register
def fpn(part: Fpn, layers: Layers, stages: parts.Pyramid) -> parts.Pyramid:
    maps: list[Map] = []
    merged = None
    for lateral, output, x in reversed(list(zip(part.laterals, part.outputs, stages.maps[part.first :], strict=True))):
        merged = layers.conv(x, lateral, plus=merged, upsample=True)
        maps.insert(0, layers.conv(merged, output))
    maps.append(layers.max_pool(maps[-1], Window.square(1, 2)))
    return parts.Pyramid(maps, list(part.strides))
