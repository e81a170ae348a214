"""Decodes video files, pipes, stream addresses and cameras through PyAV."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime.pictures import check_size
from tvm_mrcnn.system.optional import require

_VIDEOS = ".3gp .avi .flv .h264 .h265 .m2ts .m4v .mjpeg .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv"
VIDEO_SUFFIXES = frozenset(_VIDEOS.split())
TIMEOUT = 30.0  # seconds that an address may stay silent

VideoSource = str | os.PathLike[str] | int | IO[bytes]

_NETWORK = "crypto,http,https,rtmp,rtmps,rtp,srt,tcp,tls,udp"
_FULL_RANGE = 2
_UNKNOWN_LENGTH = 2**30  # the frame count of an AVI that was written to a pipe


@dataclass(frozen=True)
class VideoFrame:
    pixels: np.ndarray  # upright
    index: int
    seconds: float  # from the first frame
    rate: Fraction  # nominal frames per second
    aspect: Fraction  # a pixel's width over its height


def is_video(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def is_address(source: object) -> bool:
    return isinstance(source, str) and re.match(r"(?!file:)[a-z][a-z0-9+]+://", source) is not None


class _Pipe:
    """Reads past the buffer, which would hold frames back until it is full, and whose lock would block the exit."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._buffered = file, io.BytesIO(file.read1())

    def read(self, size: int) -> bytes:
        return self._buffered.read(size) or self._file.raw.read(size) or b""


class Video:
    """An open video. Use it in a `with` block."""

    def __init__(self, source: VideoSource, max_pixels: int | None = None) -> None:
        self._max_pixels = max_pixels
        source = f"/dev/video{source}" if isinstance(source, int) else source
        target: Any = source
        # A playlist in a file must not make FFmpeg go to the network, nor one from the network read files.
        # As plain `options`, these crash PyAV before 17 on a format that names its streams late, such as FLV.
        arguments: dict[str, Any] = {"container_options": {"protocol_whitelist": "file"}}
        if is_address(source):
            self._name = re.sub(r"//[^/]*@", "//", str(source)).partition("?")[0]  # without passwords and tokens
            arguments = {"container_options": {"protocol_whitelist": _NETWORK}, "timeout": TIMEOUT}
        elif isinstance(source, str | os.PathLike):
            self._name = os.fspath(source).removeprefix("file://")
            if re.fullmatch(r"/dev/video\d+", os.path.realpath(self._name)):
                target, arguments = self._name, {"format": "v4l2"}
            else:
                target = f"file:{self._name}"
        else:
            self._name = "The video"
            if isinstance(source, io.BufferedReader) and not source.seekable():
                target = _Pipe(source)
        self._av = require("av", f"Reading {self._name}")
        with self._reading():
            self._container = self._av.open(target, "r", metadata_errors="replace", **arguments)
        self._stream = self._container.streams.best("video")
        if self._stream is None or self._stream.codec_context is None:
            self._container.close()
            raise InputError(f"{self._name} has no video stream that can be decoded.")
        self.rate = Fraction(self._stream.guessed_rate or self._stream.average_rate or 25)
        self.is_live = "format" in arguments or (is_address(source) and not self._container.duration)

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def estimate_frames(self) -> int:
        counted = self._stream.frames % _UNKNOWN_LENGTH
        return counted or max(1, round((self._container.duration or 0) / 1e6 * self.rate))

    def frames(self, channels: int = 3, every: int = 1) -> Iterator[VideoFrame]:
        """Every `every`th frame that can be decoded. Damage is raised after the last of them."""
        if channels not in (1, 3):
            raise InputError(f"{self._name} is a video, and the model takes {channels} channels.")
        with self._reading():
            check_size(self._stream.height, self._stream.width, self._max_pixels)
            index, seconds = -1, 0.0
            for index, frame in enumerate(self._decode()):
                if index == 0:
                    start, (swap, rows, columns) = frame.time or 0.0, _orientation(frame)
                    aspect = Fraction(self._stream.sample_aspect_ratio or 1) ** (-1 if swap else 1)
                elif frame.time is None or frame.time - start <= seconds:  # raw streams have no clock; some jump back
                    seconds += float(1 / self.rate)
                else:
                    seconds = frame.time - start
                if index % every == 0:
                    check_size(frame.height, frame.width, self._max_pixels)
                    pixels = _pixels(frame, channels)
                    upright = (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns]
                    yield VideoFrame(upright, index, seconds, self.rate, aspect)
        if index < 0:
            raise InputError(f"{self._name} holds no frames.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except self._av.error.ExitError:
            raise InputError(f"{self._name} sent nothing for {TIMEOUT:g} seconds.") from None
        except (self._av.FFmpegError, UnicodeError) as error:
            raise InputError(f"{self._name} cannot be read as a video ({getattr(error, 'strerror', error)}).") from None

    def _decode(self) -> Iterator[Any]:
        damaged, packets, end, torn = 0, 0, 0.0, False
        for packet in self._container.demux():
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
            torn = packet.is_corrupt if packet.size else torn
            if packet.stream.index == self._stream.index:
                packets += packet.size > 0
                try:
                    yield from packet.decode()
                except ValueError:  # PyAV's InvalidDataError
                    damaged += 1
        if self.is_live:  # which is joined anywhere, and loses packets
            return
        length, slack = self._stated_length(packets)
        if end < length - slack:
            raise InputError(f"{self._name} is cut off: it ends after {end:.2f} of its {length:.2f} seconds.")
        if torn:
            raise InputError(f"{self._name} is cut off: it ends within a frame, after {end:.2f} seconds.")
        if damaged:
            raise InputError(f"{self._name} is damaged: {damaged} frame(s) could not be decoded.")

    def _stated_length(self, packets: int) -> tuple[float, float]:
        """In seconds, and by how much a whole file may fall short of it. A cut file just ends, without an error."""
        kind, period = self._container.format.name, float(1 / self.rate)
        lacking = packets < self._stream.frames < _UNKNOWN_LENGTH
        if kind == "avi":  # FFmpeg fits its duration to the file's size
            return float(self._stream.frames * self._stream.time_base) if lacking else 0.0, 1.5 * period
        if not kind.startswith(("matroska", "mov", "flv")):  # the others only guess their length
            return 0.0, 0.0
        length = (self._container.duration or 0) / 1e6
        return length, 1.5 * period if lacking else max(2.5 * period, min(1.0, length / 10))


def _pixels(frame: Any, channels: int) -> np.ndarray:
    if channels == 1:
        return frame.to_ndarray(format="gray")[..., None]
    # PyAV before 17 uses the frame's matrix only if the result's is another, and its range only if it is told.
    full = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    return frame.to_ndarray(format="rgb24", dst_colorspace="ITU601", src_color_range="JPEG" if full else None)


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """Whether to swap the axes, and then in which directions to step through rows and columns."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swap = abs(b) > abs(a)
    rows, columns = (b, c) if swap else (d, a)
    return swap, -1 if rows < 0 else 1, -1 if columns < 0 else 1
