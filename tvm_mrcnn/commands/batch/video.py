"""Writes video through PyAV."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from tvm_mrcnn.commands.batch.files import SIGNATURE
from tvm_mrcnn.errors import Error
from tvm_mrcnn.runtime.video import VideoFrame
from tvm_mrcnn.system.optional import require

MAX_SIDE = 8190  # pixels; what both encoders take. A larger video is drawn smaller
_TICK = Fraction(1, 60000)  # seconds; whole frames at 24, 25, 29.97, 30 and 60 a second
_BT601 = 6


class VideoWriter:
    """An MP4 file in which each frame keeps its time, and each pixel its aspect."""

    def __init__(self, path: Path, first: VideoFrame) -> None:
        self._av = require("av", "Writing video")
        self._container = self._av.open(f"file:{path}", "w", format="mp4")
        self._container.metadata["comment"] = SIGNATURE
        if "libx264" in self._av.codecs_available:
            self._stream = self._container.add_stream("libx264", first.rate, {"preset": "veryfast", "crf": "20"})
        else:
            self._stream = self._container.add_stream("mpeg4", first.rate, {"qmax": "4"})
        shape = first.pixels.shape[:2]
        sides = [max(1, round(side * min(1, MAX_SIDE / max(shape)))) for side in shape]
        # Players want 4:2:0, which needs even sides.
        self._stream.height, self._stream.width = (side + side % 2 for side in sides)
        self._stream.pix_fmt = "yuv420p"
        self._stream.codec_context.time_base = _TICK
        self._stream.codec_context.sample_aspect_ratio = first.aspect
        self._stream.codec_context.colorspace = _BT601  # what the conversion uses; players guess BT.709 for HD
        self._ticks = -1

    def write(self, pixels: np.ndarray, seconds: float) -> None:
        even = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], mode="edge")
        frame = self._av.VideoFrame.from_ndarray(even, format="rgb24")
        self._ticks = max(self._ticks + 1, round(seconds / _TICK))
        frame.pts, frame.time_base = self._ticks, _TICK
        with self._encoding():
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._encoding(), self._container:
            self._container.mux(self._stream.encode(None))

    @contextlib.contextmanager
    def _encoding(self) -> Iterator[None]:
        try:
            yield
        except (OSError, MemoryError):
            raise
        except self._av.FFmpegError as error:
            size = f"{self._stream.width}x{self._stream.height}"
            raise Error(f"A video of {size} cannot be encoded ({error.strerror}). Leave --draw out.") from None
