"""Pasting the masks into the original image."""

from tvm_mrcnn.graph.builder import Tensor, tensor_type
from tvm_mrcnn.model.parts import Scene
from tvm_mrcnn.ops import masks


def paste(scene: Scene, probabilities: Tensor, boxes: Tensor) -> dict[str, Tensor]:
    """The outputs `windows` and `bits`."""
    graph, request, count = scene.layers.graph, scene.request, probabilities.ty.shape[0]
    sides, boxes = (request.old_height, request.old_width), graph.first_rows(boxes, count)
    op = masks.Paste(int(probabilities.ty.shape[1]), scene.layers.config.mask_paste)
    results = [tensor_type([count, 4], "int32"), tensor_type([count], "int64"), tensor_type([1], "int64")]
    windows, offsets, counted = graph.call(masks.Windows(op), "windows", [boxes], sides, results)
    total = graph.counted_size("mask_bytes", counted, 1 << 18, None)
    inputs = [probabilities, boxes, windows, offsets, request.thresholds]
    return {"windows": windows, "bits": graph.call(op, "paste", inputs, sides, tensor_type([total], "uint8"))}
