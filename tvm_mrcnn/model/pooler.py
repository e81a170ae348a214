"""Pooling a head's input from the pyramid: RoIAlign, or deformable pooling with its learned branches."""

import dataclasses

from tvm_mrcnn.graph.builder import Tensor, tensor_type
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model.parts import Rois, Scene
from tvm_mrcnn.ops import level_routing
from tvm_mrcnn.ops.conv import Activation
from tvm_mrcnn.ops.roi_pool import Levels, RoiPool
from tvm_mrcnn.spec.layer import Layer
from tvm_mrcnn.spec.pooler import Branches, Pooler


def pool(scene: Scene, pooler: Pooler, rois: Rois) -> Map:
    x = _pool(scene, pooler, rois)
    if scene.added is None:
        return x
    added = scene.layers.average(_pool(scene, scene.added, rois), scene.added.size // pooler.size)
    return scene.layers.add(Layer(f"{pooler.head}.pool.sum"), x, added)


def _pool(scene: Scene, pooler: Pooler, rois: Rois) -> Map:
    layers, config, graph, side = scene.layers, scene.layers.config, scene.layers.graph, pooler.size
    maps, scales, bounds = scene.pyramid.pooled_by(pooler.head, config.roi_level_bounds)
    levels = Levels(bounds, config.inclusive_boxes)
    sampling, dtype = (pooler.sampling_ratio, pooler.aligned), str(maps[0].tensor.ty.dtype)
    plain = RoiPool(maps[0].channels, (side, side), scales, *sampling, levels=levels, dtype=dtype)

    def run(op: RoiPool, at: Rois, learned: list[Tensor]) -> Map:
        sizes = [1, *(extent for level in maps for extent in (level.height, level.width))]
        result = tensor_type((at.count * side * side, op.stored_channels), op.dtype)
        inputs = [*(level.tensor for level in maps), at.tensor, *learned]
        tensor = graph.call(op, f"{pooler.head}.pool", inputs, sizes, result)
        return Map(tensor, op.channels, side, side, at.count, maps[0].storage)

    if not pooler.branches:
        return run(plain, rois, [])
    if not pooler.per_level:
        learned = _learned(layers, pooler.branches[0], run(plain, rois, []))
    else:
        route, parts = graph.compute(level_routing.routes, rois.tensor, levels=levels), []
        for level, branches in enumerate(pooler.branches):
            found = graph.compute(level_routing.count_on_level, route, level=level)
            usual = graph.sizes.estimate(rois.count) // len(maps)
            count = graph.counted_size(f"{pooler.head}_rois{level}", found, usual, rois.count)
            own = graph.compute(level_routing.rois_on_level, rois.tensor, route, count, level=level)
            parts.append(_learned(layers, branches, run(plain, Rois(own, count), [])))
        learned = [graph.compute(level_routing.merge_levels, route, *branch) for branch in zip(*parts, strict=True)]
    return run(dataclasses.replace(plain, gamma=pooler.gamma, modulated=len(learned) == 2), rois, learned)


def _learned(layers: Layers, branches: Branches, pooled: Map) -> list[Tensor]:
    """The offsets, and the modulation if the model has it."""

    def through(chain: tuple[Layer, ...], activation: Activation) -> Tensor:
        x = pooled
        for hidden in chain[:-1]:
            x = layers.dense(x, hidden, "relu")
        return layers.dense(x, chain[-1], activation).tensor

    return [through(branches.offset, "none"), *([through(branches.mask, "sigmoid")] if branches.mask else [])]
