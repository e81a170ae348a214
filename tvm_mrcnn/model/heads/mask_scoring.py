"""Mask scoring."""

from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.graph.precision import Storage
from tvm_mrcnn.model import parts
from tvm_mrcnn.model.pooler import pool
from tvm_mrcnn.ops import rescoring
from tvm_mrcnn.spec.heads.mask_scoring import MaskScoring
from tvm_mrcnn.spec.heads.masks import MASKS


@parts.head.register
def mask_scoring(part: MaskScoring, scene: parts.Scene, found: parts.Found) -> parts.Found:
    layers, graph = scene.layers, scene.layers.graph
    graph.stage = "mask scoring"
    x = pool(scene, part.pooler, found.rois)
    halved = graph.compute(rescoring.halved_masks, found.added[MASKS], dtype=graph.dtype)
    beside: Map | None = Map(halved, 1, x.height, x.width, x.images, Storage(graph.dtype))
    for layer in part.convs:
        x, beside = layers.joined(x, beside, layer, "relu", stride=2 if layer is part.convs[-1] else 1), None
    for layer in part.fcs:
        x = layers.dense(x, layer, "relu")
    ious, first = layers.dense(x, part.ious).tensor, layers.config.first_class_id
    scores = graph.compute(rescoring.rescored, found.scores, ious, found.labels, first_label=first)
    order = graph.compute(rescoring.best_first, scores)
    rois, scores, labels, *added = (
        graph.compute(rescoring.reordered, rows, order)
        for rows in (found.rois.tensor, scores, found.labels, *found.added.values())
    )
    return parts.Found(parts.Rois(rois, found.rois.count), scores, labels, dict(zip(found.added, added, strict=True)))
