"""The outputs that are an image or a video for each input."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from tvm_mrcnn.commands.batch.files import SIGNATURE
from tvm_mrcnn.commands.batch.inputs import Source
from tvm_mrcnn.commands.batch.pipeline import Frame
from tvm_mrcnn.commands.batch.replacement import Replacement, naming, replacing
from tvm_mrcnn.commands.batch.video import VideoWriter
from tvm_mrcnn.commands.batch.writers.base import Writer
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import Detections, drawing
from tvm_mrcnn.runtime.pictures import MAX_PIXELS


class Drawings(Writer):
    def __init__(self, paths: Mapping[Path, Path]) -> None:
        self._paths = paths
        self._video: tuple[VideoWriter, Replacement] | None = None

    @staticmethod
    def suffix(source: Source) -> str:
        own = source.path.suffix
        return ".mp4" if source.is_video else own if own.lower() in (".jpg", ".jpeg", ".png") else ".png"

    def write(self, frame: Frame, found: Detections) -> None:
        path = self._paths[frame.source.path]
        if self._video and self._video[1].path != path:
            self.close()
        image = found.draw(frame.image)
        if frame.video is None:
            _save(image, path)
            return
        with naming(path):
            if self._video is None:
                replacement = Replacement(path)
                self._video = VideoWriter(replacement.partial, frame.video), replacement
            self._video[0].write(np.asarray(image), frame.video.seconds)

    def close(self, complete: bool = True) -> None:
        if self._video is None:
            return
        (video, replacement), self._video = self._video, None
        try:
            with naming(replacement.path):
                video.close()
        except BaseException:
            replacement.discard()  # an MP4 file without its index cannot be played
            raise
        replacement.settle(complete)


class MaskMaps(Writer):
    """A PNG per image, in which a pixel is 0 or the rank, from 1, of the best detection that covers it."""

    _PALETTE = bytes([0, 0, 0, *(value for index in range(255) for value in drawing.colour(index))])

    def __init__(self, paths: Mapping[Path, Path], max_pixels: int | None) -> None:
        self._paths, self._max_pixels = paths, max_pixels or MAX_PIXELS

    @staticmethod
    def suffix(source: Source) -> str:
        return ".frames" if source.is_video else ".png"

    def write(self, frame: Frame, found: Detections) -> None:
        if found.picture_shape[0] * found.picture_shape[1] > self._max_pixels:
            raise InputError(
                f"Its mask PNG would be past the limit of {self._max_pixels:,} pixels. "
                "Raise --max-pixels, or use --geojson or --json."
            )
        ranks, path = found[:0xFFFF].to_label_image(), self._paths[frame.source.path]
        image = Image.fromarray(ranks.astype(np.uint8) if len(found) < 256 else ranks)
        if image.mode == "L":
            image.putpalette(self._PALETTE)
        _save(image, path / f"{frame.video.index:06}.png" if frame.video else path)


def _save(image: Image.Image, path: Path) -> None:
    with replacing(path) as partial:
        if path.suffix.lower() == ".png":
            text = PngImagePlugin.PngInfo()
            text.add_text("Comment", SIGNATURE)
            image.save(partial, "PNG", compress_level=1, pnginfo=text)
        else:
            # Full colour resolution keeps labels sharp.
            image.save(partial, "JPEG", quality=90, subsampling=0, comment=SIGNATURE)
