"""Feature maps, and the layers that models and imported graphs are made of."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.graph.builder import Graph, Tensor, tensor_type
from tvm_mrcnn.graph.precision import FLOAT, Floating, Precision, Storage, Weights
from tvm_mrcnn.ops import group_norm, pooling, recoding, resampling
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, ceil_div, substituted
from tvm_mrcnn.ops.conv import Activation, Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.depthwise import Depthwise
from tvm_mrcnn.ops.layer_norm import LayerNorm
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.layer import Layer, Role


@dataclass(frozen=True)
class Map:
    """A batch of feature maps, stored as `ops.compute` describes."""

    tensor: Tensor
    channels: int
    height: Expr
    width: Expr
    images: Expr = 1
    storage: Storage = FLOAT
    padded: bool = True  # the image's channels are not
    rectified: bool = False  # it comes from a ReLU, and so holds many zeros

    @property
    def rows(self) -> Expr:
        return self.images * self.height * self.width

    def holding(self, tensor: Tensor, storage: Storage | None = None) -> "Map":
        """Other values in a map of this shape."""
        return Map(tensor, self.channels, self.height, self.width, self.images, storage or self.storage)


class Layers:
    """Emits layers into a graph, each in the number format that the precision gives it."""

    def __init__(
        self,
        graph: Graph,
        config: ModelConfig,
        arrays: Mapping[str, np.ndarray],
        precision: Precision | None = None,
    ) -> None:
        self.graph, self.config, self.arrays = graph, config, arrays
        self.precision = precision or Floating(graph.dtype)

    def weights(self, *layers: Layer) -> Weights:
        """The weight and bias of a layer, or of one that computes the outputs of several side by side."""
        weight, bias = ([self.arrays[f"{layer.name}.{part}"] for layer in layers] for part in ("weight", "bias"))
        return (weight[0], bias[0]) if len(layers) == 1 else (np.concatenate(weight), np.concatenate(bias))

    def per_channel(self, name: str, values: np.ndarray) -> Tensor:
        """A constant with a value for each channel, padded as a map's are."""
        return self.graph.constant(name, np.pad(values.astype(np.float32), (0, -len(values) % CHANNEL_MULTIPLE)))

    def conv(
        self,
        x: Map,
        layer: Layer,
        activation: Activation = "none",
        *,
        stride: int = 1,
        dilation: int = 1,
        plus: Map | None = None,
        upsample: bool = False,
        weights: Weights | None = None,
        window: Window | None = None,
        largest: Map | None = None,
        deformed: tuple[Deformation, Tensor] | None = None,
    ) -> Map:
        """A convolution that keeps the map's size, but for its stride, unless it is given a `window`.

        `plus` is added before the activation, doubled in size first if `upsample`. A layer that serves several maps
        names the `largest`, so that all get one kernel and share its weights. `deformed` brings offsets from elsewhere.
        """
        if layer.norm:
            bare = dataclasses.replace(layer, role=Role.FLOAT, norm=None)
            x = self.conv(x, bare, stride=stride, dilation=dilation, weights=weights, window=window, largest=largest)
            groups = self.config.norm_groups if self.config.norm == "group" else None
            return self.norm(x, layer.norm, groups, self.config.norm_eps, activation, plus=plus, upsample=upsample)
        weight, bias = weights or self.weights(layer)
        window = window or same_size(weight.shape[-1], stride, dilation)
        if layer.offsets:
            offsets, modulated = self.conv(x, layer.offsets, window=window), self.config.deform_modulated
            groups = offsets.channels // (window.taps * (3 if modulated else 2))
            deformed = Deformation(groups, "logit" if modulated else "none"), offsets.tensor
        op = Conv(
            x.channels,
            len(weight),
            window,
            groups=x.channels // weight.shape[1],
            activation=activation,
            residual="none" if plus is None else "upsampled" if upsample else "same",
            deformation=deformed[0] if deformed else None,
            fixed_size=(x.height, x.width) if isinstance(x.height, int) and isinstance(x.width, int) else None,
            dense_channels=not x.padded,
            rectified=x.rectified,
        )
        storage, added = self.precision.storage(layer, activation, op.outputs), plus.storage if plus else FLOAT
        op, weights = self.precision.convolution(layer, op, (weight, bias), x.storage, added, storage)
        inputs = [x.tensor, *(deformed or ())[1:], *([plus.tensor] if plus else [])]
        if plus and op.coding:
            inputs.append(self.per_channel(f"{layer.name}.factor", added.unit(op.outputs) / storage.unit(op.outputs)))
        height, width = output_size(window, x)
        result = tensor_type((x.images * height * width, op.stored_outputs), op.output_dtype)
        sizes = (x.images, x.height, x.width)
        tensor = self.graph.call(op, layer.name, inputs, sizes, result, weights, largest and largest.rows)
        self.declare(layer)
        return Map(tensor, op.outputs, height, width, x.images, storage, rectified=activation == "relu")

    def dense(self, x: Map, layer: Layer, activation: Activation = "none", weights: Weights | None = None) -> Map:
        """A fully connected layer, as the convolution whose window is the whole map."""
        weight, bias = weights or self.weights(layer)
        weight = weight.reshape(len(weight), x.channels, x.height, x.width)
        return self.conv(x, layer, activation, weights=(weight, bias), window=Window((x.height, x.width)))

    def depthwise(
        self, x: Map, layer: Layer, window: Window, activation: Activation = "none", weights: Weights | None = None
    ) -> Map:
        x, (height, width) = self.floats(x), output_size(window, x)
        op = Depthwise(x.channels, window, activation, self.graph.dtype)
        result = tensor_type((x.images * height * width, op.stored_channels), op.dtype)
        sizes = (x.images, x.height, x.width)
        tensor = self.graph.call(op, layer.name, [x.tensor], sizes, result, weights or self.weights(layer))
        return Map(tensor, x.channels, height, width, x.images, Storage(op.dtype))

    def norm(
        self,
        x: Map,
        layer: Layer,
        groups: int | None,
        eps: float,
        activation: Activation = "none",
        *,
        plus: Map | None = None,
        upsample: bool = False,
        weights: Weights | None = None,
    ) -> Map:
        """GroupNorm over each image, or without `groups` LayerNorm over each pixel. The rest is as in `conv`."""
        if groups is None and plus is None:
            return self.layer_norm(x, layer, eps, activation, weights=weights)
        x, storage = self.floats(x), self.precision.storage(layer, activation, x.channels)
        unit, name = storage.unit(x.channels), f"{layer.name}.{storage.dtype}"
        if storage.steps is not None and activation not in ("none", "relu"):  # no other commutes with a step
            return self.stored(
                self.norm(
                    x,
                    Layer(layer.name, Role.FLOAT),
                    groups,
                    eps,
                    activation,
                    plus=plus,
                    upsample=upsample,
                    weights=weights,
                ),
                layer,
            )
        scale, shift = (self.per_channel(f"{name}{i}", v / unit) for i, v in enumerate(weights or self.weights(layer)))
        images, height, width = (x.images, x.height, x.width) if groups else (x.rows, 1, 1)
        settings = {
            "channels": x.channels,
            "groups": groups or 1,
            "eps": eps,
            "run": group_norm.run_length(height * width),
        }
        gains = self.graph.compute(group_norm.gains, x.tensor, scale, shift, images, height * width, **settings)
        added = [plus.tensor, self.per_channel(f"{name}.factor", plus.storage.unit(x.channels) / unit)] if plus else []
        ending = {"upsample": upsample, "activation": activation, "dtype": storage.dtype}
        tensor = self.graph.compute(
            group_norm.normalised, x.tensor, gains, height * width, x.height, x.width, *added, **ending
        )
        self.declare(layer)
        return dataclasses.replace(x.holding(tensor, storage), rectified=activation == "relu")

    def layer_norm(
        self,
        x: Map,
        layer: Layer,
        eps: float,
        activation: Activation = "none",
        *,
        bare: bool = False,
        merge: int = 1,
        weights: Weights | None = None,
    ) -> Map:
        """`bare` leaves the scale and shift to the next layer. `merge` is as in `ops.layer_norm`, and needs `bare`."""
        x = x if x.storage.steps is None else self.floats(x)
        op = LayerNorm(x.channels, eps, not bare, activation, merge, x.storage.dtype)
        channels = x.channels if merge == 1 else op.stored_outputs
        storage = self.precision.storage(layer, activation, channels)
        weights = None if bare else weights or self.weights(layer)
        if storage.steps is not None:
            scale, shift = weights or (1, 0)
            steps = storage.steps.reshape(op.parts, -1)[:, : x.channels].ravel()
            weights = scale / steps, shift / steps
        op = dataclasses.replace(op, affine=weights is not None, output_dtype=storage.dtype)
        height, width = (side if merge == 1 else substituted(ceil_div(side, merge), {}) for side in (x.height, x.width))
        result = tensor_type((x.images * height * width, op.stored_outputs), storage.dtype)
        tensor = self.graph.call(op, layer.name, [x.tensor], (x.images, x.height, x.width), result, weights)
        self.declare(layer)
        return Map(tensor, channels, height, width, x.images, storage, rectified=activation == "relu")

    def joined(
        self,
        x: Map,
        beside: Map | None,
        layer: Layer,
        activation: Activation,
        stride: int = 1,
        weights: Weights | None = None,
    ) -> Map:
        """A convolution over the channels of `x` and then those of `beside`, which are never copied together."""
        weight, bias = weights or self.weights(layer)
        if beside is not None:
            own = Layer(f"{layer.name}.beside", Role.FLOAT)
            beside = self.conv(beside, own, stride=stride, weights=(weight[:, x.channels :], np.zeros_like(bias)))
        return self.conv(x, layer, activation, stride=stride, plus=beside, weights=(weight[:, : x.channels], bias))

    def add(self, layer: Layer, *maps: Map) -> Map:
        """The sum, stored as the output of `layer`, which has no weights."""
        first, *others = map(self.floats, maps)
        return self.stored(
            first.holding(self.graph.compute(resampling.added, first.tensor, *(x.tensor for x in others))), layer
        )

    def average(self, x: Map, side: int) -> Map:
        """Over squares of `side` pixels, which is 2 or divides the map's size."""
        if side == 1:
            return x
        tensor = self.graph.compute(resampling.averaged, x.tensor, x.images, x.height, x.width, side=side)
        height, width = output_size(Window(stride=(side, side)), x)
        return Map(tensor, x.channels, height, width, x.images, x.storage)

    def max_pool(self, x: Map, window: Window) -> Map:
        tensor = self.graph.compute(pooling.max_pool, x.tensor, x.height, x.width, window=window)
        height, width = output_size(window, x)
        return dataclasses.replace(x, tensor=tensor, height=height, width=width)

    def floats(self, x: Map) -> Map:
        """`x` for a kernel that takes floating-point values alone. A layer with `Role.FLOAT` needs no such pass."""
        return x if x.storage.is_float else self._recoded(x, f"floats{len(self.graph.calls)}", FLOAT)

    def stored(self, x: Map, layer: Layer) -> Map:
        """`x` in the format that the precision gives a layer's output. Calibration sees it under that name."""
        storage = self.precision.storage(layer, "relu" if x.rectified else "none", x.channels)
        alike = storage.dtype == x.storage.dtype and np.array_equal(
            storage.unit(x.channels), x.storage.unit(x.channels)
        )
        if alike or (storage.is_float and x.storage.is_float):
            self.declare(layer, x.tensor)
            return x
        x = self._recoded(x, f"{layer.name}.recoding", storage)
        self.declare(layer)
        return x

    def declare(self, layer: Layer, output: Tensor | None = None) -> None:
        """Tell calibration which call gives the values of `layer`: the one that made `output`, or else the last."""
        self.graph.call_of(output).setdefault("roles", []).append([layer.name, layer.role.value, layer.section])

    def _recoded(self, x: Map, name: str, storage: Storage) -> Map:
        factor = self.per_channel(name, x.storage.unit(x.channels) / storage.unit(x.channels))
        tensor = self.graph.compute(recoding.recoded, x.tensor, factor, dtype=storage.dtype)
        return dataclasses.replace(x, tensor=tensor, storage=storage)


def same_size(kernel: int, stride: int = 1, dilation: int = 1) -> Window:
    dilation = dilation if kernel > 1 else 1
    return Window((kernel, kernel), (stride, stride), (kernel // 2 * dilation,) * 2, (dilation, dilation))


def output_size(window: Window, x: Map) -> tuple[Expr, Expr]:
    height, width = (s if isinstance(s, int) else substituted(s, {}) for s in window.output_size(x.height, x.width))
    return height, width
