"""Images that are on a GPU already, from any library that speaks DLPack."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.cuda_context import CUDA

_CUDA_MANAGED = 13
_LEGACY_DEFAULT_STREAM = 1  # as DLPack numbers it


def is_on_gpu(value: Any) -> bool:
    try:
        return value.__dlpack_device__()[0] in (CUDA, _CUDA_MANAGED)
    except (AttributeError, TypeError, ValueError, BufferError):
        return False


@dataclass(frozen=True, eq=False)
class GpuArray:
    """A contiguous image, or a batch of them."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    gpu: int
    owner: Any  # keeps the memory alive

    @classmethod
    def of(cls, value: Any) -> "GpuArray":
        """Naming our stream makes the array's library finish its work on it first."""
        try:
            tensor = libraries.load_runtime().from_dlpack(value.__dlpack__(stream=_LEGACY_DEFAULT_STREAM))
            dtype = np.dtype(str(tensor.dtype))
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"This {type(value).__name__} on a GPU cannot be read through DLPack: {error}") from None
        if not tensor.is_contiguous():
            raise InputError("An image on a GPU must be contiguous. With PyTorch, pass image.contiguous().")
        return cls(tensor.data_ptr(), tuple(tensor.shape), dtype, value.__dlpack_device__()[1], tensor)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self) -> list["GpuArray"]:
        step = math.prod(self.shape[1:]) * self.dtype.itemsize
        starts = (self.address + row * step for row in range(self.shape[0]))
        return [dataclasses.replace(self, address=start, shape=self.shape[1:]) for start in starts]
