"""PointRend."""

import dataclasses
import math

import numpy as np

from tvm_mrcnn.graph.builder import Tensor, tensor_type
from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.graph.precision import Storage
from tvm_mrcnn.model import parts
from tvm_mrcnn.model.detections import masked
from tvm_mrcnn.ops import points as ops
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.heads.masks import MASKS
from tvm_mrcnn.spec.heads.point_rend import PointRend


@parts.head.register
def point_rend(part: PointRend, scene: parts.Scene, found: parts.Found) -> parts.Found:
    graph, config = scene.layers.graph, scene.layers.config
    graph.stage = "mask head"
    wanted = masked(scene, found)
    head = _Head(part, scene, wanted)
    # A grid that has no more cells than a step recomputes is filled whole, which saves the steps up to it.
    side, steps = head.coarse_side, config.point_steps
    while 4 * side**2 <= config.point_count and steps:
        side, steps = 2 * side, steps - 1
    maps = head.logits(side, side**2)
    for _ in range(steps):
        maps, side = graph.compute(ops.doubled, maps, side=side), 2 * side
        op = ops.Uncertain(side**2, config.point_count)
        chosen = graph.call(
            op, "point.choice", [maps], [], tensor_type([wanted.rois.count, op.cells + op.points], "int32")
        )
        maps = graph.compute(ops.replaced, maps, chosen, head.logits(side, op.points, chosen))
    return dataclasses.replace(
        found, added={**found.added, MASKS: graph.compute(ops.as_probabilities, maps, side=side)}
    )


class _Head:
    def __init__(self, part: PointRend, scene: parts.Scene, found: parts.Found) -> None:
        self._part, self._scene, self._found = part, scene, found
        layers, side = scene.layers, scene.layers.config.mask_pool_size
        x = dataclasses.replace(self._features(side, side**2), height=side, width=side, images=found.rois.count)
        x = layers.conv(x, part.narrow, "relu") if part.narrow else x
        x = layers.conv(x, part.shrink, "relu", window=Window((2, 2), (2, 2)))
        for layer in part.coarse_fcs:
            x = layers.dense(x, layer, "relu")
        self._classes = layers.weights(part.point_fcs[0])[0].shape[1] - scene.pyramid.maps[0].channels
        weight, bias = map(self._by_pixel, layers.weights(part.coarse_logits))
        self._coarse = layers.dense(x, part.coarse_logits, weights=(weight, bias.ravel())).tensor
        self.coarse_side = math.isqrt(len(layers.weights(part.coarse_logits)[1]) // self._classes)

    def logits(self, side: int, points: int, *chosen: Tensor) -> Tensor:
        """(n, points), at the chosen cells of a grid of `side`, or at all."""
        layers, graph = self._scene.layers, self._scene.layers.graph
        x, grid = self._features(side, points, *chosen), {"side": side, "points": points}
        sampled = graph.compute(
            ops.coarse_logits, self._coarse, *chosen, **grid, coarse_side=self.coarse_side, dtype=graph.dtype
        )
        coarse = Map(sampled, self._classes, 1, 1, x.images, Storage(graph.dtype))
        for layer in (*self._part.point_fcs, last := self._part.point_logits):
            weight, bias = layers.weights(layer)
            beside = coarse if weight.shape[1] > x.channels else None
            x = layers.joined(x, beside, layer, "none" if layer is last else "relu", weights=(weight[..., None], bias))
        first = layers.config.first_class_id if x.channels > 1 else None
        return graph.compute(ops.own_logits, x.tensor, self._found.labels, points=points, first_label=first)

    def _features(self, side: int, points: int, *chosen: Tensor) -> Map:
        pyramid, rois = self._scene.pyramid, self._found.rois
        x, settings = pyramid.maps[0], {"side": side, "points": points, "stride": pyramid.strides[0]}
        tensor = self._scene.layers.graph.compute(
            ops.point_features, x.tensor, rois.tensor, x.height, x.width, *chosen, **settings
        )
        return Map(tensor, x.channels, 1, 1, rois.count * points, x.storage)

    def _by_pixel(self, rows: np.ndarray) -> np.ndarray:
        """Rows of (class, pixel) as a feature map's (pixel, padded class)."""
        by_class = rows.reshape(self._classes, len(rows) // self._classes, -1)
        padded = np.pad(by_class, ((0, -self._classes % CHANNEL_MULTIPLE), (0, 0), (0, 0)))
        return padded.swapaxes(0, 1).reshape(-1, by_class.shape[-1])
