"""Runs a model over the frames of a video or an iterable, while another thread decodes the next ones."""

import collections
import contextlib
import dataclasses
import itertools
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime.detections import Detections
from tvm_mrcnn.runtime.options import whole_number
from tvm_mrcnn.runtime.pictures import Reading
from tvm_mrcnn.runtime.video import Video, is_address, is_video

_AHEAD = 2  # frames
_CLOSING = 1.0  # seconds to wait for the decoder, which a silent source can hold for ever

_Frame = tuple[int, float | None, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FrameDetections(Detections):
    """The detections in a frame, with the frame."""

    frame: int  # its position in the source, from 0
    time: float | None  # seconds from the first frame; None from an iterable
    image: np.ndarray  # as the model saw it


def results(
    source: Any,
    reading: Reading,
    detect: Callable[[np.ndarray], Detections],
    every: int = 1,
    live: bool | None = None,
) -> Generator[FrameDetections, None, None]:
    """`detect` gets what `reading` has read. The source is opened when the first result is asked for."""
    every, ahead = whole_number("every", every, 1), _Ahead(bool(live))

    def from_video() -> Generator[_Frame, None, None]:
        with Video(source, reading.max_pixels) as video:
            ahead.drops = video.is_live if live is None else live
            for frame in video.frames(reading.channels, every):
                yield frame.index, frame.seconds, dataclasses.replace(reading, bgr=False).read(frame.pixels)

    def from_items() -> Generator[_Frame, None, None]:
        for index, item in itertools.islice(enumerate(source), 0, None, every):
            yield index, None, reading.read(item).copy()  # a camera's driver may fill the same buffer again

    def detected(frames: Generator[_Frame, None, None]) -> Generator[FrameDetections, None, None]:
        with contextlib.closing(ahead.take(frames)) as taken:
            for index, seconds, pixels in taken:
                found = detect(pixels)
                fields = {field.name: getattr(found, field.name) for field in dataclasses.fields(found)}
                yield FrameDetections(**fields, frame=index, time=seconds, image=pixels)

    if isinstance(source, str | os.PathLike) or type(source) is int or _is_file(source):
        return detected(from_video())
    if isinstance(source, Iterable) and not isinstance(source, bytes | bytearray):
        return detected(from_items())
    raise InputError(
        "A stream is a video's path or address, a camera's number, a binary file or an iterable of images, "
        f"not {type(source).__name__}."
    )


@contextlib.contextmanager
def pointed_to(image: Any) -> Iterator[None]:
    """Where a video fails to be read as an image, say what reads it."""
    try:
        yield
    except InputError:
        if is_address(image):
            raise InputError("A call reads no addresses. Download the image, or use module.stream for video.") from None
        if isinstance(image, str | os.PathLike) and is_video(image):
            raise InputError(f"{os.fspath(image)} is a video. Loop over module.stream(path).") from None
        raise


def _is_file(source: Any) -> bool:
    """OpenCV's captures have a `read` too, and text files are iterables of paths."""
    return hasattr(source, "readinto") or (hasattr(source, "read") and hasattr(source, "seek"))


class _Ahead:
    """Hands frames from a decoding thread to the caller's. If it `drops`, a new frame replaces the waiting one."""

    def __init__(self, drops: bool) -> None:
        self.drops = drops
        self._changed = threading.Condition()
        self._waiting = collections.deque[_Frame]()
        self._over = False  # set by whichever side ends first
        self._error: BaseException | None = None

    def take(self, frames: Generator[_Frame, None, None]) -> Generator[_Frame, None, None]:
        decoder = threading.Thread(target=self._fill, args=(frames,), name="decode", daemon=True)
        decoder.start()
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting or self._over)
                    if not self._waiting:
                        break
                    frame = self._waiting.popleft()
                    self._changed.notify_all()
                yield frame
        finally:
            if not sys.is_finalizing():  # then the decoder is frozen, and may hold the lock
                self._end()
                decoder.join(_CLOSING)
        if self._error is not None:
            raise self._error

    def _fill(self, frames: Generator[_Frame, None, None]) -> None:
        try:
            with contextlib.closing(frames):
                for frame in frames:
                    with self._changed:
                        if self.drops:
                            self._waiting.clear()
                        self._waiting.append(frame)
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: len(self._waiting) < _AHEAD or self._over)
                        if self._over:
                            return
        except BaseException as error:
            self._error = error
        finally:
            self._end()

    def _end(self) -> None:
        with self._changed:
            self._over = True
            self._changed.notify_all()
