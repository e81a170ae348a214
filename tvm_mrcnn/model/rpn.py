"""The region proposal network."""

from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from tvm_mrcnn.graph import fusion
from tvm_mrcnn.graph.builder import Tensor, tensor_type
from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.model.parts import Rois, Scene
from tvm_mrcnn.ops import boxes
from tvm_mrcnn.ops.compute import Expr, ceil_div, round_up
from tvm_mrcnn.ops.selection import CANDIDATE_WIDTH, Nms, TopK
from tvm_mrcnn.spec.layer import Layer, Role
from tvm_mrcnn.spec.stages import ANCHORS, Rpn


@dataclass(frozen=True)
class Proposed(Rois):
    cutoff: Tensor  # the output `proposal_cutoff`


def heads(scene: Scene, rpn: Rpn) -> list[Map]:
    """Each level's logits, followed by its deltas."""
    layers, outputs, largest = scene.layers, [], scene.pyramid.maps[0]
    predictor, weights = Layer("rpn.predictor", Role.PREDICTOR), layers.weights(rpn.objectness, rpn.deltas)
    for x in scene.pyramid.maps:
        for layer in rpn.convs[:-1]:
            x = layers.conv(x, layer, "relu", largest=largest)
        if rpn.convs:
            outputs.append(fusion.predicted(layers, x, rpn.convs[-1], predictor, weights, largest))
        else:
            outputs.append(layers.conv(x, predictor, weights=weights, largest=largest))
    return outputs


def proposals(scene: Scene, outputs: list[Map]) -> Proposed:
    graph, config, anchors = scene.layers.graph, scene.layers.config, scene.layers.arrays[ANCHORS]
    request, levels, per_cell = scene.request, len(outputs), anchors.shape[1]

    def followed(limit: int) -> Expr:
        """A limit per level grows with `max_proposals`, or it would hold back what that is to let through."""
        return tirx.max(ceil_div(request.max_proposals * limit, config.rpn_post_nms_top_n), limit)

    sizes = [request.height, request.width]
    for head, stride in zip(outputs, scene.pyramid.strides, strict=True):
        steps = [stride, stride]
        if config.anchor_step == "fitted":
            pairs = (request.height, head.height), (request.width, head.width)
            steps = [round_up(side, config.size_divisor) // cells for side, cells in pairs]
        sizes += [head.width, *steps]
    k = tirx.min(followed(config.rpn_pre_nms_top_n), reduce(tirx.max, (head.rows for head in outputs)) * per_cell)
    top_k = TopK(boxes.AnchorScores(config, levels, per_cell, int(outputs[0].tensor.ty.shape[1])))
    inputs = [graph.constant(ANCHORS, anchors), *(head.tensor for head in outputs)]
    candidates = graph.call(top_k, "rpn.top_k", inputs, sizes, tensor_type([levels, k, CANDIDATE_WIDTH]))

    per_level = [followed(config.rpn_level_post_nms_top_n)] if config.rpn_level_post_nms_top_n else []
    nms = Nms(boxes.Proposals(), config.rpn_nms_threshold, levels, config.inclusive_boxes, limit_lists=bool(per_level))
    most = tirx.min(request.max_proposals, k * levels)
    results = [tensor_type([most, 5]), tensor_type([2]), tensor_type([1], "int64")]
    rois, cutoff, found = graph.call(nms, "rpn.nms", [candidates], [request.max_proposals, *per_level], results)
    usual = min(config.rpn_post_nms_top_n, config.rpn_pre_nms_top_n * levels)
    count = graph.counted_size("proposals", found, usual, most)
    return Proposed(graph.first_rows(rois, count), count, cutoff)
