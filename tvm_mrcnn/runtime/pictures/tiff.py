"""TIFF, BigTIFF, OME and ImageJ files, decoded by tifffile a region at a time."""

import contextlib
import itertools
import math
import operator
import re
import warnings
from typing import IO, Any

import numpy as np
from PIL import UnidentifiedImageError

from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.runtime.pictures import pillow
from tvm_mrcnn.runtime.pictures.limits import Limit
from tvm_mrcnn.runtime.pictures.stored import ORIENTATION, Stored, Wanted
from tvm_mrcnn.system.optional import require

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6  # photometric interpretations
_JPEG, _DESCRIPTION, _NODATA = 7, 270, 42113
_PAGE_PER_CHANNEL = re.compile(r'^channels=(?!1$)|SizeC=["\'](?!1["\'])|"axes": "\w*C\w*YX"', re.MULTILINE)


def from_file(file: IO[bytes], wanted: Wanted, closing: contextlib.ExitStack) -> Stored:
    """Pillow takes the colour spaces that need converting, and plain files whose decoder is not installed."""
    try:
        tifffile = require("tifffile", "Reading this kind of TIFF")
    except Error as missing:
        return _by_pillow(file, wanted, str(missing))
    # No other file is opened, whatever the OME metadata names.
    series = closing.enter_context(tifffile.TiffFile(file, _multifile=False)).series
    if not series:
        raise ValueError("it holds no image")
    page = series[0].keyframe
    as_rgb = page.photometric == _YCBCR and page.compression == _JPEG and page.planarconfig == 1
    if not (page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE) or as_rgb):
        return _by_pillow(file, wanted, "Its colour space is not read. Save it as RGB or grey.")
    if page.compression == 6 or isinstance(page.bitspersample, tuple):  # JPEG of before 1995, and RGB565
        return _by_pillow(file, wanted, "Its encoding is not read. Save it with deflate compression.")
    if _needs_codecs(page):
        try:
            require("imagecodecs", "Reading this kind of TIFF")
        except Error as missing:
            return _by_pillow(file, wanted, str(missing))
    return _stored(series[0], wanted)


def _needs_codecs(page: Any) -> bool:
    """tifffile alone has raw, deflate, PackBits and LZMA data of whole bytes or single bits."""
    plain = page.compression in (1, 8, 32946, 32773, 34925) and page.predictor in (1, 2)
    return not plain or page.bitspersample not in (1, 8, 16, 32, 64)


def _by_pillow(file: IO[bytes], wanted: Wanted, otherwise: str) -> Stored:
    try:
        image = pillow.open_header(file, wanted)
    except UnidentifiedImageError:
        raise InputError(f"{otherwise} Or the file is damaged.") from None
    except InputError as error:
        raise InputError(f"{error} {otherwise}") from None
    bands, bits = len(image.getbands()), max(image.tag_v2.get(258, (1,)))
    paged = bands == 1 and _PAGE_PER_CHANNEL.search(str(image.tag_v2.get(_DESCRIPTION, "")))
    lost = bands > 1 and bits > 8 and wanted.all_bits
    if pillow.misreads(image) or paged or lost or (wanted.channels not in (1, 3) and image.mode != "RGBA"):
        raise InputError(otherwise)
    return pillow.decode(image, file, wanted)


