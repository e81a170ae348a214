"""A loaded artifact: arrays in, arrays out. docs/artifact-format.md describes the program that it calls."""

import mmap
import numbers
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tvm_mrcnn.artifact import LIBRARY, WEIGHTS, Manifest
from tvm_mrcnn.errors import ArtifactError, Error, InputError
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.checks import check_artifact
from tvm_mrcnn.runtime.devices import Tensor, open_device
from tvm_mrcnn.runtime.worker import Worker
from tvm_mrcnn.system import host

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
        self.threads = host.default_threads() if threads is None else _whole_number("threads", threads, least=1)
        self.threads_given = threads is not None
        self.device = _whole_number("device", device, least=0)
        self._program: _Program | None = _load_whole(self.folder, self.device)
        self.manifest: Manifest = self._program.manifest
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._stop_worker: Callable[[], object] = lambda: None
        _engines.add(self)

    def run(
        self, picture: np.ndarray, score_threshold: float | None = None, max_detections: int | None = None
    ) -> tuple[np.ndarray, ...]:
        """The results of `main` for a uint8 picture (H, W, channels). The limits default to the artifact's."""
        limits = self._limits(score_threshold, max_detections)
        return self._on_worker(lambda program: program.run(picture, *limits))

    def profile(
        self, picture: np.ndarray, score_threshold: float | None = None, max_detections: int | None = None
    ) -> list[CallTime]:
        """Run once, and time each entry of `manifest.calls`."""
        limits = self._limits(score_threshold, max_detections)
        return self._on_worker(lambda program: program.profile(picture, *limits))

    def observe(self, picture: np.ndarray, note: Observer, score_threshold: float, max_detections: int) -> None:
        """Run once, and show `note` each entry of `manifest.calls` with its output, which is overwritten afterwards."""
        limits = self._limits(score_threshold, max_detections)
        self._on_worker(lambda program: program.observe(note, picture, *limits))

    def run_arrays(self, arrays: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The results of a `main` that takes arrays. They must have the types and ranks that the manifest lists."""
        return self._on_worker(lambda program: program.run_arrays(arrays))

    def close(self) -> None:
        """Wait for the calls under way, then free the threads, the workspace, the weights and the library."""
        with self._lock:
            self._program = None
        self._stop_worker()

    def _limits(self, score_threshold: float | None, max_detections: int | None) -> tuple[float, int]:
        self.manifest.require_detector(self.folder)
        config = self.manifest.config
        threshold = config["score_threshold"] if score_threshold is None else score_threshold
        if not isinstance(threshold, numbers.Real) or not 0 <= float(threshold) <= 1:
            raise InputError(f"The score threshold must be a number from 0 to 1, not {threshold!r}.")
        most = config["max_detections"] if max_detections is None else max_detections
        # The workspace grows with this limit, and no picture has more detections than candidates.
        candidates = config["rpn_post_nms_top_n"] * len(self.manifest.class_names)
        return float(threshold), min(_whole_number("max_detections", most, least=1), candidates)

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

    def run(self, picture: np.ndarray, score_threshold: float, max_detections: int) -> tuple[np.ndarray, ...]:
        results = self._main(None, picture, score_threshold, max_detections)
        return tuple(self._device.download(tensor) for tensor in results)

    def run_arrays(self, arrays: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        try:
            results = self._call(None, [self._device.upload(array) for array in arrays])
        except (RuntimeError, ValueError) as error:
            if "match_cast" not in str(error):  # as the program's checks of its sizes are called
                raise
            raise ShapeMisfit from error
        return tuple(self._device.download(tensor) for tensor in results)

    def profile(self, picture: np.ndarray, score_threshold: float, max_detections: int) -> list[CallTime]:
        times: list[CallTime] = []

        def note(_call: dict[str, Any], seconds: float, output: Any) -> None:
            times.append(CallTime(seconds, int(next(iter(getattr(output, "shape", ())), 1))))

        self._watch(note, picture, score_threshold, max_detections)
        return times

    def observe(self, note: Observer, picture: np.ndarray, score_threshold: float, max_detections: int) -> None:
        def pass_on(call: dict[str, Any], _seconds: float, output: Any) -> None:
            note(call, self._device.download(output))

        self._watch(pass_on, picture, score_threshold, max_detections)

    def _watch(self, note: Callable[[dict[str, Any], float, Any], None], *inputs: Any) -> None:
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
        self._main(vm, *inputs)
        if done < len(calls):
            raise ArtifactError(f"{self._folder} never called {calls[done]['kernel']}, which it lists. Recompile it.")

    def _new_vm(self) -> Any:
        vm = self._library["vm_load_executable"]()
        vm["vm_initialization"](*self._device.vm_arguments)
        return vm

    def _main(self, vm: Any, picture: np.ndarray, score_threshold: float, max_detections: int) -> Any:
        inputs = (
            self._device.upload(picture),
            self._device.upload(np.array([score_threshold], np.float32)),
            self._ffi.Shape([max_detections]),
        )
        return self._call(vm, inputs)

    def _call(self, vm: Any, inputs: Any) -> Any:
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


def _identity(folder: Path) -> int | None:
    return folder.stat().st_ino if folder.exists() else None


def _mapped_weights(path: Path, manifest: Manifest) -> list[np.ndarray]:
    if not manifest.weights:
        return []
    with path.open("rb") as file:
        # DLPack takes no read-only array. Nothing writes to these pages, so processes still share them.
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return [np.ndarray(weight["shape"], weight["dtype"], memory, weight["offset"]) for weight in manifest.weights]


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
