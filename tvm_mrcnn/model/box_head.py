"""The box head: each RoI's class logits and deltas."""

import numpy as np

from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.model.parts import Rois, Scene
from tvm_mrcnn.model.pooler import pool
from tvm_mrcnn.spec.layer import Layer, Role
from tvm_mrcnn.spec.stages import BoxStage

_WIDEST_PANEL = 64  # the predictor's odd width is padded to this, so that it gets the widest register tile


def predict(scene: Scene, stage: BoxStage, rois: Rois) -> Map:
    """Each RoI's class logits, followed by its deltas."""
    layers, x = scene.layers, pool(scene, stage.pooler, rois)
    for layer in stage.convs:
        x = layers.conv(x, layer, "relu")
    for layer in stage.fcs:
        x = layers.dense(x, layer, "relu")
    weight, bias = layers.weights(stage.scores, stage.deltas)
    spare = (0, -len(bias) % _WIDEST_PANEL if len(bias) > _WIDEST_PANEL else 0)
    weights = np.pad(weight, (spare, (0, 0))), np.pad(bias, spare)
    return layers.dense(x, Layer(f"{stage.name}.predictor", Role.PREDICTOR), weights=weights)
