"""The whole model, from the image's bytes to the masks' bits."""

from collections.abc import Sequence

from tvm_mrcnn.graph.builder import Graph, Kernels, Program
from tvm_mrcnn.graph.layers import Layers
from tvm_mrcnn.graph.precision import Precision
from tvm_mrcnn.model import box_head, detections, parts, rpn
from tvm_mrcnn.model.paste import paste
from tvm_mrcnn.model.request import Request
from tvm_mrcnn.model.semantics import with_semantics
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.heads.masks import MASKS


def build(
    spec: ModelSpec, kernels: Kernels, extra_outputs: Sequence[str] = (), precision: Precision | None = None
) -> Program:
    """`main` as docs/artifact-format.md has it, before it gains a workspace.

    Tests name `extra_outputs` to see between the stages: "input", "stages", "pyramid", "rpn", "proposals", "box_head".
    """
    graph, detector = Graph(kernels), spec.detector
    layers = Layers(graph, spec.config, spec.weights, precision)
    every_mask = any(MASKS in head.inputs for head in detector.heads)
    with graph.function():
        graph.stage = "resize"
        request = Request(graph, spec.config, detector.stages[-1].classes)
        image = request.image(detector.backbone.border)
        graph.stage = "backbone"
        stages = parts.backbone(detector.backbone, layers, image)
        graph.stage = "fpn"
        scene = parts.Scene(layers, request, parts.neck(detector.neck, layers, stages), every_mask=every_mask)
        graph.stage = "rpn"
        rpn_outputs = rpn.heads(scene, detector.rpn)
        graph.stage = "proposals"
        proposals = rpn.proposals(scene, rpn_outputs)
        scene = with_semantics(scene, detector.semantics) if detector.semantics else scene
        graph.stage = "box head"
        head, refined = box_head.cascade(scene, detector.stages, proposals)
        graph.stage = "detections"
        found = detections.detections(scene, detector.stages[-1], head.tensor, refined)
        for part in detector.heads:
            found = parts.head(part, scene, found)
        graph.stage = "paste"
        boxes = detections.original_boxes(scene, found)
        outputs = {"boxes": boxes, "scores": found.scores, "class_ids": found.labels, **found.added}
        if MASKS in outputs:
            if every_mask:
                outputs[MASKS] = graph.first_rows(outputs[MASKS], request.masked(found.rois.count))
            outputs |= paste(scene, outputs[MASKS], boxes)
        outputs["proposal_cutoff"] = proposals.cutoff

        maps = {"stages": stages.maps, "pyramid": scene.pyramid.maps, "rpn": rpn_outputs, "box_head": [head]}
        between = {name: [x.tensor for x in group] for name, group in maps.items()}
        between |= {"input": [image.tensor], "proposals": [proposals.tensor]}
        outputs |= {f"{name}{i}": tensor for name in extra_outputs for i, tensor in enumerate(between[name])}
        graph.finish(request.inputs, outputs)
    return graph.program()
