"""The semantic branch of a hybrid task cascade: one map, which is added to what every head pools.

semantic.lateral{l}, semantic.conv{i}, semantic.embedding   a lateral reads its level, resized to the second
"""

from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.pooler import Pooler
from tvm_mrcnn.spec.table import Table


@dataclass(frozen=True)
class Semantics:
    laterals: tuple[Layer, ...]
    convs: tuple[Layer, ...]
    embedding: Layer
    pooler: Pooler
    level = 1

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig, levels: int) -> "Semantics | None":
        if not shapes.has(r"semantic\.") or levels <= cls.level:
            return None
        laterals = tuple(shapes.layer(f"semantic.lateral{level}", Role.FLOAT) for level in range(levels))
        pooler = Pooler("semantic", config.mask_pool_size, config.mask_sampling_ratio, config.mask_pool_aligned)
        return cls(laterals, shapes.series("semantic.conv"), shapes.layer("semantic.embedding", Role.FLOAT), pooler)

    def enter(self, table: Table, width: int) -> None:
        for layer in self.laterals:
            table.layer(layer, width, 1, width)
        table.layer(self.embedding, table.chain(self.convs, width, 3), 1, width)
        if self.pooler.size % table.config.box_pool_size:
            table.problems.append("With a semantic branch, mask_pool_size must be a multiple of box_pool_size.")
