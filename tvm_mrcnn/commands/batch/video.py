"""Reads and writes video through PyAV."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.commands.batch.files import SIGNATURE
from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.runtime.pictures import check_size
from tvm_mrcnn.system.optional import require

_TICK = Fraction(1, 60000)  # seconds; whole frames at 24, 25, 29.97, 30 and 60 a second
_BT601 = 6


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    av = require("av", f"Reading {path}")
    try:
        # A playlist that is named as a video must not make FFmpeg go to the network.
        with av.open(f"file:{path}", options={"protocol_whitelist": "file"}, metadata_errors="replace") as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise InputError(f"{path} has no video stream that can be decoded.")
            yield container, stream
    except (av.FFmpegError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as a video ({getattr(error, 'strerror', error)}).") from None


def _rate(stream: Any) -> Fraction:
    return stream.guessed_rate or stream.average_rate or Fraction(25)


def estimate_frames(path: Path) -> int:
    try:
        with _opened(path) as (container, stream):
            return stream.frames or max(1, round((container.duration or 0) / 1e6 * _rate(stream)))
    except Error:
        return 1  # reading it will report the cause


def read_frames(path: Path, grey: bool) -> Iterator[tuple[np.ndarray, float, Fraction]]:
    """Each frame upright, with its time in seconds from the first, and the nominal frame rate."""
    with _opened(path) as (container, stream):
        check_size(stream.height, stream.width)
        rate, start, seconds = _rate(stream), None, None
        for frame in _decode(path, container, stream):
            start = (frame.time or 0.0) if start is None else start
            if seconds is None:
                seconds = 0.0
            elif frame.time is None or frame.time - start <= seconds:  # raw streams have no clock, and some jump back
                seconds += float(1 / rate)
            else:
                seconds = frame.time - start
            pixels = frame.to_ndarray(format="gray" if grey else "rgb24")
            yield np.rot90(pixels, round(frame.rotation / 90)), seconds, rate
        if seconds is None:
            raise InputError(f"{path} holds no frames.")


def _decode(path: Path, container: Any, stream: Any) -> Iterator[Any]:
    """Every frame that can be decoded. Damage is raised after the last of them."""
    damaged, end = 0, None
    for packet in container.demux():
        if packet.pts is not None:
            end = max(end or 0.0, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            try:
                yield from packet.decode()
            except ValueError:  # PyAV's InvalidDataError
                damaged += 1
    if damaged:
        raise InputError(f"{path} is damaged: {damaged} frame(s) could not be decoded.")
    # Some formats end without a word where the file was cut. The others only guess their length.
    length, slack = (container.duration or 0) / 1e6, max(1.0, 2 / float(_rate(stream)))
    if end is not None and end < length - slack and container.format.name.startswith(("matroska", "mov")):
        raise InputError(f"{path} is cut off: it ends after {end:.1f} of its {length:.1f} seconds.")


class VideoWriter:
    """An MP4 file in which each frame keeps its time."""

    def __init__(self, path: Path, rate: Fraction, shape: tuple[int, ...]) -> None:
        self._av = require("av", "Writing video")
        self._container = self._av.open(f"file:{path}", "w", format="mp4")
        self._container.metadata["comment"] = SIGNATURE
        if "libx264" in self._av.codecs_available:
            self._stream = self._container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "20"})
        else:
            self._stream = self._container.add_stream("mpeg4", rate, {"qmax": "4"})
        # Players want 4:2:0, which needs even sides.
        self._stream.height, self._stream.width = (side + side % 2 for side in shape[:2])
        self._stream.pix_fmt = "yuv420p"
        self._stream.codec_context.time_base = _TICK
        self._stream.codec_context.colorspace = _BT601  # what the conversion uses; players guess BT.709 for HD
        self._ticks = -1

    def write(self, pixels: np.ndarray, seconds: float) -> None:
        even = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], mode="edge")
        frame = self._av.VideoFrame.from_ndarray(even, format="rgb24")
        self._ticks = max(self._ticks + 1, round(seconds / _TICK))
        frame.pts, frame.time_base = self._ticks, _TICK
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))
