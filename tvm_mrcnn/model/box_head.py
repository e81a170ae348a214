"""The box head, or a cascade of them: each RoI's class logits and deltas."""

import itertools
from collections.abc import Sequence

import numpy as np

from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.model.backbones import resnet
from tvm_mrcnn.model.parts import Rois, Scene
from tvm_mrcnn.model.pooler import pool
from tvm_mrcnn.ops import cascade as ops
from tvm_mrcnn.spec.layer import Layer, Role
from tvm_mrcnn.spec.stages import BoxStage

_WIDEST_PANEL = 64  # the predictor's odd width is padded to this, so that it gets the widest register tile


def cascade(scene: Scene, stages: Sequence[BoxStage], rois: Rois) -> tuple[Map, Rois]:
    """The RoIs of the last stage, and before them its deltas with the class logits of all the stages merged."""
    graph, config, sides = scene.layers.graph, scene.layers.config, (scene.request.height, scene.request.width)
    heads = [_predict(scene, stages[0], rois)]
    for earlier, stage in itertools.pairwise(stages):
        coding = {"classes": earlier.classes, "shared_box": earlier.shared_box, "weights": earlier.delta_weights}
        rois = Rois(
            graph.compute(ops.refined_rois, heads[-1].tensor, rois.tensor, *sides, **coding, config=config), rois.count
        )
        heads.append(_predict(scene, stage, rois))
    if len(heads) == 1:
        return heads[0], rois
    merging = {"classes": stages[0].classes, "probabilities": config.cascade_scores == "probabilities"}
    return heads[-1].holding(graph.compute(ops.merged_heads, *(head.tensor for head in heads), **merging)), rois


def _predict(scene: Scene, stage: BoxStage, rois: Rois) -> Map:
    """Each RoI's class logits, followed by its deltas."""
    layers, x = scene.layers, pool(scene, stage.pooler, rois)
    if stage.blocks:
        x = resnet.stage(layers, x, stage.blocks)
        x = layers.average(x, x.height)
    for layer in stage.convs:
        x = layers.conv(x, layer, "relu")
    for layer in stage.fcs:
        x = layers.dense(x, layer, "relu")
    weight, bias = layers.weights(stage.scores, stage.deltas)
    spare = (0, -len(bias) % _WIDEST_PANEL if len(bias) > _WIDEST_PANEL else 0)
    weights = np.pad(weight, (spare, (0, 0))), np.pad(bias, spare)
    return layers.dense(x, Layer(f"{stage.name}.predictor", Role.PREDICTOR), weights=weights)
