"""Soft-NMS, written out plainly."""

import numpy as np
import torch
import torchvision


def soft_nms(boxes, scores, groups, decay, threshold):
    """The scores of the rows kept, by row and best first. As in mmcv, groups are moved apart and treated as one."""
    moved = torch.tensor(np.asarray(boxes, "f8") + 1000 * np.asarray(groups)[:, None])
    ious, left, kept = torchvision.ops.box_iou(moved, moved).numpy(), dict(enumerate(np.asarray(scores))), {}
    weights = {
        "naive": np.where(ious < threshold, 1, 0),
        "linear": np.where(ious < threshold, 1, 1 - ious),
        "gaussian": np.exp(-(ious**2) / decay.sigma),
    }[decay.method]
    while left:
        best = max(left, key=left.get)
        kept[best] = left.pop(best)
        left = {row: score * weights[best, row] for row, score in left.items()}
        left = {row: score for row, score in left.items() if score >= decay.min_score}
    return kept
