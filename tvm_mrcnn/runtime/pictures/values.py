"""From stored values to a model's: windows, high bytes, and OpenCV's conventions."""

import warnings

import numpy as np

from tvm_mrcnn.errors import InputError

PERCENTILES = (0.1, 99.9)  # of the window "auto"

# OpenCV's grey is (weights . rgb + rounding) >> 15, with other figures in each decoder.
_GREY = {"PNG": ((9797, 19234, 3737), 0)} | dict.fromkeys(("TIFF", "BMP", "PPM"), ((9798, 19234, 3736), 2**14))
_OTHER_GREY = (9798, 19235, 3735), 2**14


def auto_window(sample: np.ndarray) -> tuple[float, float]:
    if sample.size:
        for low, high in (np.percentile(sample, PERCENTILES).tolist(), (float(sample.min()), float(sample.max()))):
            if low < high:
                return low, high
    return 0, max(255, float(sample.max(initial=0)))


def windowed(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    """uint8, with `low` and less at 0, as NaN is too, and `high` and more at 255."""
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return windowed(np.arange(256.0**pixels.itemsize), low, high)[pixels]
    result = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), 256):  # float64 for all rows at once would take eight times the result
        band = np.fmin(np.fmax(pixels[top : top + 256].astype(np.float64), low), high)
        result[top : top + 256] = np.rint((band - low) * (255 / (high - low)))
    return result


def as_type(pixels: np.ndarray, pixel_type: str) -> np.ndarray:
    """The same values as uint16 or float32."""
    if pixel_type == "float32":
        with np.errstate(over="ignore"):
            pixels = pixels.astype(np.float32, copy=False)
        if np.isfinite(pixels).all():
            return pixels
        warnings.warn("An image has pixels that are NaN or infinite. They are read as 0.", stacklevel=1)
        return np.nan_to_num(pixels, nan=0, posinf=0, neginf=0)
    if np.can_cast(pixels.dtype, np.uint16):
        return pixels.astype(np.uint16, copy=False)
    with np.errstate(invalid="ignore"):
        whole = pixels.astype(np.uint16)
    if not np.array_equal(whole, pixels):
        raise InputError(
            f"Its {pixels.dtype} values are not whole numbers from 0 to 65535. For a model that was trained on such "
            "values, compile with --set pixel_type=float32. An 8-bit model needs pixel_window (--pixel-window)."
        )
    return whole


def high_byte(pixels: np.ndarray, bits: int) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    return (as_type(pixels, "uint16") >> (min(bits, 16) - 8)).astype(np.uint8)


def is_sliver(counts: np.ndarray) -> bool:
    """Whether high bytes with this histogram keep to the lowest quarter of their range, or to any eighth."""
    low, high = np.searchsorted(counts.cumsum(), np.array(PERCENTILES) / 100 * counts.sum())
    return bool(high < 64 or high - low < 32)


def opencv_tiff(pixels: np.ndarray, narrowed: bool, straight_alpha: bool) -> np.ndarray:
    """OpenCV takes 8-bit colour from libtiff's RGBA reader, which rounds 16 bits and multiplies by alpha."""
    if narrowed and pixels.dtype == np.uint16:
        pixels = ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if not (straight_alpha and pixels.dtype == np.uint8 and pixels.shape[2] == 4):
        return pixels
    colours = (pixels[..., :3].astype(np.uint16) * pixels[..., 3:] + 127) // 255
    return np.dstack([colours.astype(np.uint8), pixels[..., 3:]])


def opencv_grey(rgb: np.ndarray, format: str | None) -> np.ndarray:
    weights, rounding = _GREY.get(format or "", _OTHER_GREY)
    if rgb.dtype.kind == "f":
        return (rgb @ (np.array(weights, rgb.dtype) / 2**15))[..., None]
    total = sum(rgb[..., index : index + 1].astype(np.uint32) * weight for index, weight in enumerate(weights))
    return ((np.asarray(total) + rounding) >> 15).astype(rgb.dtype)
