"""The outputs of `predict`. Each writer takes frames in order, and keeps what it was given when it is closed."""

import collections
import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, PngImagePlugin

from tvm_mrcnn.commands.batch.files import SIGNATURE, replacing
from tvm_mrcnn.commands.batch.inputs import Source
from tvm_mrcnn.commands.batch.pipeline import Frame
from tvm_mrcnn.commands.batch.video import VideoWriter
from tvm_mrcnn.runtime import Detections, drawing
from tvm_mrcnn.system.terminal import printable


def coco_rows(frame: Frame, found: Detections, category_ids: Mapping[int, int] | None) -> list[dict[str, Any]]:
    """With `category_ids`, the classes that it lacks are left out."""
    if category_ids is not None:
        found = found[np.isin(found.class_id, list(category_ids))]
    where: dict[str, Any] = {"file_name": frame.source.file_name}
    if frame.index is not None:
        where |= {"frame": frame.index, "time": round(frame.seconds, 6)}
    rows = found.to_coco(frame.source.image_id, category_ids)
    return [{**where, "class_name": name, **row} for name, row in zip(found.class_name.tolist(), rows, strict=True)]


class Writer:
    def write(self, frame: Frame, found: Detections) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Lines(Writer):
    """What was found, on standard output."""

    def __init__(self, min_score: float) -> None:
        self._min_score = min_score

    def write(self, frame: Frame, found: Detections) -> None:
        counts = collections.Counter(found.class_name[found.confidence >= self._min_score].tolist())
        where = frame.source.file_name + ("" if frame.index is None else f" frame {frame.index}")
        what = ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"
        print(printable(f"{where}: {what}"), flush=True)


class CocoResults(Writer):
    """A row per line. The partial file is valid JSON after each picture, so even a killed run leaves its results."""

    def __init__(self, path: Path, category_ids: Mapping[int, int] | None) -> None:
        self._path, self._category_ids = path, category_ids
        self._open = contextlib.ExitStack()
        self._file: IO[bytes] | None = None  # opened on first use: a run that did nothing replaces nothing
        self._rows = 0

    def begin(self) -> IO[bytes]:
        if self._file is None:
            self._file = self._open.enter_context(self._open.enter_context(replacing(self._path)).open("wb"))
            self._file.write(b"[")
        return self._file

    def write(self, frame: Frame, found: Detections) -> None:
        file = self.begin()
        for row in coco_rows(frame, found, self._category_ids):
            file.write((b",\n" if self._rows else b"\n") + json.dumps(row, separators=(",", ":")).encode())
            self._rows += 1
        if file.seekable():
            file.seek(-file.write(b"\n]\n"), 1)

    def close(self) -> None:
        with self._open:
            if self._file is not None:
                self._file.write(b"\n]\n")


class Drawings(Writer):
    def __init__(self, paths: Mapping[Path, Path], min_score: float) -> None:
        self._paths, self._min_score = paths, min_score
        self._open = contextlib.ExitStack()
        self._video: VideoWriter | None = None

    @staticmethod
    def suffix(source: Source) -> str:
        own = source.path.suffix
        return ".mp4" if source.is_video else own if own.lower() in (".jpg", ".jpeg", ".png") else ".png"

    def write(self, frame: Frame, found: Detections) -> None:
        path, image = (
            self._paths[frame.source.path],
            found[found.confidence >= self._min_score].draw(frame.pixels[..., :3]),
        )
        if not frame.index:  # a new source
            self.close()
        if frame.index is None:
            _save(image, path)
            return
        if self._video is None:
            self._video = VideoWriter(self._open.enter_context(replacing(path)), frame.rate, frame.pixels.shape)
            self._open.callback(self._video.close)
        self._video.write(np.asarray(image), frame.seconds)

    def close(self) -> None:
        self._video = None
        self._open.close()


class MaskMaps(Writer):
    """A PNG per picture, in which a pixel is 0 or the rank, from 1, of the best detection that covers it."""

    _PALETTE = bytes([0, 0, 0, *(value for index in range(255) for value in drawing.colour(index))])

    def __init__(self, paths: Mapping[Path, Path], min_score: float) -> None:
        self._paths, self._min_score = paths, min_score

    @staticmethod
    def suffix(source: Source) -> str:
        return ".frames" if source.is_video else ".png"

    def write(self, frame: Frame, found: Detections) -> None:
        masks = found[found.confidence >= self._min_score].box_masks or ()
        ranks = np.zeros(found.picture_shape, np.uint8 if len(masks) < 256 else np.uint16)
        for rank, mask in reversed(list(enumerate(masks[:0xFFFF], 1))):
            ranks[mask.window][mask.mask] = rank
        image, path = Image.fromarray(ranks), self._paths[frame.source.path]
        if image.mode == "L":
            image.putpalette(self._PALETTE)
        _save(image, path if frame.index is None else path / f"{frame.index:06}.png")


def _save(image: Image.Image, path: Path) -> None:
    with replacing(path) as partial:
        if path.suffix.lower() == ".png":
            text = PngImagePlugin.PngInfo()
            text.add_text("Comment", SIGNATURE)
            image.save(partial, "PNG", compress_level=1, pnginfo=text)
        else:
            # Full colour resolution keeps labels sharp.
            image.save(partial, "JPEG", quality=90, subsampling=0, comment=SIGNATURE)