def _stored(series: Any, wanted: Wanted) -> Stored:
    page, indices = series.keyframe, _channel_pages(series, wanted.channels)
    if page.dtype is None or page.dtype.kind not in "buif" or 0 in page.shaped:
        raise ValueError(f"it holds {page.dtype} {page.shape}")
    grey, samples = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO), page.samplesperpixel
    # ImageJ keeps a channel's display colour as a palette.
    palette = page.colormap if page.photometric == _PALETTE and len(indices) == samples == 1 else None
    regions = _Regions(series, indices, wanted.limit)
    top = 2**page.bitspersample - 1
    stretched = page.bitspersample < 8 and palette is None

    def region(rows: slice, columns: slice) -> np.ndarray:
        pixels = regions.read(rows, columns)
        if palette is not None:
            return (palette.T >> 8).astype(np.uint8)[pixels[..., 0]]
        if page.photometric == _WHITE_IS_ZERO:
            if pixels.dtype.kind != "u":
                raise InputError(f"Its {page.dtype} values count from white, and black is unknown. Invert it first.")
            np.subtract(top, pixels, out=pixels)
        return (pixels * np.uint16(255) // top).astype(np.uint8) if stretched else pixels

    alpha = page.extrasamples[:1] in ((1,), (2,))
    channels = 3 if palette is not None else samples * len(indices)
    return Stored(
        (page.imagelength, page.imagewidth, channels),
        regions.dtype if palette is None else np.dtype(np.uint8),
        region,
        wanted.limit,
        max(8, page.bitspersample) if palette is None else 8,
        "TIFF",
        page.tags.valueof(ORIENTATION),
        bands=len(indices) > 1 or (grey and samples > 1 and not (samples == 2 and alpha)),
        straight_alpha=page.extrasamples[:1] == (2,),
        nodata=page.nodata if _NODATA in page.tags else None,
    )


def _channel_pages(series: Any, channels: int) -> list[int]:
    """Which of the series' pages hold the channels of its first plane."""
    page, shape = series.keyframe, list(series.shape)
    while shape and math.prod(series.shape[len(shape) :]) < page.size:
        shape.pop()
    axes, indices = series.axes[: len(shape)], [0]
    # Pages of no stated meaning are channels only where one page could not feed the model.
    unnamed = axes in ("Q", "I") and shape == [channels] and channels not in (1, 3)
    if page.samplesperpixel == 1 and ("C" in axes or "S" in axes or unnamed):
        axis = next((axes.index(name) for name in "CS" if name in axes), 0)
        step = math.prod(shape[axis + 1 :])
        if shape[axis] > 2**12:
            raise InputError(f"It has {shape[axis]} channels, and the model takes {channels}.")
        indices = list(range(0, shape[axis] * step, step))
    if math.prod(shape) * page.imagedepth > len(indices):
        warnings.warn("Of a TIFF stack, only the first plane is read. Give the others as arrays.", stacklevel=1)
    return indices


class _Regions:
    """Decodes the tiles or strips that a region touches. It keeps the last region's, since the next one overlaps it."""

    def __init__(self, series: Any, indices: list[int], limit: Limit) -> None:
        self._key, self._file, self._limit = series.keyframe, series.parent.filehandle, limit
        key = self._key
        self.dtype = np.dtype(np.uint8 if key.dtype.kind == "b" else key.dtype.char)
        self._planes, self._samples = key.shaped[0], key.shaped[4]
        self._kept: dict[tuple[int, int], Any] = {}
        self._starts: list[int] = []  # of the pages, if they are plain rows; a single strip may hold gigabytes
        if series.dataoffset is not None and key.is_final:  # ImageJ lists only the first page of a large file
            self._starts, self._pages = (
                [series.dataoffset + index * key.nbytes for index in indices],
                [key] * len(indices),
            )
            return
        self._pages = [series[index] for index in indices]
        if any(page is None for page in self._pages):
            raise ValueError("a channel is missing")
        if all(page.is_final for page in self._pages):
            self._starts = [page.dataoffsets[0] for page in self._pages]
        elif any(
            max(map(operator.add, page.dataoffsets, page.databytecounts)) > self._file.size for page in self._pages
        ):
            raise ValueError("it is cut off")  # now, not after most of its tiles were run

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        planes = list(itertools.product(range(len(self._pages)), range(self._planes)))
        size = (rows.stop - rows.start, columns.stop - columns.start)
        pixels = np.empty((len(planes), *size, self._samples), self.dtype)
        earlier, self._kept = self._kept, {}
        for out, (page, plane) in zip(pixels, planes, strict=True):
            if self._starts:
                self._copy_rows(out, self._starts[page], plane, rows, columns)
            else:
                self._copy_segments(out, page, plane, rows, columns, earlier)
        return pixels[0] if len(planes) == 1 else np.moveaxis(pixels, 0, 2).reshape(*size, -1)

    def _copy_rows(self, out: np.ndarray, start: int, plane: int, rows: slice, columns: slice) -> None:
        key, pixel = self._key, self._samples * out.itemsize
        for row, run in enumerate([out] if out.shape[1] == key.imagewidth else out, rows.start):
            line = plane * key.imagedepth * key.imagelength + row
            self._file.seek(start + (line * key.imagewidth + columns.start) * pixel)
            if self._file.readinto(run.reshape(-1).view(np.uint8)) != run.nbytes:
                raise ValueError("it is cut off")
        if not out.dtype.newbyteorder(key.parent.byteorder).isnative:
            out.byteswap(inplace=True)

    def _copy_segments(
        self, out: np.ndarray, page: int, plane: int, rows: slice, columns: slice, earlier: dict[tuple[int, int], Any]
    ) -> None:
        key = self._key
        height, width = (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, key.imagewidth)
        self._limit.check(height * key.tiledepth, width, "A stored tile" if key.is_tiled else "A stored strip")
        deep, down, across = (
            -(-key.imagedepth // key.tiledepth),
            -(-key.imagelength // height),
            -(-key.imagewidth // width),
        )
        tops, lefts = (range(s.start - s.start % step, s.stop, step) for s, step in ((rows, height), (columns, width)))
        whole = out.shape[:2] == (key.imagelength, key.imagewidth)
        keep = not whole and len(tops) * height * len(lefts) * width <= self._limit.pixels
        for top, left in itertools.product(tops, lefts):
            at = page, (plane * deep * down + top // height) * across + left // width
            segment = earlier.pop(at) if at in earlier else self._decoded(*at)
            if keep:
                self._kept[at] = segment
            y, x = max(top, rows.start), max(left, columns.start)
            part = out[y - rows.start : top + height - rows.start, x - columns.start : left + width - columns.start]
            if segment is None:  # left out of a sparse file
                part[:] = key.nodata
            else:
                part[:] = segment[0, y - top :, x - left :][: part.shape[0], : part.shape[1]]

    def _decoded(self, page: int, index: int) -> np.ndarray | None:
        frame, key = self._pages[page], self._key
        offset, count = frame.dataoffsets[index], frame.databytecounts[index]
        if not (offset and count):
            return None
        self._file.seek(offset)
        data = self._file.read(count)
        return key.decode(data, index, jpegtables=frame.jpegtables, jpegheader=key.jpegheader)[0]
