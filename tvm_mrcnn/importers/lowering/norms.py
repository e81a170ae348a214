"""LayerNorm and GroupNorm, through the layer library. Each absorbs the activation that follows."""

import functools
import operator
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.graph.precision import Weights
from tvm_mrcnn.importers.lowering import indexing, products
from tvm_mrcnn.importers.lowering.elementwise import apply
from tvm_mrcnn.importers.lowering.emitter import Emitter, Operand
from tvm_mrcnn.importers.lowering.reductions import reduced
from tvm_mrcnn.importers.lowering.registry import lowers
from tvm_mrcnn.importers.lowering.sizes import Unfit, axes_in, is_fixed, product
from tvm_mrcnn.importers.lowering.values import Order, Value
from tvm_mrcnn.ops.activations import let
from tvm_mrcnn.ops.conv import Activation
from tvm_mrcnn.spec.layer import Layer

_WIDEST_ROW = 8192  # a GPU's warp holds a row in its registers


@dataclass(frozen=True)
class Norm(products.Pending):
    name: str
    x: Map
    weights: Weights
    groups: int | None
    epsilon: float
    activation: Activation = "none"

    def call(self, low: Emitter) -> Map:
        layer = Layer(low.unique(self.name))
        return low.layers.norm(self.x, layer, self.groups, self.epsilon, self.activation, weights=self.weights)


def _affine(low: Emitter, x: Value, scale: Operand | None, shift: Operand | None) -> Value:
    x = x if scale is None else apply(low, operator.mul, x, scale)
    return x if shift is None else apply(low, operator.add, x, shift)


def _normed(
    low: Emitter, x: Value, order: Order, rows: Map, affine: list[Operand | None], groups: int | None, epsilon: float
) -> Value:
    """The kernel takes a scale and a shift that are constants, with a value per channel."""
    plain = np.ones(rows.channels, np.float32), np.zeros(rows.channels, np.float32)
    scale, shift = (
        p if v is None else products.per_channel(x.shape, order, v) for v, p in zip(affine, plain, strict=True)
    )
    if scale is not None and shift is not None:
        return Norm(low.layer, rows, (scale, shift), groups, epsilon).value(low, x.shape, order)
    return _affine(low, Norm(low.layer, rows, plain, groups, epsilon).value(low, x.shape, order), *affine)


@lowers("LayerNormalization")
def layer_norm(
    low: Emitter,
    x: Operand,
    scale: Operand | None = None,
    shift: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    x = low.value(x)
    (first,) = axes_in(axis, x.rank)
    if 0 < first == x.rank - 1 and is_fixed(x.shape[-1]) and 0 < x.shape[-1] <= _WIDEST_ROW:
        order = x.order if x.order and x.order[-1] == first else tuple(range(x.rank))
        rows = low.rows(x, order, x.shape[-1], 1, 1, product(x.shape[:-1]))
        return _normed(low, x, order, rows, [scale, shift], None, epsilon)
    x, mean_of = low.stored(x), functools.partial(reduced, low, axes=list(range(first, x.rank)), kind="mean")
    centred = apply(low, operator.sub, x, low.stored(mean_of(x)))
    variance = mean_of(apply(low, lambda value: let(value, lambda d: d * d), centred))
    factor = low.stored(apply(low, lambda v: 1.0 / tirx.sqrt(v + epsilon), variance))
    return _affine(low, apply(low, operator.mul, centred, factor), scale, shift)


@lowers("GroupNorm")
def group_norm(
    low: Emitter, x: Operand, scale: Operand | None = None, shift: Operand | None = None, *, groups: int, epsilon: float
) -> Value:
    x = low.value(x)
    images, channels, *rest = x.shape
    if not is_fixed(channels) or channels % groups:
        raise Unfit(f"its number of channels must be a fixed multiple of {groups}")
    for side in rest:
        low.positive(side)
    order, shape = (0, *range(2, x.rank), 1), [channels, *[1] * len(rest)]
    affine = [
        v.reshape(shape) if isinstance(v, np.ndarray) else v and indexing.reshape(low, v, shape) for v in (scale, shift)
    ]
    return _normed(low, x, order, low.rows(x, order, channels, 1, product(rest), images), affine, groups, epsilon)


@lowers("InstanceNormalization")
def instance_norm(low: Emitter, x: Operand, scale: Operand, shift: Operand, *, epsilon: float = 1e-5) -> Value:
    return group_norm(low, x, scale, shift, groups=scale.shape[0], epsilon=epsilon)
