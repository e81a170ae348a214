"""Layers that run as one kernel where the back end has one for them, and otherwise one after another."""

import dataclasses

from tvm_mrcnn.graph.builder import tensor_type
from tvm_mrcnn.graph.layers import Layers, Map, output_size, same_size
from tvm_mrcnn.graph.precision import FLOAT, Storage, Weights
from tvm_mrcnn.ops.conv import Activation, Conv
from tvm_mrcnn.ops.fused import PooledStem, PredictingConv, ShortcutConv, joined
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.layer import Layer


def pooled(layers: Layers, x: Map, layer: Layer, window: Window | None = None) -> Map:
    """A stem's last convolution with its ReLU, and the max pooling."""
    conv = _conv(layers, PooledStem, x, layer, "relu", window)
    if not conv or not (op := PooledStem(conv)).fits:
        return layers.max_pool(layers.conv(x, layer, "relu", window=window), Window.square(3, 2))
    height, width = output_size(conv.window, x)
    extent = output_size(op.pool, dataclasses.replace(x, height=height, width=width))
    return _call(layers, op, layer, [x], layers.weights(layer), conv, extent)


def with_shortcut(layers: Layers, y: Map, last: Layer, x: Map, shortcut: Layer, stride: int) -> Map:
    """The ReLU of `last` of `y` plus `shortcut` of `x`."""
    conv, window = _conv(layers, ShortcutConv, y, last, "relu"), same_size(_kernel(layers, shortcut), stride)
    side = _conv(layers, ShortcutConv, x, shortcut, "none", window)
    if not conv or not side or not (op := ShortcutConv(conv, side)).fits:
        return layers.conv(y, last, "relu", plus=layers.conv(x, shortcut, stride=stride))
    weights = joined(layers.weights(last), layers.weights(shortcut))
    return _call(layers, op, last, [y, x], weights, conv, output_size(conv.window, y))


def predicted(layers: Layers, x: Map, layer: Layer, predictor: Layer, weights: Weights, largest: Map) -> Map:
    """`predictor`, with these weights, of the ReLU of `layer`.

    The fused kernel is chosen for each map's own size: a small map in the `largest` one's tiles leaves a GPU idle.
    """
    conv = _conv(layers, PredictingConv, x, layer, "relu")
    if not conv or weights[0].shape[2:] != (1, 1) or not (op := PredictingConv(conv, len(weights[1]))).fits:
        x = layers.conv(x, layer, "relu", largest=largest)
        return layers.conv(x, predictor, weights=weights, largest=largest)
    weights = joined(layers.weights(layer), weights)
    return _call(layers, op, layer, [x], weights, op.predictor, output_size(conv.window, x))


def _kernel(layers: Layers, layer: Layer) -> int:
    return int(layers.weights(layer)[0].shape[-1])


def _conv(
    layers: Layers, kind: type, x: Map, layer: Layer, activation: Activation, window: Window | None = None
) -> Conv | None:
    """None where the layer is more than a convolution, or the back end has no such fused operator."""
    if not layers.graph.serves(kind) or layer.norm or layer.offsets:
        return None
    weights, window = layers.weights(layer), window or same_size(_kernel(layers, layer))
    outputs, grouped = weights[0].shape[:2]
    op = Conv(x.channels, outputs, window, x.channels // grouped, activation, dense_channels=not x.padded)
    storage = layers.precision.storage(layer, activation, outputs)
    return layers.precision.convolution(layer, op, weights, x.storage, FLOAT, storage)[0]


def _call(
    layers: Layers, op: object, layer: Layer, maps: list[Map], weights: Weights, last: Conv, extent: tuple
) -> Map:
    images, sizes = maps[0].images, [size for x in maps for size in (x.images, x.height, x.width)]
    result = tensor_type((images * extent[0] * extent[1], last.stored_outputs), last.output_dtype)
    tensor = layers.graph.call(op, layer.name, [x.tensor for x in maps], sizes, result, weights)
    storage, rectified = Storage(last.output_dtype), last.activation == "relu"
    return Map(tensor, last.outputs, extent[0], extent[1], images, storage, rectified=rectified)
