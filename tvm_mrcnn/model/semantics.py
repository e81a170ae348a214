"""The semantic branch of a hybrid task cascade."""

import dataclasses

from tvm_mrcnn.model.parts import Pooled, Scene
from tvm_mrcnn.ops import resampling
from tvm_mrcnn.spec.layer import Layer
from tvm_mrcnn.spec.semantics import Semantics


def with_semantics(scene: Scene, part: Semantics) -> Scene:
    """A scene in which `pool` adds the semantic map to what it pools."""
    layers, pyramid, terms = scene.layers, scene.pyramid, []
    layers.graph.stage, sides = "semantic head", (pyramid.maps[part.level].height, pyramid.maps[part.level].width)
    for level, (x, layer) in enumerate(zip(pyramid.maps, part.laterals, strict=True)):
        if level != part.level:
            tensor = layers.graph.compute(resampling.resized, x.tensor, x.height, x.width, *sides)
            x = dataclasses.replace(x, tensor=tensor, height=sides[0], width=sides[1])
        terms.append(layers.conv(x, layer, "relu"))
    x = layers.add(Layer("semantic.sum"), *terms)
    for layer in part.convs:
        x = layers.conv(x, layer, "relu")
    pooled = Pooled([layers.conv(x, part.embedding, "relu")], (1 / pyramid.strides[part.level],), ())
    pyramid = dataclasses.replace(pyramid, pooled={**pyramid.pooled, part.pooler.head: pooled})
    return dataclasses.replace(scene, pyramid=pyramid, added=part.pooler)
