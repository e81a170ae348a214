"""Pasting the masks into the original image."""

from tvm_mrcnn.graph.builder import Tensor, tensor_type
from tvm_mrcnn.model.parts import Scene
from tvm_mrcnn.ops import masks


def paste(scene: Scene, probabilities: Tensor, boxes: Tensor) -> dict[str, Tensor]:
    """The outputs `windows` and `bits`."""
    graph, config, sides = scene.layers.graph, scene.layers.config, (scene.request.old_height, scene.request.old_width)
    op = masks.Paste(int(probabilities.ty.shape[1]), config.mask_paste, config.mask_threshold)
    windows = graph.compute(masks.windows, boxes, *sides, paste=op)
    offsets = graph.compute(masks.offsets, windows)
    total = graph.counted_size("mask_bytes", graph.compute(masks.last_offset, offsets), 1 << 18, None)
    inputs = [probabilities, boxes, windows, offsets]
    return {"windows": windows, "bits": graph.call(op, "paste", inputs, sides, tensor_type([total], "uint8"))}
