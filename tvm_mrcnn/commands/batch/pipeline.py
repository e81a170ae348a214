"""Runs a model over sources. One thread decodes ahead and one writes behind, each holding an image or two."""

import collections
import contextlib
import functools
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tvm_mrcnn.commands.batch.detector import Detector
from tvm_mrcnn.commands.batch.inputs import Source
from tvm_mrcnn.commands.batch.progress import Progress
from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.runtime import Detections
from tvm_mrcnn.runtime.video import Video, VideoFrame
from tvm_mrcnn.system.terminal import say

_WRITES_BEHIND = 2


@dataclass(frozen=True)
class Frame:
    source: Source
    image: np.ndarray | Path  # a file is not decoded ahead if it is run in tiles
    video: VideoFrame | None = None


@dataclass(frozen=True)
class _End:
    source: Source
    frames: int
    problem: str | None


@dataclass
class Outcome:
    pictures: int = 0
    rate: float = 0.0  # images per second
    skipped: dict[Source, None] = field(default_factory=dict)  # as an ordered set
    interrupted: bool = False


class _Stopped(Exception):
    """Leaves an image between two of its tiles."""


def run(
    sources: Sequence[Source], detector: Detector, write: Callable[[Frame, Detections], None], every: int = 1
) -> Outcome:
    """Call `write` with each frame's detections, in order. Sources that cannot be used are reported and skipped.

    Ctrl-C and SIGTERM end the run in good order: whatever was detected has been written when this returns.
    """
    lengths = {source.path: -(-_length(source) // every) for source in sources}
    outcome, writes, broken = Outcome(), collections.deque[Future[None]](), threading.Event()

    def skip(source: Source, message: str) -> None:
        outcome.skipped[source] = None
        say(message)

    def on_tile(done: int, total: int) -> None:
        progress.advance_within(done, total)
        if stop.is_set() and done < total:
            raise _Stopped

    def written(frame: Frame, found: Detections) -> None:
        try:
            if not broken.is_set():
                write(frame, found)
        except (MemoryError, InputError) as error:
            skip(frame.source, f"not written in full: {_problem(frame.source, error)}")
        except BaseException:
            broken.set()  # the frames that are already waiting would be written after a gap
            raise

    with (
        _stop_requests() as stop,
        _plain_warnings(),
        Progress(sum(lengths[source.path] for source in sources)) as progress,
        contextlib.closing(_read(sources, detector, every, outcome)) as items,
        ThreadPoolExecutor(1, "decode") as reader,
        ThreadPoolExecutor(1, "write") as writer,
    ):
        ahead = collections.deque(reader.submit(next, items, None) for _ in range(2))  # a frame, and its source's end
        failed, done = None, 0
        while not stop.is_set() and (item := ahead.popleft().result()):
            ahead.append(reader.submit(next, items, None))
            if isinstance(item, _End):
                progress.total += done - lengths[item.source.path]
                if item.problem and item.source is not failed:
                    loss = f"only {item.frames} frames read" if item.frames else "skipped"
                    skip(item.source, f"{loss}: {item.problem}")
                done = 0
            elif item.source is not failed:
                try:
                    found = detector.detect(item.image, on_tile)
                    _check_shape(item.source, found.picture_shape)
                except _Stopped:
                    break
                except (MemoryError, InputError) as error:
                    failed = item.source
                    skip(failed, f"skipped: {_problem(failed, error)}")
                    continue
                writes.append(writer.submit(written, item, found))
                done += 1
                progress.advance()
                while len(writes) > _WRITES_BEHIND:
                    writes.popleft().result()
        for pending in writes:
            pending.result()
        outcome.pictures, outcome.rate, outcome.interrupted = progress.done, progress.rate, stop.is_set()
    return outcome


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first signal sets the event. A second one raises KeyboardInterrupt, for those who will not wait."""
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, on_signal) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Each warning once, as one line, without the source code that Python would show."""
    once = functools.cache(say)
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning, append=True)
        warnings.showwarning = lambda message, *_, **__: once(f"warning: {message}")
        yield


def _length(source: Source) -> int:
    if source.is_video and not source.problem and source.path.is_file():  # a pipe can be read only once
        with contextlib.suppress(Error), Video(source.path) as video:  # reading it will report the cause
            return video.estimate_frames()
    return 1


def _read(
    sources: Sequence[Source], detector: Detector, every: int, outcome: Outcome
) -> Generator[Frame | _End, None, None]:
    for source in sources:
        count, problem = 0, source.problem
        try:
            for frame in () if problem else _frames(source, detector, every):
                yield frame
                count += 1
                if source in outcome.skipped:
                    break
        except (Error, MemoryError) as error:
            problem = _problem(source, error)
        yield _End(source, count, problem)


def _frames(source: Source, detector: Detector, every: int) -> Iterator[Frame]:
    if source.is_video:
        with Video(source.path, detector.max_pixels) as video:
            for frame in video.frames(detector.module.channels, every):
                yield Frame(source, detector.read(frame.pixels), frame)
    else:
        yield Frame(source, detector.read(source.path))


def _check_shape(source: Source, shape: tuple[int, int]) -> None:
    height, width = shape
    if source.shape not in (None, (height, width)):
        assert source.shape
        turned = " It may have been labelled without its EXIF rotation." if source.shape == (width, height) else ""
        raise InputError(
            f"{source.path} is {width}x{height}, and its annotation says {source.shape[1]}x{source.shape[0]}.{turned}"
        )


def _problem(source: Source, error: Exception) -> str:
    if not isinstance(error, Error):
        return f"{source.path} needs more memory than there is. Scale it down, or use --tile on a tiled TIFF."
    return str(error) if str(source.path) in str(error) else f"{source.path}: {error}"
