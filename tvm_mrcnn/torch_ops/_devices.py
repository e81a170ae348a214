"""All that differs between the devices that tensors can be on. A new one is a class here and an entry in `device`."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch

from tvm_mrcnn import targets
from tvm_mrcnn.compiler import export
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.torch_ops import _openmp


class Device(Hashable, Protocol):
    target: targets.Target
    identity: str  # all about the machine that a stored kernel depends on
    suffix: str  # of a stored kernel, which tells TVM how to load it
    band_bytes: int  # the room for what is worked through piece by piece: columns, or RoIs before their transposition

    def store(self, module: Any, path: Path) -> None:
        """Write a compiled kernel to a file."""

    def launching(self) -> AbstractContextManager[None]:
        """The context in which an operator's kernels are called."""


class _Cpu:
    suffix = ".ll"  # optimised LLVM IR, which TVM loads without a linker
    band_bytes = 4 << 20

    def __init__(self) -> None:
        self.target = targets.resolve("llvm")
        self.identity = f"{self.target.tvm} OpenMP={_openmp.AVAILABLE}"

    def store(self, module: Any, path: Path) -> None:
        path.write_text(_openmp.with_launcher(module.inspect_source("ll")), encoding="utf-8")

    def launching(self) -> AbstractContextManager[None]:
        return _openmp.threads()


class _Cuda:
    suffix = ".so"
    band_bytes = 256 << 20

    def __init__(self, place: torch.device) -> None:
        self._place, self._ffi = place, libraries.load_cuda_runtime()
        major, minor = torch.cuda.get_device_capability(place)
        self.target = targets.resolve(f"cuda:sm_{major}{minor}")
        self.identity = str(self.target.tvm)

    def store(self, module: Any, path: Path) -> None:
        export.write_library(module, path, self.target)

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._place).cuda_stream
        with (
            torch.cuda.device(self._place),
            self._ffi.use_raw_stream(self._ffi.device("cuda", self._place.index), stream),
        ):
            yield


@functools.cache
def device(place: torch.device) -> Device:
    if place.type == "cpu":
        return _Cpu()
    if place.type == "cuda" and torch.version.hip is None:
        return _Cuda(place)
    raise InputError(
        f"tvm_mrcnn.torch_ops has no kernels for tensors on {place}. Move them to the CPU or to an NVIDIA GPU."
    )
