"""The region proposal network."""

from tvm_mrcnn.graph.builder import Graph, Tensor, tensor_type
from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.model.parts import Rois, Scene
from tvm_mrcnn.ops import boxes
from tvm_mrcnn.ops.compute import Expr, round_up
from tvm_mrcnn.ops.selection import CANDIDATE_WIDTH, SCORE, Nms, TopK
from tvm_mrcnn.spec.layer import Layer, Role
from tvm_mrcnn.spec.stages import ANCHORS, Rpn


def heads(scene: Scene, rpn: Rpn) -> list[Map]:
    """Each level's logits, followed by its deltas."""
    layers, outputs, largest = scene.layers, [], scene.pyramid.maps[0]
    predictor, weights = Layer("rpn.predictor", Role.PREDICTOR), layers.weights(rpn.objectness, rpn.deltas)
    for x in scene.pyramid.maps:
        for layer in rpn.convs:
            x = layers.conv(x, layer, "relu", largest=largest)
        outputs.append(layers.conv(x, predictor, weights=weights, largest=largest))
    return outputs


def proposals(scene: Scene, outputs: list[Map]) -> Rois:
    graph, config, anchors = scene.layers.graph, scene.layers.config, scene.layers.arrays[ANCHORS]
    height, width = scene.request.height, scene.request.width
    per_level: list[Expr] = []
    for head, stride in zip(outputs, scene.pyramid.strides, strict=True):
        op = TopK(int(head.tensor.ty.shape[1]), 0, anchors.shape[1])
        chosen = graph.call(op, "rpn.top_k", [head.tensor], [], tensor_type([config.rpn_pre_nms_top_n], "int32"))
        steps = [stride, stride]
        if config.anchor_step == "fitted":
            steps = [
                round_up(s, config.size_divisor) // cells for s, cells in ((height, head.height), (width, head.width))
            ]
        per_level += [head.tensor, chosen, head.width, *steps]
    table = graph.constant(ANCHORS, anchors)
    candidates = graph.compute(boxes.proposal_candidates, table, height, width, *per_level, config=config)
    nms = Nms(config.rpn_nms_threshold, config.inclusive_boxes, len(outputs), config.rpn_level_post_nms_top_n)
    kept, found = suppress(graph, "rpn", candidates, nms, config.rpn_post_nms_top_n)
    most = min(config.rpn_post_nms_top_n, config.rpn_pre_nms_top_n * len(outputs))
    count = graph.counted_size("proposals", found, most, most)
    return Rois(graph.compute(boxes.kept_rois, candidates, kept, count), count)


def suppress(graph: Graph, name: str, candidates: Tensor, nms: Nms, limit: Expr) -> tuple[Tensor, Tensor]:
    """The rows of the candidates that NMS keeps, best first, and their count."""
    rows = tensor_type([candidates.ty.shape[0]], "int32")
    order = graph.call(TopK(CANDIDATE_WIDTH, SCORE, 1), f"{name}.sort", [candidates], [], rows)
    kept, count = graph.call(nms, f"{name}.nms", [candidates, order], [limit], [rows, tensor_type([1], "int64")])
    return kept, count
