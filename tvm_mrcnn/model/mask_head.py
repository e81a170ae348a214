"""The mask head, and pasting its output."""

import numpy as np

from tvm_mrcnn.graph.builder import Tensor, tensor_type
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.ops import masks
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr


def predict(layers: Layers, x: Map, labels: Tensor) -> Tensor:
    """Each detection's probabilities, for its own class."""
    graph = layers.graph
    for name in layers.numbered("mask.conv{}"):
        x = layers.conv(x, name, "relu")

    # A 2x2 transposed convolution of stride 2 is a 1x1 convolution with the four pixels' outputs side by side.
    weight, bias = layers.weights("mask.upsample")
    spare = (0, -len(bias) % CHANNEL_MULTIPLE)
    weight = np.pad(weight.transpose(2, 3, 1, 0), ((0, 0), (0, 0), spare, (0, 0))).reshape(-1, x.channels, 1, 1)
    x = layers.conv(
        x,
        "mask.upsample",
        "relu",
        weights=(weight, np.tile(np.pad(bias, spare), 4)),
        float32=layers.reduced is not None,
    )

    weight, bias = layers.weights("mask.logits")
    rows = graph.constant("mask.logits.weight", np.pad(weight.reshape(len(bias), -1), ((0, 0), spare)))
    arguments = (x.tensor, labels, rows, graph.constant("mask.logits.bias", bias))
    return graph.compute(masks.probabilities, *arguments, pooled=x.height, first_label=layers.config.first_class_id)


def paste(layers: Layers, probabilities: Tensor, boxes: Tensor, height: Expr, width: Expr) -> tuple[Tensor, Tensor]:
    """The masks' windows and bits, in the original picture."""
    graph, config = layers.graph, layers.config
    op = masks.Paste(2 * config.mask_pool_size, config.mask_paste, config.mask_threshold)
    windows = graph.compute(masks.windows, boxes, height, width, paste=op)
    offsets = graph.compute(masks.offsets, windows)
    total = graph.counted_size("mask_bytes", graph.compute(masks.last_offset, offsets), 1 << 18, None)
    inputs = [probabilities, boxes, windows, offsets]
    return windows, graph.call(op, "paste", inputs, [height, width], tensor_type([total], "uint8"))
