"""The box head: from proposals to detections."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_mrcnn.graph.builder import Tensor
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model.rpn import Rois, suppress
from tvm_mrcnn.ops import boxes
from tvm_mrcnn.ops.compute import Expr
from tvm_mrcnn.ops.selection import Nms

_WIDEST_PANEL = 64  # the predictor's odd width is padded to this, so that it gets the widest register tile
_USUAL_DETECTIONS = 40


@dataclass(frozen=True)
class Found:
    rois: Rois
    scores: Tensor
    labels: Tensor


def predict(layers: Layers, x: Map) -> Map:
    """Each RoI's class logits, followed by its deltas."""
    for name in layers.numbered("box.conv{}"):
        x = layers.conv(x, name, "relu")
    for name in layers.numbered("box.fc{}"):
        x = layers.dense(x, name, "relu")
    weight, bias = layers.weights("box.scores", "box.deltas")
    spare = (0, -len(bias) % _WIDEST_PANEL if len(bias) > _WIDEST_PANEL else 0)
    return layers.dense(
        x, "box.predictor", weights=(np.pad(weight, (spare, (0, 0))), np.pad(bias, spare)), float32=True
    )


def detections(
    layers: Layers, head: Map, proposals: Rois, threshold: Tensor, limit: Expr, height: Expr, width: Expr
) -> Found:
    graph, config = layers.graph, layers.config
    classes = len(layers.weights("box.scores")[1]) - 1
    shared_box = len(layers.weights("box.deltas")[1]) == 4
    arguments = (head.tensor, proposals.tensor, threshold, height, width)
    candidates = graph.compute(
        boxes.class_candidates, *arguments, classes=classes, shared_box=shared_box, config=config
    )
    nms = Nms(config.nms_threshold, config.inclusive_boxes, classes, 0, config.keep_ties, config.clip_output)
    kept, found = suppress(graph, "box", candidates, nms, limit)
    bound = None if config.keep_ties else tirx.min(limit, proposals.count * classes)
    count = graph.counted_size("detections", found, min(_USUAL_DETECTIONS, config.max_detections), bound)
    return Found(
        Rois(graph.compute(boxes.kept_rois, candidates, kept, count), count),
        graph.compute(boxes.kept_scores, candidates, kept, count),
        graph.compute(boxes.kept_labels, candidates, kept, count, first=config.first_class_id),
    )
