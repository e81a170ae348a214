"""ViTDet's simple pyramid."""

import dataclasses

import numpy as np

from tvm_mrcnn.graph import transformer
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model import parts
from tvm_mrcnn.ops.spreading import spread
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.layer import Layer
from tvm_mrcnn.spec.necks.simple import Level, SimplePyramid


@parts.neck.register
def simple_pyramid(part: SimplePyramid, layers: Layers, stages: parts.Pyramid) -> parts.Pyramid:
    maps = [layers.conv(_lateral(layers, level, stages.maps[-1]), level.output) for level in part.levels]
    return parts.Pyramid([*maps, layers.max_pool(maps[-1], Window.square(1, 2))], list(part.strides))


def _lateral(layers: Layers, level: Level, x: Map) -> Map:
    if not level.ups:
        return layers.conv(layers.max_pool(x, Window((2, 2), (2, 2))) if level.halved else x, level.lateral)
    eps = layers.config.norm_eps
    if level.up_norm:
        x = _doubled(layers, x, level.ups[0], *layers.weights(level.ups[0]))
        x = layers.layer_norm(x, level.up_norm, eps, "gelu")
    # Nothing lies between the last transposed convolution and the 1x1, so they are one layer.
    (up, up_bias), (weight, bias) = layers.weights(level.ups[-1]), layers.weights(level.lateral)
    weight = weight[:, :, 0, 0].astype(np.float64)
    x = _doubled(
        layers, x, level.ups[-1], np.einsum("icyx,oc->ioyx", up, weight, optimize=True), bias + weight @ up_bias
    )
    if level.lateral.norm is None:
        return x
    return layers.norm(x, level.lateral.norm, layers.config.norm_groups if layers.config.norm == "group" else None, eps)


def _doubled(layers: Layers, x: Map, layer: Layer, weight: np.ndarray, bias: np.ndarray) -> Map:
    """A 2x2 transposed convolution with stride 2."""
    arrays = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight)), np.tile(bias, 4)
    cells = layers.conv(
        x, layer, weights=transformer.pointwise(*(transformer.in_padded_parts(a, 0, 4) for a in arrays))
    )
    tensor = layers.graph.compute(spread, cells.tensor, x.height, x.width)
    return dataclasses.replace(cells, tensor=tensor, channels=len(bias), height=2 * x.height, width=2 * x.width)
