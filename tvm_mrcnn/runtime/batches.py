"""Tells an image from a batch, and takes batches apart."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime.gpu_images import GpuArray, is_on_gpu
from tvm_mrcnn.runtime.pictures import as_array

DetectAll = Callable[[Sequence[Any]], list[Any]]


def each(detect_all: DetectAll, pictures: Any) -> Any:
    """A result, or lists of them that nest as `pictures` does."""
    pictures = _plain(pictures)
    if not _is_batch(pictures):
        return detect_all([pictures])[0]
    # An iterator is never read ahead, since it may give the same buffer again and again.
    if isinstance(pictures, list | tuple | np.ndarray) and all(map(_is_surely_one, pictures)):
        return detect_all([*map(_plain, pictures)])
    return [each(detect_all, item) for item in pictures]


def each_unpadded(detect: Callable[[np.ndarray], Any], pictures: Any, padding_mask: Any, channels: int) -> Any:
    """`detect` gets each image without its padding, which leaves nothing of the frames that fill up a short clip."""
    batch, padding = as_array(pictures), as_array(padding_mask)
    if padding.ndim < 2 or padding.shape not in (batch.shape[:-1], batch.shape):
        raise InputError(
            f"A batch (N, H, W, {channels}) takes a padding_mask (N, H, W), "
            f"and these are {batch.shape} and {padding.shape}."
        )
    if padding.size and padding.all():
        raise InputError("padding_mask is true everywhere. It must be true on the padding, false on the images.")
    return _unpadded(detect, batch, padding.astype(np.bool_))


def _unpadded(detect: Callable[[np.ndarray], Any], batch: np.ndarray, padding: np.ndarray) -> Any:
    if padding.ndim > 2:
        return [_unpadded(detect, *pair) for pair in zip(batch, padding, strict=True)]
    height, width = np.count_nonzero(~padding[:, :1]), np.count_nonzero(~padding[:1])
    if padding[:height, :width].any() or np.count_nonzero(~padding) != height * width:
        raise InputError("padding_mask must be false on each image, and true only to its right and below it.")
    return detect(batch[:height, :width])


def _plain(value: Any) -> Any:
    if is_on_gpu(value):
        value = GpuArray.of(value)
    if isinstance(value, GpuArray):
        return value.rows() if len(value.shape) > 3 else value
    return as_array(value) if hasattr(value, "__array__") and not _is_encoded(value) else value


def _is_encoded(value: Any) -> bool:
    return isinstance(value, str | bytes | bytearray | memoryview | Image.Image) or hasattr(value, "read")


def _is_batch(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # one of paths or of arrays, as a data frame's column gives, is a batch too
        return value.ndim > 3 or (value.ndim > 0 and value.dtype.kind in "OU")
    return isinstance(value, Iterable) and not isinstance(value, Mapping) and not _is_encoded(value)


def _is_surely_one(value: Any) -> bool:
    """Without converting it, which a lazy array would answer by computing itself."""
    foreign = hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    return not _is_batch(value) and (isinstance(value, np.ndarray) or not foreign)
