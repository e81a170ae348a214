"""Convolutions that a back end may run in one kernel with a neighbour. Each computes what its parts would."""

from dataclasses import dataclass

import numpy as np

from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.window import Window

Weights = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ShortcutConv:
    """`conv` with the result of `shortcut`, on another map, added before its activation.

    Called with both maps, the packed weights, and then each map's images, height and width.
    """

    conv: Conv
    shortcut: Conv

    @property
    def fits(self) -> bool:
        return _is_plain(self.conv) and _is_plain(self.shortcut) and self.shortcut.activation == "none"


@dataclass(frozen=True)
class PredictingConv:
    """`conv`, and a 1x1 convolution of its result with `outputs` in float32. Called as `conv` is."""

    conv: Conv
    outputs: int

    @property
    def predictor(self) -> Conv:
        return Conv(self.conv.outputs, self.outputs, dtype=self.conv.dtype, float32_output=True)

    @property
    def fits(self) -> bool:
        """One block must hold all of a pixel's values."""
        return _is_plain(self.conv) and self.conv.stored_outputs in (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class PooledStem:
    """`conv` of the image, and max pooling of its result. Called as `conv` is."""

    conv: Conv

    @property
    def pool(self) -> Window:
        return Window.square(3, 2)

    @property
    def fits(self) -> bool:
        conv, kernel = self.conv, self.conv.window.kernel
        is_stem = conv.dense_channels and conv.groups == 1 and conv.window == Window(kernel, (2, 2))
        return is_stem and _is_half(conv) and conv.channels <= 4 and max(kernel) <= 8


def joined(first: Weights, second: Weights) -> Weights:
    """Two layers' weights as one kernel's."""
    return np.concatenate([first[0].ravel(), second[0].ravel()]), np.concatenate([first[1], second[1]])


def parted(first: Conv, second: Conv, weight: np.ndarray, bias: np.ndarray) -> list[Weights]:
    weights = np.split(weight, [first.outputs * first.channels * first.window.taps])
    return [
        (own.reshape(op.outputs, op.channels, *op.window.kernel), added)
        for op, own, added in zip((first, second), weights, np.split(bias, [first.outputs]), strict=True)
    ]


def _is_half(op: Conv) -> bool:
    return op.dtype == op.output_dtype == "float16" and op.residual == "none" and not op.deformation


def _is_plain(op: Conv) -> bool:
    return _is_half(op) and op.groups == 1 and not op.dense_channels and max(op.window.kernel) <= 8
