"""How a model wants its images, and an open image that gives any region in that form."""

import contextlib
import functools
import math
import numbers
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime.pictures import sources, values
from tvm_mrcnn.runtime.pictures.limits import Limit
from tvm_mrcnn.runtime.pictures.sources import Picture
from tvm_mrcnn.runtime.pictures.stored import Stored, Wanted

# EXIF orientation -> swap the axes, then step through rows and columns in these directions.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_CHOICES = {"pixel_type": ("uint8", "uint16", "float32"), "color_type": ("auto", "color", "grayscale", "unchanged")}
_BLOCK, _SAMPLED = 2**21, 2**21  # pixels read at once in a pass over the image, and those that percentiles come from
_WINDOW = 'pixel_window=(low, high) or "auto" (--pixel-window)'


@dataclass(frozen=True)
class Reading:
    """A model's conventions for reading images, and the caller's."""

    channels: int = 3
    bgr: bool = False  # arrays have OpenCV's channel order; files and PIL images state their own
    pixel_type: str = "uint8"
    pixel_window: tuple[float, float] | str | None = None  # the values that become 0 and 255, or "auto"
    max_pixels: int | None = None  # decoded at once
    color_type: str = "auto"  # or the flag with which OpenCV read the training images
    exif_orientation: bool = True

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        most: Any = self.max_pixels
        if most is not None and not (isinstance(most, numbers.Real) and 1 <= float(most) < math.inf):
            raise InputError(f"max_pixels is a count of pixels, 1 or more, not {most!r}.")
        object.__setattr__(self, "max_pixels", self.max_pixels and int(self.max_pixels))
        object.__setattr__(self, "pixel_window", _checked_window(self.pixel_window))
        if self.pixel_window and self.pixel_type != "uint8":
            raise InputError(f"pixel_window is for 8-bit models, and this one takes {self.pixel_type} values whole.")

    @classmethod
    def of(cls, manifest: Any, **options: Any) -> "Reading":
        settings = {name: manifest.config[name] for name in (*_CHOICES, "exif_orientation") if name in manifest.config}
        return cls(manifest.channels, **settings, **options)

    @contextlib.contextmanager
    def open(self, picture: Picture, shown: bool = False) -> Iterator["Raster"]:
        """`shown` gives 8-bit RGB to look at, whatever the image and the model are."""
        name, narrowed = sources.name_of(picture), self.pixel_type == "uint8" and not self.pixel_window
        grey = self.color_type == "grayscale" and not shown
        wanted = Wanted(self.channels, not narrowed, grey, Limit.on_files(self.max_pixels))
        with contextlib.ExitStack() as closing:
            with sources.errors_about(name):
                stored = sources.open_stored(picture, wanted, Limit.on_arrays(self.max_pixels), closing)
                raster = Raster(stored, self, name, shown)
            yield raster
        raster.warn()

    def read(self, picture: Picture) -> np.ndarray:
        """(H, W, channels) of `pixel_type`. The result may be a read-only or strided view."""
        with self.open(picture) as raster:
            return raster.read(slice(0, raster.shape[0]), slice(0, raster.shape[1]))

    def shape(self, picture: Picture) -> tuple[int, int]:
        """Height and width. Only a TIFF is not decoded for it."""
        with self.open(picture, shown=True) as raster:
            return raster.shape


def _checked_window(window: Any) -> Any:
    if window is None or (isinstance(window, str) and window == "auto"):
        return window
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        low, high = map(float, window)
        if not isinstance(window, str) and 0 < high - low < math.inf:
            return low, high
    raise InputError(f'pixel_window is "auto", or two numbers of which the first is lower, not {window!r}.')


