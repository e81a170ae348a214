"""The convolutional mask head, or a cascade's."""

import dataclasses

import numpy as np

from tvm_mrcnn.graph.builder import Tensor, tensor_type
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model import parts
from tvm_mrcnn.model.backbones import resnet
from tvm_mrcnn.model.detections import masked
from tvm_mrcnn.model.pooler import pool
from tvm_mrcnn.ops import cascade, masks
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE
from tvm_mrcnn.spec.heads.masks import MASKS, MaskHead, MaskStage
from tvm_mrcnn.spec.layer import Layer


@parts.head.register
def mask_head(part: MaskHead, scene: parts.Scene, found: parts.Found) -> parts.Found:
    """Each detection's probabilities, for its own class."""
    layers, graph = scene.layers, scene.layers.graph
    graph.stage = "mask head"
    wanted = masked(scene, found)
    stages, last_alone = part.stages, layers.config.cascade_masks == "last"
    if last_alone and not stages[-1].inflow:
        stages = stages[-1:]
    x = pooled = resnet.stage(layers, pool(scene, part.pooler, wanted.rois), part.blocks)
    maps = []
    for stage in stages:
        if stage.inflow:
            x = layers.add(Layer(f"{stage.inflow.name}.sum"), pooled, layers.conv(x, stage.inflow, "relu"))
        else:
            x = pooled
        for layer in stage.convs:
            x = layers.conv(x, layer, "relu")
        if stage is stages[-1] or not last_alone:
            maps.append(_probabilities(layers, stage, x, wanted.labels))
    merged = maps[0] if len(maps) == 1 else graph.compute(cascade.mean_masks, *maps)
    return dataclasses.replace(found, added={**found.added, MASKS: merged})


def _probabilities(layers: Layers, stage: MaskStage, x: Map, labels: Tensor) -> Tensor:
    # A 2x2 transposed convolution of stride 2 is a 1x1 convolution with the four pixels' outputs side by side.
    graph, (weight, bias) = layers.graph, layers.weights(stage.upsample)
    spare = (0, -len(bias) % CHANNEL_MULTIPLE)
    weight = np.pad(weight.transpose(2, 3, 1, 0), ((0, 0), (0, 0), spare, (0, 0))).reshape(-1, x.channels, 1, 1)
    x = layers.conv(x, stage.upsample, "relu", weights=(weight, np.tile(np.pad(bias, spare), 4)))

    weight, bias = layers.weights(stage.logits)
    rows = graph.constant(f"{stage.logits.name}.weight", np.pad(weight.reshape(len(bias), -1), ((0, 0), spare)))
    arguments = (x.tensor, labels, rows, graph.constant(f"{stage.logits.name}.bias", bias))
    op = masks.Predictor(x.channels // 4, len(bias), x.height, layers.config.first_class_id, str(x.tensor.ty.dtype))
    return graph.call(op, stage.logits.name, arguments, [], tensor_type([x.images, 2 * x.height, 2 * x.height]))
