"""NumPy helpers for boxes. A box is x1, y1, x2, y2 on the last axis, and its width is x2 - x1."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tvm_mrcnn.errors import InputError, nearest_names

__all__ = ["area", "clip", "convert", "flip", "from_masks", "giou", "iou", "resize", "standardize", "to_rois"]

Format = Literal["xyxy", "xywh", "cxcywh"]
_FORMATS = ("xyxy", "xywh", "cxcywh")


def convert(boxes: ArrayLike, source: Format, target: Format) -> np.ndarray:
    """Between corners ("xyxy"), a corner and the size ("xywh"), and the centre and the size ("cxcywh")."""
    for name in (source, target):
        if name not in _FORMATS:
            raise InputError(f"There is no box format {name!r}. {nearest_names(name, _FORMATS)}")
    first, second = _halves(boxes)
    if source == target:
        return _joined(first, second)
    size = second - first if source == "xyxy" else second
    corner = first - size / 2 if source == "cxcywh" else first
    return _joined(corner + size / 2 if target == "cxcywh" else corner, corner + size if target == "xyxy" else size)


def standardize(boxes: ArrayLike) -> np.ndarray:
    """Swap the coordinates of inverted boxes, so that x1 <= x2 and y1 <= y2."""
    first, second = _halves(boxes)
    return _joined(np.minimum(first, second), np.maximum(first, second))


def clip(boxes: ArrayLike, shape: Sequence[int]) -> np.ndarray:
    """Limit boxes to a picture of `shape`, which begins with its height and width."""
    array = _boxes(boxes)
    return array.clip(0, np.array([shape[1], shape[0]] * 2, array.dtype))


def resize(boxes: ArrayLike, shape: Sequence[int], new_shape: Sequence[int]) -> np.ndarray:
    """The boxes after their picture is resized. Both shapes begin with height and width."""
    array = _boxes(boxes)
    return array * np.array([new_shape[1] / shape[1], new_shape[0] / shape[0]] * 2, array.dtype)


def flip(boxes: ArrayLike, shape: Sequence[int], *, vertical: bool = False) -> np.ndarray:
    """The boxes after their picture is mirrored left to right, or top to bottom."""
    array = _boxes(boxes).copy()
    axis, side = (1, shape[0]) if vertical else (0, shape[1])
    array[..., [axis, axis + 2]] = side - array[..., [axis + 2, axis]]
    return array


def area(boxes: ArrayLike) -> np.ndarray:
    """An inverted box has none."""
    return _area(*_halves(boxes))


def iou(first: ArrayLike, second: ArrayLike, *, paired: bool = False) -> np.ndarray:
    """Intersection over union of every pair, (n, m); or if `paired`, of the boxes at equal positions."""
    shared, union, _ = _overlap(first, second, paired)
    return _ratio(shared, union)


def giou(first: ArrayLike, second: ArrayLike, *, paired: bool = False) -> np.ndarray:
    """Generalised IoU (Rezatofighi et al., 2019), from -1 to 1, shaped as `iou`."""
    shared, union, hull = _overlap(first, second, paired)
    return _ratio(shared, union) - _ratio(hull - union, hull)


def from_masks(masks: ArrayLike) -> np.ndarray:
    """The float32 boxes that enclose masks (..., H, W); zeros for an empty mask.

    A mask of the one pixel at x = 3 gives x1 = 3 and x2 = 4, as in COCO. torchvision's `masks_to_boxes` gives x2 = 3.
    """
    array = np.asarray(masks)
    if array.ndim < 2:
        raise InputError(f"Masks have the shape (..., H, W), not {array.shape}.")
    if array.size == 0:
        return np.zeros((*array.shape[:-2], 4), np.float32)
    spans = [np.asarray(array.any(axis=axis)) for axis in (-2, -1)]
    starts = [span.argmax(axis=-1) for span in spans]
    ends = [(span.shape[-1] - span[..., ::-1].argmax(axis=-1)) * span.any(axis=-1) for span in spans]
    return np.stack([*starts, *ends], axis=-1).astype(np.float32)


def to_rois(boxes_per_picture: Sequence[ArrayLike]) -> np.ndarray:
    """Rows of picture index, x1, y1, x2, y2 in float32, as the RoI operators take them."""
    arrays = [_boxes(boxes) for boxes in boxes_per_picture]
    if any(array.ndim != 2 for array in arrays):
        raise InputError("to_rois takes an array (n, 4) for each image. For one image, pass [boxes].")
    rows = [np.insert(array, 0, index, axis=1) for index, array in enumerate(arrays)]
    return np.concatenate([np.empty((0, 5)), *rows]).astype(np.float32)


def _boxes(boxes: ArrayLike) -> np.ndarray:
    array = np.asarray(boxes)
    if array.shape == (0,):
        array = array.reshape(0, 4)
    if array.shape[-1:] != (4,):
        raise InputError(f"Boxes have the shape (..., 4), not {array.shape}.")
    # Areas overflow float16 and small integers.
    return array.astype(np.result_type(array.dtype, np.float32), copy=False)


def _halves(boxes: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    array = _boxes(boxes)
    return array[..., :2], array[..., 2:]


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.concatenate([first, second], axis=-1)


def _area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high - low).clip(min=0).prod(axis=-1)


def _overlap(first: ArrayLike, second: ArrayLike, paired: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The areas of the intersection, the union and the enclosing box."""
    a, b = _boxes(first), _boxes(second)
    if not paired:
        a, b = np.atleast_2d(a)[..., :, None, :], np.atleast_2d(b)[..., None, :, :]
    try:
        larger, smaller = np.maximum(a, b), np.minimum(a, b)
    except ValueError:
        raise InputError(f"Boxes of the shapes {np.shape(first)} and {np.shape(second)} cannot be paired.") from None
    shared = _area(larger[..., :2], smaller[..., 2:])
    return shared, area(a) + area(b) - shared, _area(smaller[..., :2], larger[..., 2:])


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1).astype(part.dtype)
