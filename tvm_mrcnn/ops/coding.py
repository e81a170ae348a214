"""Maps and weights in 8 bits or bfloat16, for the CPU's dot-product instructions.

An 8-bit map holds whole multiples of a step per channel: uint8 after a ReLU and int8 otherwise, so 0 always means 0.
The model folds the steps into its weights, and kernels never see them.
"""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, as_type, dtype_of, f32

BFLOAT16 = "uint16"  # held as its bits, since TVM would legalise the real type away
LARGEST_CODE = {"uint8": 255, "int8": 127}


@dataclass(frozen=True)
class Coding:
    """The types around a convolution whose input is `Conv.dtype`.

    A residual is followed, among the kernel's inputs, by its factor per channel; a weight by its step per output.
    """

    output: str
    residual: str = "float32"
    floating: bool = False  # the weights and products must stay float32


@dataclass(frozen=True)
class Dot:
    """An instruction that adds `width` products of neighbouring channels to each 32-bit lane."""

    width: int
    operand: str  # the type in which it takes the map
    weight: str
    total: str

    def offset(self, stored: str) -> int:
        """What is added to a stored value to make it an operand."""
        return {("int8", "uint8"): 128, ("uint8", "int8"): -128}.get((stored, self.operand), 0)

    def operand_of(self, value: Expr) -> Expr:
        if self.operand == "float32":
            return widened(value)
        if offset := self.offset(dtype_of(value)):
            return (value.astype("int32") + offset).astype(self.operand)
        return value.astype(self.operand)

    def factor(self, value: Expr) -> Expr:
        return widened(value) if self.total == "float32" else value.astype(self.total)

    def encode(self, weight: np.ndarray, bias: np.ndarray, stored: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A layer's weight in this instruction's type, its step per output, and the bias that goes with the two."""
        ones = np.ones(len(weight), np.float32)
        if self.weight == "float32":
            return weight, ones, bias
        if self.weight == BFLOAT16:
            bits = np.ascontiguousarray(weight, np.float32).view(np.uint32)
            return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(BFLOAT16), ones, bias
        codes, steps = quantised(weight)
        return codes, steps, bias - self.offset(stored) * steps * codes.sum((1, 2, 3), np.float64)


FLOAT32 = Dot(1, "float32", "float32", "float32")


def quantised(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int8 codes, and the step of each output channel."""
    peaks = np.abs(weight).max((1, 2, 3))
    steps = np.maximum(peaks / LARGEST_CODE["int8"], np.finfo(np.float32).tiny).astype(np.float32)
    return np.rint(weight / steps[:, None, None, None]).astype(np.int8), steps


def values_of(stored: np.ndarray) -> np.ndarray:
    """`widened`, for an array."""
    return (stored.astype(np.uint32) << 16).view(np.float32) if stored.dtype == BFLOAT16 else stored.astype(np.float32)


def widened(value: Expr) -> Expr:
    """A stored value as float32."""
    if dtype_of(value) == BFLOAT16:
        return tirx.reinterpret("float32", value.astype("uint32") << 16)
    return f32(value.astype("int32") if dtype_of(value) in LARGEST_CODE else value)


def narrowed(value: Expr, dtype: str) -> Expr:
    """A float32 value as the nearest one that `dtype` can store."""
    if dtype == BFLOAT16:
        return ((tirx.reinterpret("uint32", value) + as_type(0x8000, "uint32")) >> 16).astype(dtype)
    if dtype not in LARGEST_CODE:
        return value.astype(dtype)
    largest = LARGEST_CODE[dtype]
    within = tirx.min(tirx.max(value, f32(-largest if dtype == "int8" else 0)), f32(largest))
    return (tirx.nearbyint(within) if dtype == "int8" else within + 0.5).astype("int32").astype(dtype)