class Raster:
    """An open image. Rows and columns are those of the upright image."""

    def __init__(self, stored: Stored, reading: Reading, name: str | None, shown: bool) -> None:
        self._stored, self._reading, self._name, self._shown = stored, reading, name, shown
        self._opencv_tiff = stored.format == "TIFF" and reading.color_type != "auto"
        turned = reading.exif_orientation or self._opencv_tiff  # OpenCV turns a TIFF whatever its flags say
        known = turned and isinstance(stored.orientation, int)
        self._swap, *self._steps = _UPRIGHT.get(stored.orientation if known else 1, (False, 1, 1))
        self.shape = (stored.shape[1], stored.shape[0]) if self._swap else (stored.shape[0], stored.shape[1])
        self._high_bytes = np.zeros(256, np.int64)  # a histogram, if low bytes were dropped
        # An integer file is taken for 16 bits if its values fit. An array's type says nothing of the kind.
        self._ranged = stored.dtype.kind in "ui" if stored.format else stored.dtype.kind == "u" and stored.bits <= 16
        self._kept = self._channels_kept()

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        """The model's pixels in a region, which lies within the image."""
        with sources.errors_about(self._name):
            self._stored.limit.check(rows.stop - rows.start, columns.stop - columns.start)
            spans = [
                span if step > 0 else slice(side - span.stop, side - span.start)
                for span, step, side in zip((rows, columns), self._steps, self.shape, strict=True)
            ]
            window = self._window  # first, since "auto" reads the whole image
            pixels = self._converted(self._stored.region(*spans[:: -1 if self._swap else 1]), window)
        return (pixels.swapaxes(0, 1) if self._swap else pixels)[:: self._steps[0], :: self._steps[1]]

    def blocks(self, multiple: int = 1) -> Iterator[tuple[slice, slice]]:
        """Regions of a few million pixels that cover the image, and begin at multiples of `multiple`."""
        return _blocks(self.shape, self._stored.limit, multiple)

    def warn(self) -> None:
        """About what was read."""
        if self._high_bytes.any() and values.is_sliver(self._high_bytes):
            warnings.warn(
                "A 16-bit image uses only a sliver of its range, and the model sees its high byte alone. "
                f"Give {_WINDOW}, or compile a model that was trained on 16 bits with --set pixel_type=uint16.",
                stacklevel=1,
            )

    def _channels_kept(self) -> int:
        """How many of the stored channels count. Raises if the image does not fit the model."""
        stored, reading = self._stored, self._reading
        count, channels = stored.shape[2], reading.channels
        if self._shown:
            return 3 if count >= 3 else 1
        colour_file = stored.format == "TIFF" and not stored.bands
        fits = count == channels or (channels in (1, 3) and (count <= 4 or colour_file))
        hints = []
        if not fits or (stored.bands and count != channels and (count, channels) not in ((3, 1), (4, 3))):
            first = not stored.format and stored.shape[0] in ((1, 2, 3, 4) if channels in (1, 3) else (channels,))
            hints.append(
                "Its channels seem to come first: pass array.transpose(1, 2, 0)."
                if first
                else f"The model takes {channels} channels, not {count}. Give it those that it was trained on."
            )
        if reading.pixel_type == "uint8" and not (self._ranged or reading.pixel_window):
            hints.append(
                f"The range of {stored.dtype} values is unknown: give {_WINDOW}, or compile a model that was trained "
                "on floats with --set pixel_type=float32."
            )
        if hints:
            raise InputError(" ".join([self._misfit, *hints]))
        if stored.bands and (count, channels) == (4, 3):
            warnings.warn("The model takes 3 channels, so the fourth of a 4-channel TIFF is left out.", stacklevel=1)
        if stored.dtype == np.uint8 and stored.format and reading.pixel_type == "uint16":
            warnings.warn("The model takes 16-bit values, and gets those of an 8-bit image unscaled.", stacklevel=1)
        return count if count == channels else 3 if count >= 3 else 1

    @property
    def _misfit(self) -> str:
        wanted = f"a {self._reading.pixel_type} array of shape (H, W, {self._reading.channels})"
        return f"Expected {wanted}, and got {self._stored.dtype} {self._stored.shape}."

    @functools.cached_property
    def _window(self) -> tuple[float, float] | None:
        window = self._reading.pixel_window
        if self._shown and self._stored.dtype == np.uint8:
            return None
        if self._shown and not window and not (self._ranged and self._reading.pixel_type == "uint8"):
            window = "auto"
        return values.auto_window(self._sample()) if isinstance(window, str) else window

    def _sample(self) -> np.ndarray:
        """Values from all over the image, without those that stand for missing data."""
        stored = self._stored
        step, parts = _stride(stored.shape, _SAMPLED), []
        for rows, columns in _blocks(stored.shape, stored.limit):
            grid = stored.region(rows, columns)[-rows.start % step :: step, -columns.start % step :: step]
            part = grid[..., : self._kept].ravel()
            parts.append(part[np.isfinite(part) & (True if stored.nodata is None else part != stored.nodata)])
        return np.concatenate(parts)

    def _converted(self, pixels: np.ndarray, window: tuple[float, float] | None) -> np.ndarray:
        stored, reading = self._stored, self._reading
        narrowed = not window and (self._shown or reading.pixel_type == "uint8")
        if self._opencv_tiff and not stored.bands and self._kept >= 3:
            pixels = values.opencv_tiff(pixels, narrowed and stored.bits == 16, stored.straight_alpha)
        pixels = pixels[..., : self._kept]
        if window:
            pixels = values.windowed(pixels, *window)
        elif narrowed:
            pixels = values.high_byte(pixels, stored.bits)
            if stored.bits > 8 and not self._shown:
                step = _stride(self.shape, _SAMPLED // 8)
                self._high_bytes += np.bincount(pixels[::step, ::step].ravel(), minlength=256)
        else:
            pixels = values.as_type(pixels, reading.pixel_type)
        if reading.bgr and not self._name and self._kept >= 3:
            pixels = pixels[..., [2, 1, 0, *range(3, self._kept)]]
        channels = 3 if self._shown else reading.channels
        if self._kept <= channels:
            return pixels if self._kept == channels else pixels.repeat(channels, axis=2)
        if reading.color_type == "grayscale":
            return values.opencv_grey(pixels, stored.format)
        if (pixels[..., 1:] != pixels[..., :1]).any():  # how the training images were mixed down is unknown
            raise InputError(f"{self._misfit} The model takes 1 channel: convert the image to grey.")
        return pixels[..., :1]


def _stride(shape: tuple[int, ...], count: int) -> int:
    """The step along both axes that leaves at most about `count` pixels."""
    return math.ceil(math.sqrt(shape[0] * shape[1] / count))


def _blocks(shape: tuple[int, ...], limit: Limit, multiple: int = 1) -> Iterator[tuple[slice, slice]]:
    most = min(_BLOCK, limit.pixels)
    height = max(min(1024, math.isqrt(most)) // multiple, 1) * multiple
    width = max(most // height // multiple, 1) * multiple
    for top in range(0, shape[0], height):
        for left in range(0, shape[1], width):
            yield slice(top, min(top + height, shape[0])), slice(left, min(left + width, shape[1]))
