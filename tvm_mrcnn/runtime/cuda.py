"""An NVIDIA GPU as a `devices.Device`."""

import ctypes
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvm_mrcnn.errors import ArtifactError, Error, InputError
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.system import cuda_driver

Tensor = Any

_CPU, _CUDA, _NAIVE_ALLOCATOR = 1, 2, 1


class Cuda:
    """`target` is the manifest's. Kernels and copies go to the GPU's default stream."""

    def __init__(self, target: Mapping[str, Any], index: int) -> None:
        gpus = cuda_driver.gpus()
        if index >= len(gpus):
            known = ", ".join(f"{number} ({gpu.name})" for number, gpu in enumerate(gpus))
            raise InputError(f"There is no GPU {index}. This machine's are: {known}.")
        self._gpu, self._process = gpus[index], os.getpid()
        _check_gpu(self._gpu, target)
        self._ffi = libraries.load_cuda_runtime()
        self._device = self._ffi.device("cuda", index)
        self.vm_arguments: tuple[int, ...] = (_CUDA, index, _NAIVE_ALLOCATOR, _CPU, 0, _NAIVE_ALLOCATOR)

    def weight(self, mapped: np.ndarray) -> Tensor:
        return self._filled(mapped, "the weights")

    def upload(self, array: np.ndarray) -> Tensor:
        return self._filled(np.ascontiguousarray(array), "the picture")

    def download(self, tensor: Tensor) -> np.ndarray:
        array = np.empty(tuple(tensor.shape), str(tensor.dtype))
        if array.size:
            self._call("TVMTensorCopyToBytes", tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return array

    def workspace(self, size: int) -> Tensor:
        return self._empty([size], np.dtype(np.uint8), "working memory")

    def synchronize(self) -> None:
        self._call("Device_StreamSync", self._device, 0)

    def _filled(self, array: np.ndarray, purpose: str) -> Tensor:
        tensor = self._empty(array.shape, array.dtype, purpose)
        if array.size:
            self._call("TVMTensorCopyFromBytes", tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return tensor

    def _empty(self, shape: Sequence[int], dtype: np.dtype, purpose: str) -> Tensor:
        if os.getpid() != self._process:
            raise Error("CUDA does not survive a fork. Start processes with spawn, or load the model after the fork.")
        try:
            ffi = self._ffi
            return self._call("TVMTensorAllocWithScope", ffi.Shape(shape), ffi.dtype(str(dtype)), self._device, None)
        except RuntimeError as error:
            cause = str(error).strip().rpartition("\n")[2]
            if "out of memory" not in cause:
                raise Error(f"The GPU ({self._gpu.name}) cannot be used ({cause}). See what nvidia-smi says.") from None
            raise Error(
                f"The GPU ({self._gpu.name}, {self._gpu.memory >> 20} MiB) has too little free memory for {purpose}: "
                f"it refused {math.ceil(math.prod(shape) * dtype.itemsize / 2**20)} MiB more. Free some, lower "
                "max_detections, or compile with --precision fp16 or a smaller --min-size."
            ) from None

    def _call(self, name: str, *arguments: Any) -> Any:
        return self._ffi.get_global_func(f"runtime.{name}")(*arguments)


def _check_gpu(gpu: cuda_driver.Gpu, target: Mapping[str, Any]) -> None:
    architectures, compiler = target["gpu_architectures"], tuple(target["cuda_version"])
    own = f"--target cuda:sm_{gpu.architecture}"
    if gpu.architecture < min(architectures):
        raise ArtifactError(
            f"The GPU ({gpu.name}, sm_{gpu.architecture}) is too old for this artifact, which needs "
            f"sm_{min(architectures)} or newer. Compile it with {own if gpu.architecture >= 75 else '--target llvm'}."
        )
    runs = f"The NVIDIA driver is too old: it runs CUDA {gpu.driver[0]}.{gpu.driver[1]}"
    if gpu.driver[0] == compiler[0] == 12 < libraries.cuda_major():
        raise ArtifactError(
            f"{runs}, and this TVM needs CUDA 13. Install the wheel that `pack` writes for this artifact."
        )
    if gpu.driver[0] < (major := max(libraries.cuda_major(), compiler[0])):
        raise ArtifactError(f"{runs}, and this artifact needs CUDA {major}. Update the driver.")
    native = any(built // 10 == gpu.architecture // 10 and built <= gpu.architecture for built in architectures)
    if not native and not target.get("ptx"):
        raise ArtifactError(f"This artifact has no code for the GPU ({gpu.name}). Compile it with {own}.")
    if not native and gpu.driver < compiler:
        raise ArtifactError(
            f"{runs}, and cannot compile this artifact's PTX, which is from CUDA {compiler[0]}.{compiler[1]}. "
            f"Update the driver, or compile with {own}."
        )
