"""A loaded artifact: arrays in, arrays out."""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from tvm_mrcnn.artifact import MANIFEST, Manifest
from tvm_mrcnn.artifact.manifest import damaged
from tvm_mrcnn.errors import ArtifactError, Error
from tvm_mrcnn.runtime.devices import device_number
from tvm_mrcnn.runtime.gpu_images import GpuArray
from tvm_mrcnn.runtime.options import Input, Options, whole_number
from tvm_mrcnn.runtime.program import CallTime, Observer, Program
from tvm_mrcnn.runtime.worker import Worker
from tvm_mrcnn.system import host

MAX_THREADS = 1024

_T = TypeVar("_T")
Pixels = np.ndarray | GpuArray
Results = dict[str, np.ndarray]


class ShapeMisfit(Error):
    """The shapes of some arrays fit the graph's inputs, but not an operator inside it."""


class Engine:
    """Safe to call from any thread, and in the child of a fork. Calls run one at a time."""

    def __init__(self, folder: str | os.PathLike[str], threads: int | None = None, device: int = 0) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.threads = host.default_threads() if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
        self.threads_given = threads is not None
        self.device = device_number(device)
        self._program: Program | None = _load_whole(self.folder, self.device)
        self.manifest: Manifest = self._program.manifest
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._stop_worker: Callable[[], object] = lambda: None
        _engines.add(self)

    def run(self, picture: Pixels, options: Options | None = None) -> Results:
        """The outputs of `main` by name, for an image (H, W, channels) of the artifact's pixel type."""
        return self._run(self._inputs(picture, options), None)

    def run_all(self, pictures: Iterable[Pixels], options: Options) -> Iterator[tuple[tuple[int, ...], Results]]:
        """Each image's shape and outputs. It takes one image ahead, which a GPU uploads while it works."""
        prepared = ((picture.shape, self._inputs(picture, options)) for picture in pictures)
        for (shape, inputs), (_, following) in itertools.pairwise(itertools.chain(prepared, [((), [])])):
            yield shape, self._run(inputs, following or None)

    def profile(self, picture: np.ndarray, options: Options | None = None) -> list[CallTime]:
        """Run once, and time each entry of `manifest.calls`."""
        inputs = self._inputs(picture, options)
        return self._on_worker(lambda program: program.profile(inputs))

    def observe(self, picture: np.ndarray, note: Observer, score_threshold: float, max_detections: int) -> None:
        """Run once, and show `note` each entry of `manifest.calls` with its output, which is overwritten afterwards."""
        options = Options.of(self.manifest, score_threshold=score_threshold, max_detections=max_detections)
        inputs = self._inputs(picture, options)
        self._on_worker(lambda program: program.observe(note, inputs))

    def run_arrays(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """The results of a `main` that takes arrays. They must have the types and ranks that the manifest lists."""
        return self._on_worker(functools.partial(_run_arrays, arrays))

    def close(self) -> None:
        """Wait for the calls under way, then free the threads, the workspace, the weights and the library."""
        with self._lock:
            self._program = None
        self._stop_worker()

    def _run(self, inputs: Sequence[Input], following: Sequence[Input] | None) -> Results:
        results = self._on_worker(lambda program: program.run(inputs, following))
        if len(results) != len(self.manifest.outputs):
            raise damaged(self.folder, "it lists other outputs than the library has")
        return dict(zip(self.manifest.outputs, results, strict=True))

    def _inputs(self, picture: Pixels, options: Options | None) -> list[Input]:
        self.manifest.require_detector(self.folder)
        if isinstance(picture, np.ndarray) and picture.dtype != self.manifest.pixel_type:
            picture = picture.astype(self.manifest.pixel_type, casting="safe")
        known = {"picture": picture, **(options or Options.of(self.manifest)).inputs(*picture.shape[:2])}
        return [known[name] for name in self.manifest.inputs]

    def _on_worker(self, job: Callable[[Program], _T]) -> _T:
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
        except Error:
            raise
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


def _run_arrays(arrays: list[np.ndarray], program: Program) -> list[np.ndarray]:
    try:
        return program.run(arrays)
    except (RuntimeError, ValueError) as error:
        if "match_cast" not in str(error):  # as the program's checks of its sizes are called
            raise
        raise ShapeMisfit from error


def _load_whole(folder: Path, device: int) -> Program:
    """Load again if a compile swapped the folder meanwhile, so that the files of two artifacts are never mixed."""
    while True:
        before = _identity(folder)
        try:
            program = Program(folder, device)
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
