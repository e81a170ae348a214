"""What the layers ask of a precision, and the answers where every map is float32 or float16."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.spec.layer import Layer, Role

Weights = tuple[np.ndarray, np.ndarray]
IN_FLOAT32 = (Role.SAMPLING, Role.PREDICTOR)  # at every precision


@dataclass(frozen=True)
class Storage:
    dtype: str
    steps: np.ndarray | None = None  # per channel: what a stored 1 stands for

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def unit(self, channels: int) -> np.ndarray:
        return np.ones(channels, np.float32) if self.steps is None else self.steps


FLOAT = Storage("float32")


class Precision(Protocol):
    def storage(self, layer: Layer, activation: str, channels: int) -> Storage:
        """How the layer's output is stored."""

    def convolution(
        self, layer: Layer, op: Conv, weights: Weights, source: Storage, added: Storage, result: Storage
    ) -> tuple[Conv, Weights]:
        """`op` and its weights, which are float32's, for an input, a residual and an output that are stored so."""


@dataclass(frozen=True)
class Floating:
    dtype: str

    def storage(self, layer: Layer, activation: str, channels: int) -> Storage:
        return FLOAT if layer.role in IN_FLOAT32 else Storage(self.dtype)

    def convolution(
        self, layer: Layer, op: Conv, weights: Weights, source: Storage, added: Storage, result: Storage
    ) -> tuple[Conv, Weights]:
        return dataclasses.replace(op, dtype=self.dtype, float32_output=result.dtype != self.dtype), weights
