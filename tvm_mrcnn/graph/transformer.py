"""The layers of transformers. Between them, weights absorb what needs no kernel."""

import numpy as np

from tvm_mrcnn.graph.builder import Graph, Tensor, tensor_type
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.graph.precision import Weights
from tvm_mrcnn.ops import softmax as softmax_ops
from tvm_mrcnn.ops.attention import Attention, axis_table, offset_table
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr
from tvm_mrcnn.spec.backbones.blocks import Mlp, SelfAttention
from tvm_mrcnn.spec.layer import Layer


def pointwise(weight: np.ndarray, bias: np.ndarray) -> Weights:
    """A linear layer's weights as a 1x1 convolution's."""
    return weight.astype(np.float32, copy=False)[:, :, None, None], bias.astype(np.float32, copy=False)


def after_norm(layers: Layers, norm: Layer, linear: Layer) -> Weights:
    """The weights of a linear layer that reads a bare LayerNorm, with the norm's scale and shift in them."""
    (scale, shift), (weight, bias) = layers.weights(norm), layers.weights(linear)
    return weight * scale, bias + _times(weight, shift)


def in_padded_parts(array: np.ndarray, axis: int, parts: int) -> np.ndarray:
    """An axis that runs over equal parts, with each padded as a map's channels are."""
    split = array.reshape(*array.shape[:axis], parts, -1, *array.shape[axis + 1 :])
    if spare := -split.shape[axis + 1] % CHANNEL_MULTIPLE:
        split = np.pad(split, [(0, spare * (each == axis + 1)) for each in range(split.ndim)])
    return split.reshape(*array.shape[:axis], -1, *array.shape[axis + 1 :])


def mlp(layers: Layers, part: Mlp, x: Map, plus: Map, gain: np.ndarray | None = None) -> Map:
    """`plus` and `gain` times the MLP of `x`."""
    x = layers.layer_norm(x, part.norm, layers.config.layer_norm_eps, bare=True)
    x = layers.conv(x, part.fc1, "gelu", weights=pointwise(*after_norm(layers, part.norm, part.fc1)))
    weight, bias = layers.weights(part.fc2)
    scaled = (weight, bias) if gain is None else (weight * gain[:, None], bias * gain)
    return layers.conv(x, part.fc2, plus=plus, weights=pointwise(*scaled))


def window_attention(
    layers: Layers,
    part: SelfAttention,
    x: Map,
    heads: int,
    window: int,
    shift: int = 0,
    offsets: np.ndarray | None = None,
    axes: list[np.ndarray] | None = None,
) -> Map:
    """`x` plus its attention, with the tables that `ops.attention` describes.

    A token in the padding has the bias for its key and value, and the operator wants zeros. Both biases can go: the
    keys' adds the same to all scores of a query, and the values' is added whole to each result, so `proj` takes it.
    """
    graph, width, depth = layers.graph, x.channels, x.channels // heads
    weight, bias = after_norm(layers, part.norm, part.qkv)
    own = layers.weights(part.qkv)[1]
    weight, bias = (in_padded_parts(a, 0, 3 * heads) for a in (weight, bias - own * (np.arange(3 * width) >= width)))
    stored = len(bias) // 3
    storage = layers.precision.storage(part.attended, "none", stored)
    if storage.steps is not None:
        unit = np.concatenate([np.ones(2 * stored, np.float32), storage.steps])
        weight, bias = weight / unit[:, None], bias / unit
    normed = layers.layer_norm(x, part.norm, layers.config.layer_norm_eps, bare=True)
    qkv = layers.conv(normed, part.qkv, weights=pointwise(weight, bias))

    terms = "offsets" if offsets is not None else "axes" if axes else "none"
    op = Attention(heads, depth, depth, depth**-0.5, window, shift, terms, qkv.storage.dtype, storage.dtype)  # type: ignore[arg-type]
    tables = [offset_table(op, offsets)] if offsets is not None else [axis_table(op, *axes)] if axes else []
    inputs = [qkv.tensor, *(graph.constant(f"{part.attended.name}.table", table) for table in tables)]
    result = tensor_type((x.rows, stored), storage.dtype)
    tensor = graph.call(op, part.attended.name, inputs, (x.images, x.height, x.width), result)
    layers.declare(part.attended)

    weight, bias = layers.weights(part.proj)
    weights = pointwise(in_padded_parts(weight, 1, heads), bias + _times(weight, own[2 * width :]))
    return layers.conv(Map(tensor, stored, x.height, x.width, x.images, storage), part.proj, plus=x, weights=weights)


def sequence_attention(
    graph: Graph, op: Attention, name: str, inputs: list[Tensor], batch: Expr, queries: Expr, keys: Expr
) -> Tensor:
    result = tensor_type((batch * op.heads * queries, op.stored_outputs), op.output_dtype)
    return graph.call(op, name, inputs, (batch, queries, keys), result)


def softmax(graph: Graph, x: Tensor) -> Tensor:
    """Along the middle one of an array's three axes."""
    return graph.compute(softmax_ops.softmax, x)


def _times(weight: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Without BLAS, whose result would depend on the machine."""
    return (weight * vector).sum(1, dtype=np.float64)
