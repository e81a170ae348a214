"""From the last box stage's output to detections."""

from tvm import tirx

from tvm_mrcnn.graph.builder import Tensor, tensor_type
from tvm_mrcnn.model.parts import Found, Rois, Scene
from tvm_mrcnn.ops import boxes
from tvm_mrcnn.ops.compute import Expr
from tvm_mrcnn.ops.selection import CANDIDATE_WIDTH, Decay, Nms, TopK
from tvm_mrcnn.spec.stages import BoxStage

_USUAL_DETECTIONS = 40


def detections(scene: Scene, stage: BoxStage, head: Tensor, proposals: Rois, probabilities: bool = False) -> Found:
    """`head` has a row for each proposal: its class logits, or else its probabilities, then its deltas."""
    graph, config, request = scene.layers.graph, scene.layers.config, scene.request
    sides, slots = [request.height, request.width], proposals.count * stage.classes
    scores = boxes.ClassScores(
        config, stage.classes, int(head.ty.shape[1]), stage.delta_weights, stage.shared_box, probabilities
    )
    inputs = [head, proposals.tensor, request.thresholds, request.classes]
    candidates = graph.call(TopK(scores), "box.top_k", inputs, sides, tensor_type([1, slots, CANDIDATE_WIDTH]))

    nms = Nms(
        boxes.Detections(config.first_class_id),
        inclusive_boxes=config.inclusive_boxes,
        across_groups=config.class_agnostic_nms,
        keep_ties=config.keep_ties,
        drop_empty=config.clip_output,
        decay=None
        if config.soft_nms == "off"
        else Decay(config.soft_nms, config.soft_nms_sigma, config.soft_nms_min_score),
    )
    room = slots if config.keep_ties else tirx.min(request.max_detections, slots)
    results = [tensor_type([room, 5]), tensor_type([room]), tensor_type([room], "int64"), tensor_type([1], "int64")]
    *kept, found = graph.call(nms, "box.nms", [candidates, request.thresholds], [request.max_detections], results)
    usual = min(_USUAL_DETECTIONS, config.max_detections)
    count = graph.counted_size("detections", found, usual, None if config.keep_ties else room)
    return _first(scene, count, *kept)


def masked(scene: Scene, found: Found) -> Found:
    """The detections that get a mask."""
    if scene.every_mask:
        return found
    return _first(scene, scene.request.masked(found.rois.count), found.rois.tensor, found.scores, found.labels)


def original_boxes(scene: Scene, found: Found) -> Tensor:
    request, clip = scene.request, scene.layers.config.clip_output
    sizes = (request.height, request.width, request.old_height, request.old_width)
    return scene.layers.graph.compute(boxes.original_boxes, found.rois.tensor, *sizes, clip=clip)


def _first(scene: Scene, count: Expr, *tensors: Tensor) -> Found:
    rois, scores, labels = (scene.layers.graph.first_rows(tensor, count) for tensor in tensors)
    return Found(Rois(rois, count), scores, labels)
