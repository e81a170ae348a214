"""No neck: the backbone's last maps are the levels."""

import dataclasses

from tvm_mrcnn.graph.layers import Layers
from tvm_mrcnn.model import parts
from tvm_mrcnn.spec.layer import Layer, Role
from tvm_mrcnn.spec.necks.direct import Direct


@parts.neck.register
def direct(part: Direct, layers: Layers, stages: parts.Pyramid) -> parts.Pyramid:
    count = len(part.strides)
    levels = {id(x): layers.stored(x, Layer(f"level{i}", Role.LEVEL)) for i, x in enumerate(stages.maps[-count:])}
    pooled = {head: at._replace(maps=[levels[id(x)] for x in at.maps]) for head, at in stages.pooled.items()}
    maps = [levels[id(x)] for x in stages.maps[-count:]]
    return dataclasses.replace(stages, maps=maps, strides=stages.strides[-count:], pooled=pooled)
