"""From the last box stage's output to detections."""

import dataclasses

from tvm import tirx

from tvm_mrcnn.graph.builder import Tensor
from tvm_mrcnn.model.parts import Found, Rois, Scene
from tvm_mrcnn.model.rpn import suppress
from tvm_mrcnn.ops import boxes
from tvm_mrcnn.ops.selection import Nms
from tvm_mrcnn.spec.stages import BoxStage

_USUAL_DETECTIONS = 40


def detections(scene: Scene, stage: BoxStage, head: Tensor, proposals: Rois) -> Found:
    """`head` has a row for each proposal: its class logits, then its deltas."""
    graph, request = scene.layers.graph, scene.request
    config = dataclasses.replace(scene.layers.config, box_delta_weights=stage.delta_weights)
    arguments = (head, proposals.tensor, request.threshold, request.height, request.width)
    candidates = graph.compute(
        boxes.class_candidates, *arguments, classes=stage.classes, shared_box=stage.shared_box, config=config
    )
    nms = Nms(config.nms_threshold, config.inclusive_boxes, stage.classes, 0, config.keep_ties, config.clip_output)
    kept, found = suppress(graph, "box", candidates, nms, request.limit)
    bound = None if config.keep_ties else tirx.min(request.limit, proposals.count * stage.classes)
    count = graph.counted_size("detections", found, min(_USUAL_DETECTIONS, config.max_detections), bound)
    return Found(
        Rois(graph.compute(boxes.kept_rois, candidates, kept, count), count),
        graph.compute(boxes.kept_scores, candidates, kept, count),
        graph.compute(boxes.kept_labels, candidates, kept, count, first=config.first_class_id),
    )


def original_boxes(scene: Scene, found: Found) -> Tensor:
    request, clip = scene.request, scene.layers.config.clip_output
    sizes = (request.height, request.width, request.old_height, request.old_width)
    return scene.layers.graph.compute(boxes.original_boxes, found.rois.tensor, *sizes, clip=clip)
