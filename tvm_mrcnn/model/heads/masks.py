"""The convolutional mask head."""

import dataclasses

import numpy as np

from tvm_mrcnn.graph.builder import tensor_type
from tvm_mrcnn.model import parts
from tvm_mrcnn.model.detections import masked
from tvm_mrcnn.model.pooler import pool
from tvm_mrcnn.ops import masks
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE
from tvm_mrcnn.spec.heads.masks import MASKS, MaskHead


@parts.head.register
def mask_head(part: MaskHead, scene: parts.Scene, found: parts.Found) -> parts.Found:
    """Each detection's probabilities, for its own class."""
    layers, graph = scene.layers, scene.layers.graph
    graph.stage = "mask head"
    wanted = masked(scene, found)
    x = pool(scene, part.pooler, wanted.rois)
    for layer in part.convs:
        x = layers.conv(x, layer, "relu")

    # A 2x2 transposed convolution of stride 2 is a 1x1 convolution with the four pixels' outputs side by side.
    weight, bias = layers.weights(part.upsample)
    spare = (0, -len(bias) % CHANNEL_MULTIPLE)
    weight = np.pad(weight.transpose(2, 3, 1, 0), ((0, 0), (0, 0), spare, (0, 0))).reshape(-1, x.channels, 1, 1)
    x = layers.conv(x, part.upsample, "relu", weights=(weight, np.tile(np.pad(bias, spare), 4)))

    weight, bias = layers.weights(part.logits)
    rows = graph.constant(f"{part.logits.name}.weight", np.pad(weight.reshape(len(bias), -1), ((0, 0), spare)))
    arguments = (x.tensor, wanted.labels, rows, graph.constant(f"{part.logits.name}.bias", bias))
    op = masks.Predictor(x.channels // 4, len(bias), x.height, layers.config.first_class_id, str(x.tensor.ty.dtype))
    maps = graph.call(op, part.logits.name, arguments, [], tensor_type([wanted.rois.count, 2 * x.height, 2 * x.height]))
    return dataclasses.replace(found, added={**found.added, MASKS: maps})
