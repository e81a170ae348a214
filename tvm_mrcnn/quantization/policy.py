"""The type in which each layer stores its output, and which layers multiply in float32 all the same."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tvm_mrcnn.ops.coding import BFLOAT16, LARGEST_CODE, quantised


@dataclass(frozen=True)
class Statistics:
    """Of each channel of a layer's output, on the calibration pictures."""

    peak: np.ndarray  # of the magnitude
    mean: np.ndarray
    power: np.ndarray  # the mean square
    pixels: int  # that were seen


@dataclass(frozen=True)
class Storage:
    dtype: str
    steps: np.ndarray | None = None  # per channel: what a stored 1 stands for
    statistics: Statistics | None = None

    def unit(self, channels: int) -> np.ndarray:
        return np.ones(channels, np.float32) if self.steps is None else self.steps


FLOAT = Storage("float32")


@dataclass
class Reduced:
    """bfloat16, or with `statistics`, 8 bits wherever they keep rounding noise far below the signal."""

    statistics: Mapping[str, Statistics] | None = None
    float_parts: tuple[str, ...] = ()  # layers and whole stages whose outputs stay float32
    kept_float: set[str] = field(default_factory=set)  # the other layers that are found to be sensitive

    def storage(self, layer: str, activation: str, channels: int) -> Storage:
        if within(layer, self.float_parts):
            return FLOAT
        if self.statistics is None:
            return Storage(BFLOAT16)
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
        return Storage(dtype, steps, seen)

    def folded(
        self, layer: str, weight: np.ndarray, bias: np.ndarray, source: Storage, result: Storage, exact: bool
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """The weight and bias that turn stored inputs into stored outputs, and whether they must stay float32."""
        sensitive = exact
        if result.steps is not None:
            weight, bias = weight / result.steps[:, None, None, None], bias / result.steps
        if source.steps is not None and source.statistics is not None:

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

    def storage(self, layer: str, activation: str, channels: int) -> Storage:
        return Storage(_code_type(activation))


def without_photos(precision: str, weight_names: Iterable[str]) -> Reduced | None:
    """All that bf16 needs, and what gives a model the kernels of int8."""
    if precision != "bf16":
        return Uncalibrated() if precision == "int8" else None
    # Noise moves a deformable layer's sampling positions, which makes more noise. So it may only start late.
    stages = [
        int(found[1]) for name in weight_names if (found := re.fullmatch(r"stage(\d+)\..*\.offset\.weight", name))
    ]
    return Reduced(float_parts=("stem", *map("stage{}".format, range(max(stages)))) if stages else ())


def within(name: str, parts: tuple[str, ...]) -> bool:
    return f"{name}.".startswith(tuple(f"{part}." for part in parts))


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
