"""The one policy for reduced precision: from a layer's role to the type of its output and of its products."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tvm_mrcnn.graph.precision import FLOAT, IN_FLOAT32, Storage, Weights
from tvm_mrcnn.ops.coding import BFLOAT16, LARGEST_CODE, Coding, quantised
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.spec.layer import Layer, Role
from tvm_mrcnn.spec.parts import Section

# RoI pooling mixes the pyramid's levels, and the RPN's weights serve them all, so they share their statistics.
LEVELS = "the pyramid's levels"


@dataclass(frozen=True)
class Statistics:
    """Of each channel of a layer's output, on the calibration pictures."""

    peak: np.ndarray  # of the magnitude
    mean: np.ndarray
    power: np.ndarray  # the mean square
    pixels: int  # that were seen


@dataclass(frozen=True)
class Calibrated(Storage):
    statistics: Statistics | None = None


@dataclass
class Reduced:
    """bfloat16, or with `statistics`, 8 bits wherever they keep rounding noise far below the signal."""

    statistics: Mapping[str, Statistics] | None = None
    float_parts: tuple[str, ...] = ()  # the backbone's sections whose outputs stay float32
    kept_float: set[str] = field(default_factory=set)  # the other layers that are found to be sensitive

    def storage(self, layer: Layer, activation: str, channels: int) -> Storage:
        if layer.role not in (Role.HIDDEN, Role.LEVEL) or layer.section in self.float_parts:
            return FLOAT
        return self._narrow(LEVELS if layer.role is Role.LEVEL else layer.name, activation, channels)

    def convolution(
        self, layer: Layer, op: Conv, weights: Weights, source: Storage, added: Storage, result: Storage
    ) -> tuple[Conv, Weights]:
        weight, bias, sensitive = self.folded(layer.name, *weights, source, result, layer.role is Role.PREDICTOR)
        # What is too sensitive for 8 bits, or for bfloat16, still bears int16 products.
        int16 = (sensitive or source.is_float) and layer.role not in IN_FLOAT32
        op = replace(op, dtype=source.dtype, coding=Coding(result.dtype, added.dtype, sensitive), int16=int16)
        return op, (weight, bias)

    def _narrow(self, layer: str, activation: str, channels: int) -> Storage:
        if self.statistics is None:
            return Storage(BFLOAT16)
        if activation not in ("none", "relu"):  # a step folds into the weights through no other
            return FLOAT
        if layer not in self.statistics:  # calibration never reached it
            self.kept_float.add(layer)
            return FLOAT
        seen = self.statistics[layer]
        seen = Statistics(seen.peak[:channels], seen.mean[:channels], seen.power[:channels], seen.pixels)
        dtype = _code_type(activation)
        steps = _ranges(seen.peak) * _headroom(seen.pixels) / LARGEST_CODE[dtype]
        if decibels(seen.power.sum(), (steps**2).sum() / 12) < _LEAST_DECIBELS:
            self.kept_float.add(layer)
            return FLOAT
        return Calibrated(dtype, steps, seen)

    def folded(
        self, layer: str, weight: np.ndarray, bias: np.ndarray, source: Storage, result: Storage, exact: bool
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """The weight and bias that turn stored inputs into stored outputs, and whether they must stay float32."""
        sensitive = exact
        if result.steps is not None:
            weight, bias = weight / result.steps[:, None, None, None], bias / result.steps
        if isinstance(source, Calibrated) and source.steps is not None and source.statistics is not None:

            def spread(values: np.ndarray) -> np.ndarray:
                """A value per input channel, laid out as the weight is."""
                per_group = values.reshape(-1, weight.shape[1])
                return np.repeat(per_group, len(weight) // len(per_group), 0)[:, :, None, None]

            weight = weight * spread(source.steps)
            if exact:
                return weight.astype(np.float32), bias.astype(np.float32), True
            codes, steps = quantised(weight)
            rounded = codes * steps[:, None, None, None]
            mean, power = source.statistics.mean / source.steps, source.statistics.power / source.steps**2
            variance, error = spread(np.maximum(power - mean**2, 0)), rounded - weight
            sensitive = decibels((weight**2 * variance).sum(), (error**2 * variance).sum()) < _LEAST_DECIBELS
            if sensitive:
                self.kept_float.add(layer)
            else:  # the rounding errors shift each output's mean by a known amount, which the bias takes back
                weight, bias = rounded, bias - (error * spread(mean)).sum((1, 2, 3))
        return weight.astype(np.float32), bias.astype(np.float32), sensitive


class Uncalibrated(Reduced):
    """The kernels of an int8 build in which no layer is sensitive, for tuning. Their weights mean nothing."""

    def _narrow(self, layer: str, activation: str, channels: int) -> Storage:
        return Storage(_code_type(activation))


class Int16(Reduced):
    """Maps in float32, and products in 16-bit integers but for sampling offsets and predictors."""

    def storage(self, layer: Layer, activation: str, channels: int) -> Storage:
        return FLOAT

    def convolution(
        self, layer: Layer, op: Conv, weights: Weights, source: Storage, added: Storage, result: Storage
    ) -> tuple[Conv, Weights]:
        return replace(op, int16=layer.role not in IN_FLOAT32), weights


def without_photos(precision: str, sections: Sequence[Section]) -> Reduced | None:
    """All that int16 and bf16 need, and what gives a model the kernels of int8. `sections` are the backbone's."""
    early = before_deformable(sections)
    return {"int16": Int16(), "bf16": Reduced(float_parts=early), "int8": Uncalibrated()}.get(precision)


def before_deformable(sections: Sequence[Section]) -> tuple[str, ...]:
    """Noise moves a deformable layer's sampling positions, which makes more noise. So it may only start late."""
    last = max((i for i, section in enumerate(sections) if any(layer.offsets for layer in section.layers)), default=0)
    return tuple(section.name for section in sections[:last])


def _code_type(activation: str) -> str:
    return "uint8" if activation == "relu" else "int8"


_LEAST_DECIBELS = 20  # of signal over rounding noise, below which a layer stays float32
_OWN_SHARE = 0.5


def _ranges(peaks: np.ndarray) -> np.ndarray:
    """The largest magnitude that each channel can store.

    A range of its own is finest for a channel, but it moves the differences between channels into the next layer's
    weights, and clips a channel that calibration happened not to excite. So it goes halfway to the usual range.
    """
    usual = max(float(np.quantile(peaks, 0.9)), float(peaks.max()) / 64, 1e-12)
    return np.maximum(peaks, np.maximum(peaks, usual / 64) ** _OWN_SHARE * usual ** (1 - _OWN_SHARE)).astype(np.float32)


def _headroom(pixels: int) -> float:
    """Clipping one value in 100,000 costs about what it saves in rounding.

    The largest of n values with an exponential tail grows as log n. So the peaks of a small map understate that
    range, and those of a large one overstate it.
    """
    return math.log(1e5) / math.log(max(pixels, 1000))


def decibels(signal: float, noise: float) -> float:
    return 10 * float(np.log10(max(float(signal), 1e-30) / max(float(noise), 1e-30)))
