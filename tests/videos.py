"""Small videos, written with PyAV."""

from fractions import Fraction

import av
import numpy as np
from scripted_engine import scene


def film(name, frames, ticks=None, codec="libx264", prepare=None, rate=10, **arguments):
    """`prepare` gets the stream before the first frame."""
    with av.open(name, "w", **arguments) as container:
        stream = container.add_stream(codec, rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"mjpeg": "yuvj444p", "mpeg4": "yuv420p"}.get(codec, "yuv444p")
        if prepare:
            prepare(stream)
        for pixels, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return name


def moving(count):
    """Frames in which a red rectangle begins at x = 2 * the frame's number."""
    return [scene(red=(2 * step, 24, 2 * step + 24, 56), green=None, blue=None) for step in range(count)]
