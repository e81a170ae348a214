"""Convolutions and dense layers. Each waits to be called, and absorbs the scaling, sum and activation that follow."""

import abc
import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_mrcnn.graph.builder import Tensor
from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.importers.lowering import indexing
from tvm_mrcnn.importers.lowering.emitter import Emitter, Operand, map_shape
from tvm_mrcnn.importers.lowering.registry import lowers
from tvm_mrcnn.importers.lowering.sizes import Shape, Size, Unfit, is_fixed, product, same_shape, simple
from tvm_mrcnn.importers.lowering.values import CHANNELS_LAST, Matrix, Order, Value, from_matrix
from tvm_mrcnn.importers.lowering.windows import AUTO_PADS, Upsampled, window_and_pads
from tvm_mrcnn.ops.compute import ceil_div
from tvm_mrcnn.ops.conv import Activation
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.layer import Layer, Role

STEM = "stem"  # the section of the convolution that reads the image


class Pending(abc.ABC):
    """A layer that is called once its result is read. Until then it can take in an activation."""

    activation: Activation

    def value(self, low: Emitter, shape: Shape, order: Order) -> Value:
        return from_matrix(Matrix(low.source(lambda: self.call(low))), shape, order, self)

    @abc.abstractmethod
    def call(self, low: Emitter) -> Map: ...


@dataclass(frozen=True)
class Product(Pending):
    name: str
    x: Map
    weight: np.ndarray
    bias: np.ndarray
    window: Window
    deformed: tuple[Deformation, Tensor] | None = None  # with its offsets
    plus: Map | None = None
    upsample: bool = False
    activation: Activation = "none"
    role: Role = Role.HIDDEN

    @property
    def is_depthwise(self) -> bool:
        return self.deformed is None and self.weight.shape[:2] == (self.x.channels, 1) and self.x.channels > 1

    def call(self, low: Emitter) -> Map:
        # A product that several sums absorb is called once for each, with other weights.
        layer = Layer(low.unique(self.name), self.role, "" if self.x.padded else STEM)
        weights = (self.weight, self.bias)
        if self.is_depthwise:
            return low.layers.depthwise(self.x, layer, self.window, self.activation, weights)
        options: dict[str, Any] = {"plus": self.plus, "upsample": self.upsample, "deformed": self.deformed}
        return low.layers.conv(self.x, layer, self.activation, weights=weights, window=self.window, **options)


def _open(x: Operand) -> Product | None:
    """The product that `x` is, unless its activation has been applied."""
    found = x.fusible if isinstance(x, Value) else None
    return found if isinstance(found, Product) and found.activation == "none" else None


def _changed(low: Emitter, x: Any, **changes: Any) -> Value:
    return dataclasses.replace(x.fusible, **changes).value(low, x.shape, x.order)


def _per_channel(x: Any, constant: Operand) -> np.ndarray | None:
    return per_channel(x.shape, x.order, constant)


def per_channel(sides: Shape, order: Order, constant: Operand) -> np.ndarray | None:
    """A constant as a value for each column of a matrix, if that is how it broadcasts."""
    if not isinstance(constant, np.ndarray) or constant.dtype.kind != "f" or constant.ndim > len(sides):
        return None
    shape, channels = (1,) * (len(sides) - constant.ndim) + constant.shape, sides[order[-1]]
    if constant.size not in (1, channels) or constant.size != shape[order[-1]] or not np.isfinite(constant).all():
        return None
    return np.broadcast_to(constant.reshape(-1), channels)


def as_level(low: Emitter, x: Value) -> Value:
    """`x`, as one of a pyramid's levels. A product then stores it in their format at once."""
    return _changed(low, x, role=Role.LEVEL) if isinstance(x.fusible, Product) else x


def absorb_activation(low: Emitter, x: Operand, activation: Activation) -> Value | None:
    found = x.fusible if isinstance(x, Value) else None
    return (
        _changed(low, x, activation=activation) if isinstance(found, Pending) and found.activation == "none" else None
    )


def absorb_factor(low: Emitter, x: Operand, other: Operand) -> Value | None:
    found = _open(x)
    if found is None or found.plus is not None or (factor := _per_channel(x, other)) is None:
        return None
    return _changed(low, x, weight=found.weight * factor[:, None, None, None], bias=found.bias * factor)


def absorb_term(low: Emitter, x: Any, other: Operand) -> Value | None:
    if (found := _open(x)) is None:
        return None
    if (shift := _per_channel(x, other)) is not None:
        return _changed(low, x, bias=found.bias + shift)
    if found.plus or found.is_depthwise or not isinstance(other, Value) or not same_shape(x.shape, other.shape):
        return None
    if isinstance(other.fusible, Upsampled) and x.order == CHANNELS_LAST:
        coarse, sides = other.fusible.coarse, found.window.output_size(found.x.height, found.x.width)
        if same_shape(sides, x.shape[2:]) and same_shape(coarse.shape[2:], [ceil_div(side, 2) for side in sides]):
            return _changed(low, x, plus=low.map(coarse), upsample=True)
    height, width = map(simple, found.window.output_size(found.x.height, found.x.width))
    return _changed(low, x, plus=low.rows(other, x.order, len(found.bias), height, width, found.x.images))


