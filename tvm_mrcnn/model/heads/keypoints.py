"""The keypoint head."""

import dataclasses

import numpy as np

from tvm_mrcnn.graph.builder import tensor_type
from tvm_mrcnn.model import parts
from tvm_mrcnn.model.pooler import pool
from tvm_mrcnn.ops import keypoints as ops
from tvm_mrcnn.spec.heads.keypoints import KEYPOINTS, KeypointHead


@parts.head.register
def keypoint_head(part: KeypointHead, scene: parts.Scene, found: parts.Found) -> parts.Found:
    layers, graph, request, rois = scene.layers, scene.layers.graph, scene.request, found.rois
    graph.stage = "keypoint head"
    x = pool(scene, part.pooler, rois)
    for layer in part.convs:
        x = layers.conv(x, layer, "relu")
    weight, bias = layers.weights(part.logits)
    cells = layers.conv(x, part.logits, weights=(_by_cell(weight), np.tile(bias, 4)))
    op = ops.Peaks(4 * part.pooler.size, len(bias))
    maps = graph.compute(ops.heatmaps, cells.tensor, rois.count, keypoints=op.keypoints, pooled=part.pooler.size)
    peaks = graph.call(op, "keypoint.peaks", [maps, rois.tensor], [], tensor_type([rois.count * op.keypoints, 3]))
    sizes = (rois.count, request.height, request.width, request.old_height, request.old_width)
    probability = layers.config.keypoint_score == "probability"
    located = graph.compute(ops.located, peaks, maps, *sizes, keypoints=op.keypoints, probability=probability)
    return dataclasses.replace(found, added={**found.added, KEYPOINTS: located})


def _by_cell(weight: np.ndarray) -> np.ndarray:
    """A 4x4 transposed convolution of stride 2 and padding 1, as the 3x3 that gives each cell's 2x2 pixels."""
    # Pixel 2y + p reads cell y + i - 1 through tap 3 + p - 2i.
    padded, taps = np.pad(weight, ((0, 0), (0, 0), (1, 1), (1, 1))), 4 + np.arange(2)[:, None] - 2 * np.arange(3)
    return padded[:, :, taps][..., taps].transpose(2, 4, 1, 0, 3, 5).reshape(-1, len(weight), 3, 3)
