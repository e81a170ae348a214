"""Feature maps, and the layers that the stages are made of."""

import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np

from tvm_mrcnn.graph.builder import Graph, Tensor, tensor_type
from tvm_mrcnn.ops import pooling
from tvm_mrcnn.ops.coding import Coding
from tvm_mrcnn.ops.compute import Expr, substituted
from tvm_mrcnn.ops.conv import Activation, Conv, pack_bias
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.quantization.policy import FLOAT, Reduced, Storage
from tvm_mrcnn.spec import ModelSpec

Weights = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Map:
    """A batch of feature maps, stored as `ops.compute` describes."""

    tensor: Tensor
    channels: int
    height: Expr
    width: Expr
    images: Expr = 1
    storage: Storage | None = None  # given at the CPU's reduced precisions

    @property
    def rows(self) -> Expr:
        return self.images * self.height * self.width


class Layers:
    """Emits a model's layers by their canonical names."""

    def __init__(self, graph: Graph, spec: ModelSpec, reduced: Reduced | None = None) -> None:
        self.graph, self.spec, self.config, self.reduced = graph, spec, spec.config, reduced

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.spec.weights

    def numbered(self, pattern: str) -> list[str]:
        """The layers `pattern.format(0)`, `pattern.format(1)` and so on."""
        return list(itertools.takewhile(self.has, map(pattern.format, itertools.count())))

    def weights(self, *names: str) -> Weights:
        """The weight and bias of a layer, or of one that computes the outputs of several side by side."""
        weight, bias = ([self.spec.weights[f"{name}.{part}"] for name in names] for part in ("weight", "bias"))
        return (weight[0], bias[0]) if len(names) == 1 else (np.concatenate(weight), np.concatenate(bias))

    def conv(
        self,
        x: Map,
        name: str,
        activation: Activation = "none",
        *,
        stride: int = 1,
        plus: Map | None = None,
        upsample: bool = False,
        weights: Weights | None = None,
        window: Window | None = None,
        largest: Map | None = None,
        float32: bool = False,
    ) -> Map:
        """A convolution that keeps the map's size, but for its stride, unless it is given a `window`.

        `plus` is added before the activation, doubled in size first if `upsample`. A layer that serves several maps
        names the `largest`, so that all get one kernel and share its weights. `float32` keeps the output so at
        every precision.
        """
        weight, bias = weights or self.weights(name)
        window = window or Window.square(weight.shape[-1], stride)
        inputs, deformation = [x.tensor], None
        if self.has(f"{name}.offset"):
            offsets = self.conv(x, f"{name}.offset", window=window, float32=True)
            groups = offsets.channels // (window.taps * (3 if self.config.deform_modulated else 2))
            deformation = Deformation(groups, "logit" if self.config.deform_modulated else "none")
            inputs.append(offsets.tensor)
        op = Conv(
            x.channels,
            len(weight),
            window,
            groups=x.channels // weight.shape[1],
            activation=activation,
            residual="none" if plus is None else "upsampled" if upsample else "same",
            deformation=deformation,
            fixed_size=(x.height, x.width) if isinstance(x.height, int) and isinstance(x.width, int) else None,
            dense_channels=name == "stem",
            dtype=self.graph.dtype,
            float32_output=float32 and self.graph.dtype != "float32",
        )
        inputs += [] if plus is None else [plus.tensor]
        storage = None
        if self.reduced:
            storage = FLOAT if float32 else self.reduced.storage(name, activation, op.outputs)
            source, added = x.storage or FLOAT, (plus.storage if plus else None) or FLOAT
            weight, bias, sensitive = self.reduced.folded(
                name, weight, bias, source, storage, exact=name.endswith("predictor")
            )
            op = dataclasses.replace(op, dtype=source.dtype, coding=Coding(storage.dtype, added.dtype, sensitive))
            if plus:
                factor = added.unit(op.outputs) / storage.unit(op.outputs)
                inputs.append(self.graph.constant(f"{name}.factor", pack_bias(op, factor)))
        height, width = _output_size(window, x)
        result = tensor_type((x.images * height * width, op.stored_outputs), op.output_dtype)
        sizes = (x.images, x.height, x.width)
        tensor = self.graph.call(op, name, inputs, sizes, result, (weight, bias), largest and largest.rows)
        return Map(tensor, op.outputs, height, width, x.images, storage)

    def dense(
        self, x: Map, name: str, activation: Activation = "none", weights: Weights | None = None, float32: bool = False
    ) -> Map:
        """A fully connected layer, as the convolution whose window is the whole map."""
        weight, bias = weights or self.weights(name)
        weight = weight.reshape(len(weight), x.channels, x.height, x.width)
        return self.conv(
            x, name, activation, weights=(weight, bias), window=Window((x.height, x.width)), float32=float32
        )

    def max_pool(self, x: Map, window: Window) -> Map:
        tensor = self.graph.compute(pooling.max_pool, x.tensor, x.height, x.width, window=window)
        return Map(tensor, x.channels, *_output_size(window, x), storage=x.storage)


def _output_size(window: Window, x: Map) -> tuple[Expr, Expr]:
    height, width = (s if isinstance(s, int) else substituted(s, {}) for s in window.output_size(x.height, x.width))
    return height, width
