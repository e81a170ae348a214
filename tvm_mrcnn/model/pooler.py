"""Pooling a head's input from the pyramid: RoIAlign, or deformable pooling with its learned branches."""

import dataclasses

from tvm_mrcnn.graph.builder import Tensor, tensor_type
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model.backbone import Pyramid
from tvm_mrcnn.model.rpn import Rois
from tvm_mrcnn.ops import level_routing
from tvm_mrcnn.ops.conv import Activation
from tvm_mrcnn.ops.roi_pool import Levels, RoiPool


def pool(layers: Layers, head: str, pyramid: Pyramid, rois: Rois) -> Map:
    """`head` is "box" or "mask"."""
    config, graph = layers.config, layers.graph
    side, ratio, aligned, gamma = (
        getattr(config, f"{head}_{name}") for name in ("pool_size", "sampling_ratio", "pool_aligned", "pool_gamma")
    )
    maps, scales, bounds = pyramid.pooled_by(head, config.roi_level_bounds)
    levels = Levels(bounds, config.inclusive_boxes)
    plain = RoiPool(
        maps[0].channels, (side, side), scales, ratio, aligned, levels=levels, dtype=str(maps[0].tensor.ty.dtype)
    )

    def run(op: RoiPool, at: Rois, learned: list[Tensor]) -> Map:
        sizes = [1, *(extent for level in maps for extent in (level.height, level.width))]
        result = tensor_type((at.count * side * side, op.stored_channels), op.dtype)
        tensor = graph.call(op, f"{head}.pool", [*(level.tensor for level in maps), at.tensor, *learned], sizes, result)
        return Map(tensor, op.channels, side, side, at.count, maps[0].storage)

    if layers.has(f"{head}.pool.offset0"):
        learned = _branches(layers, f"{head}.pool", run(plain, rois, []))
    elif layers.has(f"{head}.pool0.offset0"):
        route, parts = graph.compute(level_routing.routes, rois.tensor, levels=levels), []
        for level in range(len(maps)):
            found = graph.compute(level_routing.count_on_level, route, level=level)
            usual = graph.sizes.estimate(rois.count) // len(maps)
            count = graph.counted_size(f"{head}_rois{level}", found, usual, rois.count)
            own = graph.compute(level_routing.rois_on_level, rois.tensor, route, count, level=level)
            parts.append(_branches(layers, f"{head}.pool{level}", run(plain, Rois(own, count), [])))
        learned = [graph.compute(level_routing.merge_levels, route, *branch) for branch in zip(*parts, strict=True)]
    else:
        return run(plain, rois, [])
    return run(dataclasses.replace(plain, gamma=gamma, modulated=len(learned) == 2), rois, learned)


def _branches(layers: Layers, name: str, pooled: Map) -> list[Tensor]:
    """The offsets, and the modulation if the model has it."""
    outputs = []
    activations: dict[str, Activation] = {"offset": "none", "mask": "sigmoid"}
    for branch, activation in activations.items():
        if names := layers.numbered(f"{name}.{branch}{{}}"):
            x = pooled
            for hidden in names[:-1]:
                x = layers.dense(x, hidden, "relu")
            outputs.append(layers.dense(x, names[-1], activation, float32=True).tensor)
    return outputs
