"""An artifact's library, weights and VM, for one thread at a time. docs/artifact-format.md describes its functions."""

import functools
import mmap
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvm_mrcnn.artifact import LIBRARY, WEIGHTS, Manifest
from tvm_mrcnn.errors import ArtifactError, Error
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.checks import check_artifact
from tvm_mrcnn.runtime.cuda_context import DriverError
from tvm_mrcnn.runtime.devices import open_device
from tvm_mrcnn.runtime.options import Input

Observer = Callable[[dict[str, Any], np.ndarray], None]
_Note = Callable[[dict[str, Any], float, Any], None]

_FIRST_SPARE = 32 << 20  # bytes


class CallTime(NamedTuple):
    seconds: float
    rows: int  # the first dimension of the call's last argument


class Program:
    def __init__(self, folder: Path, device: int) -> None:
        self.manifest = Manifest.read(folder)
        check_artifact(folder, self.manifest)
        self._folder, self._on_gpu = folder, self.manifest.target["device"] != "cpu"
        self._device = open_device(self.manifest, device)
        self._library = libraries.load_model(folder / LIBRARY)
        self._weights = [self._device.weight(array) for array in _mapped_weights(folder / WEIGHTS, self.manifest)]
        self._vm = self._new_vm()
        self._has_prologue = self._library["has_function"]("prologue")
        self._spare = _FIRST_SPARE if self._has_prologue else 0
        self._warm = False
        self._running: dict[str, Any] | None = None

    def forget_vm(self) -> None:
        """A fork can catch the VM in the middle of a call."""
        self._vm = None

    def run(self, inputs: Sequence[Input], following: Sequence[Input] | None = None) -> list[np.ndarray]:
        """`following` is the very object that the next call will get as its inputs, if that is known."""
        # A GPU reports a fault only at some later call. Waiting for each kernel tells which it was.
        watched = self._on_gpu and (not self._warm or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1")
        self._warm = True
        return self._call(inputs, following, (lambda *_: None) if watched else None)

    def profile(self, inputs: Sequence[Input]) -> list[CallTime]:
        times: list[CallTime] = []

        def note(_call: dict[str, Any], seconds: float, output: Any) -> None:
            times.append(CallTime(seconds, int(next(iter(getattr(output, "shape", ())), 1))))

        self._watch(note, inputs)
        return times

    def observe(self, note: Observer, inputs: Sequence[Input]) -> None:
        self._watch(lambda call, _seconds, output: note(call, self._device.download(output)), inputs)

    def _watch(self, note: _Note, inputs: Sequence[Input]) -> None:
        """Run once, giving `note` each kernel call's entry in the manifest, its time and its last argument."""
        calls = iter(self.manifest.calls)
        upcoming = next(calls, None)

        def once(call: dict[str, Any], seconds: float, output: Any) -> None:  # a run starts again if it lacks room
            nonlocal upcoming
            if call is upcoming:
                note(call, seconds, output)
                upcoming = next(calls, None)

        self._call(inputs, None, once)
        if upcoming:
            raise ArtifactError(f"{self._folder} never called {upcoming['kernel']}, which it lists. Recompile it.")

    def _new_vm(self) -> Any:
        vm = self._library["vm_load_executable"]()
        vm["vm_initialization"](*self._device.vm_arguments)
        return vm

    def _watched_vm(self, note: _Note) -> Any:
        """For one run. An instrument cannot be taken off again."""
        calls, done, started = self.manifest.calls, 0, 0.0

        def instrument(_function: Any, name: str, before: bool, _result: Any, *arguments: Any) -> int:
            nonlocal done, started
            if done < len(calls) and name == calls[done]["kernel"]:
                self._device.synchronize()
                self._running = calls[done] if before else None
                if before:
                    started = time.perf_counter()
                else:
                    note(calls[done], time.perf_counter() - started, arguments[-1])
                    done += 1
            return 0  # 1 would skip the call

        vm = self._new_vm()
        vm["set_instrument"](instrument)
        return vm

    def _call(self, inputs: Sequence[Input], following: Sequence[Input] | None, note: _Note | None) -> list[np.ndarray]:
        if self._vm is None:
            self._vm = self._new_vm()
        self._running = None
        try:
            arguments = self._device.stage(inputs, following)
            (size,) = self._vm["workspace_size"](*arguments)
            while (results := self._attempt(arguments, size, note)) is None:
                self._spare *= 2
            return self._device.fetch(results)
        except RuntimeError as error:
            if not (isinstance(error, DriverError) or (self._on_gpu and "CUDA" in f"{type(error)} {error}")):
                raise
            raise self._fault(str(error).strip().partition("\n")[0]) from None

    def _attempt(self, inputs: Sequence[Any], size: int, note: _Note | None) -> Any:
        """None if the tensors whose sizes depend on the data, which lie beyond `size`, find no room."""
        vm = self._watched_vm(note) if note else self._vm
        arguments = (*inputs, self._device.workspace(size + self._spare), *self._weights)
        prologue = functools.partial(vm["prologue"], *arguments) if self._has_prologue else None
        try:
            if prologue and note:
                prologue()
            self._device.launch(None if note else prologue)
            return vm["main"](*arguments)
        except ValueError as error:
            if not prologue or "backing array" not in str(error):  # the words of a view that does not fit
                raise
            return None

    def _fault(self, cause: str) -> Error:
        call = self._running
        place = f" in the kernel {call['kernel']} of the layer {call['layer']}" if call else ""
        hint = "" if call else "To learn in which kernel, set CUDA_LAUNCH_BLOCKING=1. "
        return Error(f"The GPU failed{place} ({cause}). {hint}Restart the process, and run `verify` on {self._folder}.")


def _mapped_weights(path: Path, manifest: Manifest) -> list[np.ndarray]:
    if not manifest.weights:
        return []
    with path.open("rb") as file:
        # DLPack takes no read-only array. Nothing writes to these pages, so processes still share them.
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return [np.ndarray(weight["shape"], weight["dtype"], memory, weight["offset"]) for weight in manifest.weights]
