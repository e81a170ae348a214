"""A loaded artifact: arrays in, arrays out. docs/artifact-format.md describes the program that it calls."""

import itertools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tvm_mrcnn.artifact import LIBRARY, MANIFEST, WEIGHTS, Manifest
from tvm_mrcnn.errors import ArtifactError, Error
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.checks import check_artifact
from tvm_mrcnn.runtime.devices import Tensor, device_number, open_device
from tvm_mrcnn.runtime.options import Input, Options, whole_number
from tvm_mrcnn.runtime.worker import Worker
from tvm_mrcnn.system import host

MAX_THREADS = 1024

_T = TypeVar("_T")
Observer = Callable[[dict[str, Any], np.ndarray], None]


class ShapeMisfit(Error):
    """The shapes of some arrays fit the graph's inputs, but not an operator inside it."""


class CallTime(NamedTuple):
    seconds: float
    rows: int  # the first dimension of the call's last argument


class Engine:
    """Safe to call from any thread, and in the child of a fork. Calls run one at a time."""

    def __init__(self, folder: str | os.PathLike[str], threads: int | None = None, device: int = 0) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.threads = host.default_threads() if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
        self.threads_given = threads is not None
        self.device = device_number(device)
        self._program: _Program | None = _load_whole(self.folder, self.device)
        self.manifest: Manifest = self._program.manifest
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._stop_worker: Callable[[], object] = lambda: None
        _engines.add(self)

    def run(self, picture: np.ndarray, options: Options | None = None) -> dict[str, np.ndarray]:
        """The outputs of `main` by name, for an image (H, W, channels) of the artifact's pixel type."""
        inputs = self._inputs(picture, options)
        names = itertools.chain(self.manifest.outputs, map(str, itertools.count()))
        return dict(zip(names, self._on_worker(lambda program: program.run(inputs)), strict=False))

    def profile(self, picture: np.ndarray, options: Options | None = None) -> list[CallTime]:
        """Run once, and time each entry of `manifest.calls`."""
        inputs = self._inputs(picture, options)
        return self._on_worker(lambda program: program.profile(inputs))

    def observe(self, picture: np.ndarray, note: Observer, score_threshold: float, max_detections: int) -> None:
        """Run once, and show `note` each entry of `manifest.calls` with its output, which is overwritten afterwards."""
        options = Options.of(self.manifest, score_threshold=score_threshold, max_detections=max_detections)
        inputs = self._inputs(picture, options)
        self._on_worker(lambda program: program.observe(note, inputs))

    def run_arrays(self, arrays: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The results of a `main` that takes arrays. They must have the types and ranks that the manifest lists."""
        return self._on_worker(lambda program: program.run_arrays(arrays))

    def close(self) -> None:
        """Wait for the calls under way, then free the threads, the workspace, the weights and the library."""
        with self._lock:
            self._program = None
        self._stop_worker()

    def _inputs(self, picture: np.ndarray, options: Options | None) -> list[Input]:
        self.manifest.require_detector(self.folder)
        if picture.dtype != self.manifest.pixel_type:
            picture = picture.astype(self.manifest.pixel_type, casting="safe")
        known = {"picture": picture, **(options or Options.of(self.manifest)).inputs(*picture.shape[:2])}
        return [known[name] for name in self.manifest.inputs]

    def _on_worker(self, job: "Callable[[_Program], _T]") -> _T:
        with self._lock:
            if (program := self._program) is None:
                raise Error(f"The model from {self.folder} has been closed. Load it again.")
            if self._worker is None:  # started on first use, so a server that loads and then forks has no threads yet
                self._worker = Worker(self.threads)
                self._stop_worker = weakref.finalize(self, self._worker.stop)
            # The worker is stopped at exit, since a kernel that is still running then aborts the process. From there
            # on daemon threads wait for ever, and the main thread's exit handlers get a worker per call.
            late = self._worker.stopped and threading.current_thread() is threading.main_thread()
            worker = Worker(self.threads) if late else self._worker
            future = worker.submit(lambda: job(program))
        try:
            return future.result()
        except (RuntimeError, TypeError, ValueError) as error:  # how TVM's own checks arrive
            cause = str(error).strip().rpartition("\n")[2]
            raise Error(f"The model from {self.folder} failed ({cause}). Check it with `verify`.") from error
        finally:
            future.cancel()  # after Ctrl-C, a call that has not begun never does
            if late:
                worker.stop()

    def _after_fork(self) -> None:
        self._lock, self._worker = threading.Lock(), None
        if self._program is not None:
            self._program.forget_vm()


_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


os.register_at_fork(after_in_child=_after_fork)


class _Program:
    """The library, the weights, the VM and its workspace. For one thread at a time."""

    def __init__(self, folder: Path, device: int) -> None:
        self.manifest = Manifest.read(folder)
        check_artifact(folder, self.manifest)
        self._folder = folder
        self._ffi = libraries.load_runtime()
        self._device = open_device(self.manifest, device)
        self._library = libraries.load_model(folder / LIBRARY)
        self._weights = [self._device.weight(array) for array in _mapped_weights(folder / WEIGHTS, self.manifest)]
        self._vm = self._new_vm()
        self._workspace: Tensor | None = None

    def forget_vm(self) -> None:
        """A fork can catch the VM in the middle of a call."""
        self._vm = None

    def run(self, inputs: Sequence[Input]) -> tuple[np.ndarray, ...]:
        return tuple(self._device.download(tensor) for tensor in self._call(None, inputs))

    def run_arrays(self, arrays: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        try:
            return self.run(arrays)
        except (RuntimeError, ValueError) as error:
            if "match_cast" not in str(error):  # as the program's checks of its sizes are called
                raise
            raise ShapeMisfit from error

    def profile(self, inputs: Sequence[Input]) -> list[CallTime]:
        times: list[CallTime] = []

        def note(_call: dict[str, Any], seconds: float, output: Any) -> None:
            times.append(CallTime(seconds, int(next(iter(getattr(output, "shape", ())), 1))))

        self._watch(note, inputs)
        return times

    def observe(self, note: Observer, inputs: Sequence[Input]) -> None:
        def pass_on(call: dict[str, Any], _seconds: float, output: Any) -> None:
            note(call, self._device.download(output))

        self._watch(pass_on, inputs)

    def _watch(self, note: Callable[[dict[str, Any], float, Any], None], inputs: Sequence[Input]) -> None:
        """Run once, giving `note` each kernel call's entry in the manifest, its time and its last argument."""
        calls, done, started = self.manifest.calls, 0, 0.0

        def instrument(_function: Any, name: str, before: bool, _result: Any, *arguments: Any) -> int:
            nonlocal done, started
            if done < len(calls) and name == calls[done]["kernel"]:
                self._device.synchronize()
                if before:
                    started = time.perf_counter()
                else:
                    note(calls[done], time.perf_counter() - started, arguments[-1])
                    done += 1
            return 0  # 1 would skip the call

        vm = self._new_vm()  # an instrument cannot be taken off again
        vm["set_instrument"](instrument)
        self._call(vm, inputs)
        if done < len(calls):
            raise ArtifactError(f"{self._folder} never called {calls[done]['kernel']}, which it lists. Recompile it.")

    def _new_vm(self) -> Any:
        vm = self._library["vm_load_executable"]()
        vm["vm_initialization"](*self._device.vm_arguments)
        return vm

    def _call(self, vm: Any, given: Sequence[Input]) -> Any:
        inputs = [self._ffi.Shape(x) if isinstance(x, tuple) else self._device.upload(x) for x in given]
        if self._vm is None:
            self._vm = self._new_vm()
        (size,) = self._vm["workspace_size"](*inputs)
        if self._workspace is None or self._workspace.shape[0] < size:
            self._workspace = None  # first, so that the two never add up
            self._workspace = self._device.workspace(size)
        return (self._vm if vm is None else vm)["main"](*inputs, self._workspace, *self._weights)


def _load_whole(folder: Path, device: int) -> _Program:
    """Load again if a compile swapped the folder meanwhile, so that the files of two artifacts are never mixed."""
    while True:
        before = _identity(folder)
        try:
            program = _Program(folder, device)
        except (ArtifactError, OSError):
            if _identity(folder) == before:
                raise
        else:
            if _identity(folder) == before:
                return program


def _identity(folder: Path) -> tuple[int, int] | None:
    """A replacement brings a new manifest, and while it moves files one by one there is none."""
    try:
        status = (folder / MANIFEST).stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_mtime_ns


def _mapped_weights(path: Path, manifest: Manifest) -> list[np.ndarray]:
    if not manifest.weights:
        return []
    with path.open("rb") as file:
        # DLPack takes no read-only array. Nothing writes to these pages, so processes still share them.
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return [np.ndarray(weight["shape"], weight["dtype"], memory, weight["offset"]) for weight in manifest.weights]
