"""Where tensors live. This is all that differs between back ends at run time."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from tvm_mrcnn.artifact import ALIGNMENT, Manifest
from tvm_mrcnn.errors import ArtifactError, InputError, OutOfMemoryError
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.cuda import Cuda
from tvm_mrcnn.runtime.options import Input, whole_number

Tensor = Any  # tvm_ffi.Tensor, which cannot be imported before `libraries.load_runtime`

_CPU, _NAIVE_ALLOCATOR = 1, 1
_HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18
_MAP_NORESERVE = 0x4000  # the workspace has room for max_detections, and only the pages that are used cost memory


class Device(Protocol):
    """A call is `stage`, `launch` and `fetch`, in that order."""

    vm_arguments: tuple[int, ...]  # for vm_initialization: type, id and allocator of each device, the host last

    def weight(self, mapped: np.ndarray) -> Tensor:
        """A tensor of an aligned array that never changes."""

    def upload(self, array: np.ndarray) -> Tensor:
        """A copy of an array with any strides."""

    def download(self, tensor: Tensor) -> np.ndarray:
        """A copy that owes nothing to TVM or to the model's library."""

    def workspace(self, size: int) -> Tensor:
        """At least `size` bytes, with any content. It is kept for the next call."""

    def stage(self, inputs: Sequence[Input], following: Sequence[Input] | None) -> list[Any]:
        """A program's arguments. `following` is the very object that the next call will get, if that is known."""

    def launch(self, prologue: Callable[[], object] | None) -> None:
        """Launch the kernels that `prologue` does, which depend on nothing but the inputs' sizes."""

    def fetch(self, results: Sequence[Tensor]) -> list[np.ndarray]:
        """`download` for each."""

    def synchronize(self) -> None:
        """Wait for the kernels that have been launched."""


def device_number(device: Any) -> int:
    if isinstance(device, str) or hasattr(device, "type"):  # as PyTorch names devices
        raise InputError(
            f"The device is the number of a GPU, such as 0, not {str(device)!r}. Whether a model runs on a CPU or on "
            "a GPU is settled when it is compiled: with --target cpu or --target cuda."
        )
    return whole_number("device", device, 0)


def open_device(manifest: Manifest, index: int) -> Device:
    """The device that runs an artifact, with the runtime libraries that it needs loaded."""
    kind = manifest.target["device"]
    if kind == "cuda":
        return Cuda(manifest.target, index)
    if kind != "cpu":
        raise ArtifactError(f"This runtime cannot run an artifact for {kind!r}. Compile it with --target cpu.")
    if index != 0:
        raise InputError(f"device={index} picks a GPU, and this artifact was compiled for a CPU. Leave it out.")
    return Cpu()


class Cpu:
    vm_arguments: tuple[int, ...] = (_CPU, 0, _NAIVE_ALLOCATOR)

    def __init__(self) -> None:
        self._ffi = libraries.load_runtime()
        self._workspace: Tensor | None = None

    def weight(self, mapped: np.ndarray) -> Tensor:
        return self._ffi.from_dlpack(mapped)

    def upload(self, array: np.ndarray) -> Tensor:
        room = np.empty(array.nbytes + ALIGNMENT, np.uint8)
        # Spelled out, since NumPy's own strides for an empty array are not the ones that kernels expect.
        strides = [array.itemsize * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        aligned = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % ALIGNMENT, strides)
        aligned[...] = array
        return self._ffi.from_dlpack(aligned)

    def download(self, tensor: Tensor) -> np.ndarray:
        shape = tuple(tensor.shape)
        return np.from_dlpack(tensor).copy() if all(shape) else np.empty(shape, str(tensor.dtype))

    def stage(self, inputs: Sequence[Input], following: Sequence[Input] | None) -> list[Any]:
        return [self.upload(x) if isinstance(x, np.ndarray) else self._ffi.Shape(x) for x in inputs]

    def launch(self, prologue: Callable[[], object] | None) -> None:
        if prologue:
            prologue()

    def fetch(self, results: Sequence[Tensor]) -> list[np.ndarray]:
        return [self.download(tensor) for tensor in results]

    def workspace(self, size: int) -> Tensor:
        if self._workspace is None or self._workspace.shape[0] < size:
            self._workspace = None  # first, so that the two never add up
            self._workspace = self._new_workspace(size)
        return self._workspace

    def _new_workspace(self, size: int) -> Tensor:
        try:
            memory = mmap.mmap(
                -1, (size // _HUGE_PAGE + 1) * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
            )
        except (OSError, OverflowError):
            raise OutOfMemoryError(
                f"There is no room for {size >> 20} MiB of working memory. "
                "Lower scale, max_detections or max_proposals, work in tiles, or compile with a smaller --min-size."
            ) from None
        # Huge pages save page faults and TLB misses. Wiping spares this process copy-on-write faults after a fork.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                memory.madvise(advice)
        return self._ffi.from_dlpack(np.frombuffer(memory, np.uint8))

    def synchronize(self) -> None:
        pass
