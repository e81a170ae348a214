"""A scheduled operator: what a back end gives the model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx


@dataclass(frozen=True, eq=False)
class Kernel:
    func: tirx.PrimFunc
    name: str
    # From a layer's weight and bias, as PyTorch holds them, to the arrays that `func` takes after its other inputs.
    pack: Callable[[np.ndarray, np.ndarray], list[np.ndarray]] | None = None
    flops_per_row: float = 0  # the arithmetic really done, per row of the output
    overwrites: int | None = None  # an input that the output may share its memory with