def known(x: Operand | None, name: str) -> np.ndarray:
    if not isinstance(x, np.ndarray):
        raise Unfit(f"its {name} must be a constant, and here it is an input or is computed")
    if not np.isfinite(x).all():
        raise Unfit(f"its {name} holds NaN or infinity")
    return x.astype(np.float32, copy=False)


def bias_for(bias: Operand | None, outputs: int) -> np.ndarray:
    if bias is not None and bias.shape != (outputs,):
        raise Unfit(f"its bias has the shape {bias.shape}, and there are {outputs} outputs")
    return np.zeros(outputs, np.float32) if bias is None else known(bias, "bias")


def framed(low: Emitter, x: Operand, weight: Shape, group: int, **geometry: Any) -> tuple[Value, Window, Shape]:
    """A convolution's input, with any padding that a Window cannot express; its window; and its output's shape."""
    x = low.value(x)
    images, _, height, width = map_shape(x)
    if len(weight) != 4 or not all(map(is_fixed, weight)) or group < 1 or weight[0] % group or 0 in weight:
        raise Unfit(f"a weight of {weight} in {group} group(s) is not that of a 2D convolution")
    x = low.fit(x, (images, weight[1] * group, height, width), "input")
    window, (top, left, bottom, right) = window_and_pads(x, weight[2:], **geometry)
    if all(map(is_fixed, (top, left, bottom, right))) and (top, left) == (bottom, right):
        window = dataclasses.replace(window, padding=(top, left))
    else:
        x = indexing.pad(low, x, [0, 0, top, left, 0, 0, bottom, right])
    sides = [simple(side) for side in window.output_size(*x.shape[2:])]
    for axis, side in enumerate(sides):
        if 2 * window.padding[axis] < (window.kernel[axis] - 1) * window.dilation[axis]:
            low.positive(side)
    return x, window, (images, weight[0], *sides)


@lowers("Conv", auto_pad=AUTO_PADS)
def conv(
    low: Emitter,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    stem: bool = False,
) -> Value:
    """`stem`: `x` is the picture, whose channels are not padded."""
    weight = known(weight, "weight")
    geometry = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    x, window, shape = framed(low, x, weight.shape, group, **geometry)
    source = (
        Map(x.matrix.source.tensor, x.shape[1], x.shape[2], x.shape[3], padded=False)
        if stem and x.matrix
        else low.map(x)
    )
    return Product(low.layer, source, weight, bias_for(bias, len(weight)), window).value(low, shape, CHANNELS_LAST)


@lowers("ConvTranspose", group=[1], auto_pad=["NOTSET"], dilations=[[1, 1]])
def conv_transpose(
    low: Emitter,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    strides: Any = (1, 1),
    dilations: Any = None,
    pads: Any = (0, 0, 0, 0),
    output_padding: Any = (0, 0),
    auto_pad: str = "NOTSET",
) -> Value:
    """A plain convolution gives the pixels of each stride-sized cell side by side, and they are then spread out."""
    x, weight = low.value(x), known(weight, "weight")
    images, _, *sides = map_shape(x)
    inputs, outputs, *kernel = weight.shape
    taps = [ceil_div(kernel[axis], strides[axis]) for axis in (0, 1)]
    weight = np.pad(weight, [(0, 0), (0, 0), *((0, taps[axis] * strides[axis] - kernel[axis]) for axis in (0, 1))])
    weight = weight.reshape(inputs, outputs, taps[0], strides[0], taps[1], strides[1])[:, :, ::-1, :, ::-1]
    weight = weight.transpose(3, 5, 1, 0, 2, 4).reshape(-1, inputs, *taps)
    margin = [taps[axis] - 1 + ceil_div(output_padding[axis], strides[axis]) for axis in (0, 1)]
    bias = np.tile(bias_for(bias, outputs), strides[0] * strides[1])
    cells = conv(low, x, weight, bias, pads=[*margin, *margin])
    shape: list[Size] = [images, outputs]
    for axis in (0, 1):
        whole = (sides[axis] - 1) * strides[axis] + kernel[axis] + output_padding[axis]
        shape.append(simple(whole - pads[axis] - pads[axis + 2]))

    def source(index: Any) -> Any:
        y, x_ = (index[2 + a] + pads[a] + (margin[a] - taps[a] + 1) * strides[a] for a in (0, 1))
        phase = y % strides[0] * strides[1] + x_ % strides[1]
        return [index[0], phase * outputs + index[1], y // strides[0], x_ // strides[1]]

    return indexing.view(cells, shape, source, CHANNELS_LAST)


def dense(low: Emitter, x: Value, weight: np.ndarray) -> Value:
    """`x` times a weight of (inputs, outputs), along the last axis."""
    order = tuple(range(x.rank))
    if x.order is not None and x.order[-1] == x.rank - 1:
        order = x.order
    x = low.fit(x, (*x.shape[:-1], len(weight)), "input")
    rows = low.rows(x, order, len(weight), 1, 1, product(x.shape[:-1]))
    layer = Product(low.layer, rows, weight.T[:, :, None, None], bias_for(None, weight.shape[1]), Window())
    return layer.value(low, (*x.shape[:-1], weight.shape[1]), order)
