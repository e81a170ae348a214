"""torchvision's mask paste for the peers' hosts: box-sized, as two small matrix products a mask."""

from collections.abc import Sequence

import numpy as np

from tvm_mrcnn.agreement import Answers
from tvm_mrcnn.benchmarks.timing import Window


def pasted(outputs: Sequence[np.ndarray], picture: np.ndarray, threshold: float) -> Answers:
    """The answers in the outputs of `graph.Unpasted`."""
    boxes, scores, labels, *masks = outputs
    windows = paste(boxes, masks[0][:, 0], picture.shape[0], picture.shape[1], threshold) if masks else None
    return Answers(boxes, scores, labels, windows)


def paste(boxes: np.ndarray, probabilities: np.ndarray, height: int, width: int, threshold: float) -> list[Window]:
    """Each (m, m) map gains a ring of zeros and is resized to its box, grown alike and cut to whole pixels."""
    side = probabilities.shape[-1]
    centres, halves = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5 * ((side + 2) / side)
    corners = np.concatenate([centres - halves, centres + halves], axis=1).astype(np.int64).tolist()
    windows = []
    for (x1, y1, x2, y2), probability in zip(corners, probabilities, strict=True):
        rows, columns = _weights(y1, y2, height, side), _weights(x1, x2, width, side)
        windows.append(Window(max(x1, 0), max(y1, 0), rows @ probability @ columns.T > threshold))
    return windows


def _weights(first: int, last: int, limit: int, side: int) -> np.ndarray:
    """(pixels from `first` to `last` that lie in the picture, side): the bilinear weight of each cell."""
    pixels = np.arange(max(first, 0) - first, min(last + 1, limit) - first, dtype=np.float32)
    positions = (pixels + 0.5) * ((side + 2) / max(last - first + 1, 1)) - 0.5
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(1, side + 1, dtype=np.float32)), 0)
