"""The whole model, from the picture's bytes to the masks' bits."""

from collections.abc import Sequence

from tvm import relax

from tvm_mrcnn.graph.builder import Backend, Graph, Program, tensor_type
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model import backbone, box_head, mask_head, rpn
from tvm_mrcnn.model.pooler import pool
from tvm_mrcnn.ops import boxes
from tvm_mrcnn.ops import picture as picture_ops
from tvm_mrcnn.ops.compute import round_up
from tvm_mrcnn.quantization.policy import Reduced
from tvm_mrcnn.spec import ModelSpec


def build(
    spec: ModelSpec, backend: Backend, extra_outputs: Sequence[str] = (), reduced: Reduced | None = None
) -> Program:
    """`main` as docs/artifact-format.md has it, before it gains a workspace.

    Tests name `extra_outputs` to see between the stages: "input", "stages", "pyramid", "rpn", "proposals", "box_head".
    """
    if spec.takes_arrays:
        return spec.imported.program(spec, backend)
    graph, config = Graph(backend), spec.config
    layers, channels = Layers(graph, spec, reduced), len(config.pixel_mean)
    usual = (min(config.min_size, config.max_size), min(config.min_size * 4 // 3, config.max_size))
    old_height, old_width = map(graph.input_size, ("picture_height", "picture_width"), usual)
    limit = graph.input_size("limit", config.max_detections)
    picture = relax.Var("picture", tensor_type((old_height, old_width, channels), "uint8"))
    threshold = relax.Var("score_threshold", tensor_type([1]))

    with graph.function():
        graph.stage = "resize"
        resized = picture_ops.resized_size(config, old_height, old_width)
        height, width = map(graph.derived_size, ("height", "width"), resized, usual)
        border = spec.imported.border if spec.imported else backbone.stem_border(layers)
        pixels = graph.compute(picture_ops.network_input, picture, height, width, config=config, border=border)
        padded = (round_up(side, config.size_divisor) + 2 * border for side in (height, width))

        graph.stage = "backbone"
        if spec.imported:
            stages, pyramid = [], spec.imported.pyramid(layers, Map(pixels, channels, *padded))
        else:
            stages = backbone.resnet(layers, Map(pixels, channels, *padded))
            graph.stage = "fpn"
            pyramid = backbone.fpn(layers, stages)
        graph.stage = "rpn"
        rpn_outputs = rpn.heads(layers, pyramid)
        graph.stage = "proposals"
        proposals = rpn.proposals(layers, rpn_outputs, pyramid.strides, height, width)
        graph.stage = "box head"
        head = box_head.predict(layers, pool(layers, "box", pyramid, proposals))
        graph.stage = "detections"
        found = box_head.detections(layers, head, proposals, threshold, limit, height, width)
        sizes = (height, width, old_height, old_width)
        corners = graph.compute(boxes.original_boxes, found.rois.tensor, *sizes, clip=config.clip_output)
        outputs = [corners, found.scores, found.labels]

        if layers.has("mask.logits"):
            graph.stage = "mask head"
            probabilities = mask_head.predict(layers, pool(layers, "mask", pyramid, found.rois), found.labels)
            graph.stage = "paste"
            outputs += [probabilities, *mask_head.paste(layers, probabilities, corners, old_height, old_width)]

        maps = {"stages": stages, "pyramid": pyramid.maps, "rpn": rpn_outputs, "box_head": [head]}
        between = {name: [x.tensor for x in group] for name, group in maps.items()}
        between |= {"input": [pixels], "proposals": [proposals.tensor]}
        outputs += [tensor for name in extra_outputs for tensor in between[name]]
        graph.finish([picture, threshold, relax.Var("max_detections", relax.ShapeType([limit]))], outputs)
    return graph.program()
