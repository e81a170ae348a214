"""An NVIDIA GPU as a `devices.Device`. Once warm, a call allocates nothing, and waits only for counts and results."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvm_mrcnn.artifact import ALIGNMENT
from tvm_mrcnn.errors import ArtifactError, InputError
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.cuda_context import CUDA, DEFAULT_STREAM, Context, Handle, Memory
from tvm_mrcnn.runtime.cuda_graphs import Graphs
from tvm_mrcnn.runtime.gpu_images import GpuArray
from tvm_mrcnn.runtime.options import Input
from tvm_mrcnn.system import cuda_driver

Tensor = Any

_CPU, _NAIVE_ALLOCATOR = 1, 1
_NON_BLOCKING, _NO_TIMING = 1, 2  # flags of a stream, and of an event
_LONGEST_GAP = 1 << 16  # bytes between results that are still fetched in one copy


class Cuda:
    """`target` is the manifest's. Kernels run on the default stream, since that is where the VM reads counts."""

    def __init__(self, target: Mapping[str, Any], index: int) -> None:
        gpus = cuda_driver.gpus()
        if index >= len(gpus):
            known = ", ".join(f"{number} ({gpu.name})" for number, gpu in enumerate(gpus))
            raise InputError(f"There is no GPU {index}. This machine's are: {known}.")
        _check_gpu(gpus[index], target)
        self.vm_arguments: tuple[int, ...] = (CUDA, index, _NAIVE_ALLOCATOR, _CPU, 0, _NAIVE_ALLOCATOR)
        self._ffi, self._context = libraries.load_cuda_runtime(), Context(gpus[index], index)
        self._side = Handle(self._context, "cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)
        self._uploaded = Handle(self._context, "cuEventCreate", "cuEventDestroy_v2", _NO_TIMING)
        self._graphs = Graphs(self._context, self._side)
        # Graphs hold addresses, so every image is read from "inputs". The next one waits in "landing" meanwhile.
        self._kept: dict[str, Memory] = {}
        self._sizes: tuple[tuple[int, ...], ...] = ()
        self._following: Sequence[Input] | None = None
        self._staged: Sequence[Input] | None = None  # those that are in "inputs" already
        self._busy = self._uploading = False

    def weight(self, mapped: np.ndarray) -> Tensor:
        return self._filled(mapped, "the weights")

    def upload(self, array: np.ndarray) -> Tensor:
        return self._filled(np.ascontiguousarray(array), "an array")

    def download(self, tensor: Tensor) -> np.ndarray:
        array = np.empty(tuple(tensor.shape), str(tensor.dtype))
        self._copy("DtoH", array.ctypes.data, tensor.data_ptr(), array.nbytes)
        self.synchronize()
        return array

    def synchronize(self) -> None:
        self._context.call("cuStreamSynchronize", DEFAULT_STREAM)

    def workspace(self, size: int) -> Tensor:
        if self._reserve("workspace", size, grown=size):
            self._graphs.forget()
        return self._kept["workspace"].tensor(0, [self._kept["workspace"].size], np.uint8)

    def stage(self, inputs: Sequence[Input], following: Sequence[Input] | None) -> list[Any]:
        in_place, self._staged = self._staged is inputs, None
        if self._busy:  # the last call failed, and may have left copies under way
            self._context.call("cuStreamSynchronize", self._side.value)
            self.synchronize()
        self._busy, self._uploading = True, False
        self._following = None if following is None or any(isinstance(x, GpuArray) for x in following) else following
        *offsets, size = _offsets(inputs)
        ahead = _offsets(self._following or ())[-1]
        if self._reserve("inputs", max(size, ahead)):
            self._graphs.forget()
            in_place = False
        if ahead:
            self._reserve("landing", ahead)
            self._reserve("pinned ahead", ahead)
        if not in_place:
            self._reserve("pinned inputs", size)
            self._send(inputs, self._kept["pinned inputs"], self._kept["inputs"], DEFAULT_STREAM)
        self._sizes = tuple(x if isinstance(x, tuple) else x.shape for x in inputs)
        return [
            self._ffi.Shape(x) if isinstance(x, tuple) else self._kept["inputs"].tensor(offset, x.shape, x.dtype)
            for x, offset in zip(inputs, offsets, strict=True)
        ]

    def launch(self, prologue: Callable[[], object] | None) -> None:
        if prologue:
            self._graphs.launch(self._sizes, prologue)
        if self._following and not self._uploading:
            self._uploading = True
            self._send(self._following, self._kept["pinned ahead"], self._kept["landing"], self._side.value)
            self._context.call("cuEventRecord", self._uploaded.value, self._side.value)

    def fetch(self, results: Sequence[Tensor]) -> list[np.ndarray]:
        places = [(tensor.data_ptr(), _byte_size(tensor)) for tensor in results]
        spans = _spans(places, self._kept["workspace"])
        *starts, total = itertools.accumulate(map(len, spans), initial=0)
        self._reserve("pinned results", total, grown=max(2 * total, 1 << 20))
        pinned = self._kept["pinned results"]
        for start, span in zip(starts, spans, strict=True):
            self._copy("DtoH", pinned.value + start, span.start, len(span))
        if self._following:
            self._context.call("cuStreamWaitEvent", DEFAULT_STREAM, self._uploaded.value, 0)
            self._copy("DtoD", self._kept["inputs"].value, self._kept["landing"].value, _offsets(self._following)[-1])
        self.synchronize()
        self._busy, self._staged, self._following = False, self._following, None

        def offset(place: int) -> int:
            return next((at + place - span.start for at, span in zip(starts, spans, strict=True) if place in span), 0)

        return [pinned.array(offset(x.data_ptr()), tuple(x.shape), str(x.dtype)).copy() for x in results]

    def _reserve(self, name: str, size: int, grown: int | None = None) -> bool:
        """Whether it had to grow, which loses its content. By default that leaves room for somewhat larger images."""
        if name in self._kept and size <= self._kept[name].size:
            return False
        if name in self._kept:
            self.synchronize()
            del self._kept[name]  # first, so that the two never add up
        purpose = "working memory" if name == "workspace" else "the image and its results"
        self._kept[name] = Memory(self._context, grown or size + size // 4, purpose, name.startswith("pinned"))
        return True

    def _send(self, inputs: Sequence[Input], pinned: Memory, to: Memory, stream: int) -> None:
        offsets, sent = _offsets(inputs), 0
        for value, (start, end) in zip(inputs, itertools.pairwise(offsets), strict=True):
            if isinstance(value, GpuArray):
                self._copy("HtoD", to.value + sent, pinned.value + sent, start - sent, stream)
                self._copy("DtoD", to.value + start, value.address, value.nbytes, stream)
                sent = end
            elif not isinstance(value, tuple):
                pinned.array(start, value.shape, value.dtype)[...] = value
        self._copy("HtoD", to.value + sent, pinned.value + sent, offsets[-1] - sent, stream)

    def _filled(self, array: np.ndarray, purpose: str) -> Tensor:
        memory = Memory(self._context, array.nbytes, purpose)
        self._copy("HtoD", memory.value, array.ctypes.data, array.nbytes)
        self.synchronize()
        return memory.tensor(0, array.shape, array.dtype)

    def _copy(self, direction: str, to: int, source: int, size: int, stream: int = DEFAULT_STREAM) -> None:
        if size:
            self._context.call(f"cuMemcpy{direction}Async_v2", to, source, size, stream)


def _offsets(inputs: Sequence[Input]) -> list[int]:
    """Of inputs that lie one after the other, and of their end."""
    sizes = (0 if isinstance(x, tuple) else -(-x.nbytes // ALIGNMENT) * ALIGNMENT for x in inputs)
    return list(itertools.accumulate(sizes, initial=0))


def _byte_size(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * np.dtype(str(tensor.dtype)).itemsize


def _spans(places: Sequence[tuple[int, int]], workspace: Memory) -> list[range]:
    """Addresses that cover each start and length. Neighbours in the workspace are joined."""
    spans: list[range] = []
    for start, end in sorted((start, start + length) for start, length in places if length):
        inside = bool(spans) and spans[-1].start >= workspace.value and end <= workspace.value + workspace.size
        if inside and start <= spans[-1].stop + _LONGEST_GAP:
            spans[-1] = range(spans[-1].start, max(spans[-1].stop, end))
        else:
            spans.append(range(start, end))
    return spans


def _check_gpu(gpu: cuda_driver.Gpu, target: Mapping[str, Any]) -> None:
    architectures, compiler = target["gpu_architectures"], tuple(target["cuda_version"])
    own = f"--target cuda:sm_{gpu.architecture}"
    if gpu.architecture < min(architectures):
        raise ArtifactError(
            f"The GPU ({gpu.name}, sm_{gpu.architecture}) is too old for this artifact, which needs "
            f"sm_{min(architectures)} or newer. Compile it with {own if gpu.architecture >= 75 else '--target cpu'}."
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
