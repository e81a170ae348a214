"""NVIDIA's driver for one GPU, and its memory as tensors.

Memory is ours, not TVM's, which aborts the process when it cannot free some, as is so after any kernel's fault.
"""

import ctypes
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_mrcnn.errors import Error, OutOfMemoryError
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.system import cuda_driver

CUDA = 2  # DLPack's number for the device
DEFAULT_STREAM = 0

_OUT_OF_MEMORY = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DriverError(RuntimeError):
    """Its text is the name of CUDA's error."""


class Context:
    """The GPU's primary context, which TVM and other libraries use too."""

    def __init__(self, gpu: cuda_driver.Gpu, index: int) -> None:
        self.gpu, self.index = gpu, index
        self._driver, self._process = cuda_driver.library(), os.getpid()
        device, self._handle = ctypes.c_int(), ctypes.c_void_p()
        self._driver.cuDeviceGet(ctypes.byref(device), index)
        if status := self._driver.cuDevicePrimaryCtxRetain(ctypes.byref(self._handle), device):
            cause = cuda_driver.error_name(status)
            raise Error(f"The GPU ({gpu.name}) cannot be used ({cause}). See what nvidia-smi says.")

    def status(self, name: str, *arguments: Any) -> int:
        """Call the driver, and leave this thread's context as it was. Numbers are passed as 64 bits."""
        if os.getpid() != self._process:
            raise Error("CUDA does not survive a fork. Start processes with spawn, or load the model after the fork.")
        if status := self._driver.cuCtxPushCurrent_v2(self._handle):
            return status
        try:
            return self._driver[name](*(ctypes.c_void_p(x) if isinstance(x, int) else x for x in arguments))
        finally:
            self._driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.status(name, *arguments):
            raise DriverError(cuda_driver.error_name(status))

    def release(self, name: str, handle: int) -> None:
        if os.getpid() == self._process:
            self.status(name, handle)


class Handle:
    """What the driver's function `create` makes, until this object goes."""

    def __init__(self, context: Context, create: str, release: str, *arguments: Any) -> None:
        made = ctypes.c_void_p()
        if status := context.status(create, ctypes.byref(made), *arguments):
            kind = MemoryError if status == _OUT_OF_MEMORY else DriverError
            raise kind(cuda_driver.error_name(status))
        self.value = made.value or 0
        weakref.finalize(self, context.release, release, self.value).atexit = False


class Memory(Handle):
    """On the GPU or, if `pinned`, on the host, where the GPU can copy it while the host goes on."""

    def __init__(self, context: Context, size: int, purpose: str, pinned: bool = False) -> None:
        functions = ("cuMemAllocHost_v2", "cuMemFreeHost") if pinned else ("cuMemAlloc_v2", "cuMemFree_v2")
        try:
            super().__init__(context, *functions, min(max(size, 1), 2**62))
        except MemoryError:
            place = "The host" if pinned else f"The GPU ({context.gpu.name}, {context.gpu.memory >> 20} MiB)"
            raise OutOfMemoryError(
                f"{place} has too little free memory for {purpose}: it refused {math.ceil(size / 2**20)} MiB more. "
                "Free some, lower scale, max_detections or max_proposals, work in tiles, or compile with "
                "--precision fp16 or a smaller --min-size."
            ) from None
        self.size, self._index = size, context.index
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (self.value, False)}

    def array(self, offset: int, shape: Sequence[int], dtype: Any) -> np.ndarray:
        """A view of pinned memory, which keeps that alive."""
        strides = [np.dtype(dtype).itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return np.ndarray(shape, dtype, np.asarray(self), offset, strides)

    def tensor(self, offset: int, shape: Sequence[int], dtype: Any) -> Any:
        """A view of the GPU's memory, which keeps that alive. NumPy describes it, and never reads it."""
        capsule = self.array(offset, shape, dtype).__dlpack__()
        device = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)  # a DLTensor's second field
        (ctypes.c_int32 * 2).from_address(device)[:] = [CUDA, self._index]
        return libraries.load_runtime().from_dlpack(capsule)
