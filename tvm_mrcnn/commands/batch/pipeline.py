"""Runs a model over sources. One thread decodes ahead and one writes behind, each holding a picture or two."""

import collections
import contextlib
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from PIL import Image

from tvm_mrcnn.commands.batch import video
from tvm_mrcnn.commands.batch.inputs import Source
from tvm_mrcnn.commands.batch.progress import Progress
from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.runtime import Detections, read_picture
from tvm_mrcnn.system.terminal import say

_WRITES_BEHIND = 2


@dataclass(frozen=True)
class Frame:
    source: Source
    pixels: np.ndarray
    index: int | None = None  # these three in a video only
    seconds: float = 0.0
    rate: Fraction = Fraction(0)


@dataclass(frozen=True)
class _End:
    source: Source
    frames: int
    problem: str | None


@dataclass
class Outcome:
    pictures: int = 0
    rate: float = 0.0  # pictures per second
    skipped: list[Source] = field(default_factory=list)
    interrupted: bool = False


def run(
    sources: Sequence[Source],
    channels: int,
    detect: Callable[[np.ndarray], Detections],
    write: Callable[[Frame, Detections], None],
) -> Outcome:
    """Call `write` with each frame's detections, in order. Sources that cannot be read are reported and skipped.

    Ctrl-C and SIGTERM end the run in good order: whatever was detected has been written when this returns.
    """
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # read_picture has a limit of its own
    lengths = {source.path: video.estimate_frames(source.path) for source in sources if source.is_video}
    outcome, writes = Outcome(), collections.deque[Future[None]]()
    with (
        _stop_requests() as stop,
        Progress(sum(lengths.get(source.path, 1) for source in sources)) as progress,
        contextlib.closing(_read(sources, channels)) as items,
        ThreadPoolExecutor(1, "decode") as reader,
        ThreadPoolExecutor(1, "write") as writer,
    ):
        ahead = collections.deque(reader.submit(next, items, None) for _ in range(2))  # a frame, and its source's end
        while not stop.is_set() and (item := ahead.popleft().result()):
            ahead.append(reader.submit(next, items, None))
            if isinstance(item, Frame):
                writes.append(writer.submit(write, item, detect(item.pixels)))
                progress.advance()
                while len(writes) > _WRITES_BEHIND:
                    writes.popleft().result()
            else:
                progress.total += item.frames - lengths.get(item.source.path, 1)
                if item.problem:
                    outcome.skipped.append(item.source)
                    say(f"{f'only {item.frames} frames read' if item.frames else 'skipped'}: {item.problem}")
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


def _read(sources: Sequence[Source], channels: int) -> Generator[Frame | _End, None, None]:
    for source in sources:
        count, problem = 0, source.problem
        try:
            for frame in () if problem else _frames(source, channels):
                yield frame
                count += 1
        except Error as error:
            problem = str(error)
        yield _End(source, count, problem)


def _frames(source: Source, channels: int) -> Iterator[Frame]:
    if source.is_video:
        if channels not in (1, 3):
            raise InputError(f"{source.path} is a video, and the model takes {channels} channels.")
        for index, (pixels, seconds, rate) in enumerate(video.read_frames(source.path, grey=channels == 1)):
            yield Frame(source, read_picture(pixels, channels), index, seconds, rate)
        return
    pixels = read_picture(source.path, channels)
    height, width = pixels.shape[:2]
    if source.shape not in (None, (height, width)):
        assert source.shape
        turned = " It may have been labelled without its EXIF rotation." if source.shape == (width, height) else ""
        raise InputError(
            f"{source.path} is {width}x{height}, and its annotation says {source.shape[1]}x{source.shape[0]}.{turned}"
        )
    yield Frame(source, pixels)
