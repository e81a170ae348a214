"""How a head's input is pooled from the levels: RoIAlign, or deformable pooling with its learned branches.

{head}.pool{l}.offset{0,1,2}   the offset branch of level l, from 0. `pool` with no level serves every level
{head}.pool{l}.mask{0,1}       its modulation branch
"""

import re
from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.table import Table


@dataclass(frozen=True)
class Branches:
    offset: tuple[Layer, ...]
    mask: tuple[Layer, ...]  # empty without modulation


@dataclass(frozen=True)
class Pooler:
    head: str  # how the names of its settings begin: "box", "mask" or "keypoint"
    size: int
    sampling_ratio: int
    aligned: bool
    gamma: float = 0.0
    branches: tuple[Branches, ...] = ()
    per_level: bool = False  # each level has its own branches

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig, head: str) -> "Pooler":
        def chain(stem: str, length: int) -> tuple[Layer, ...]:
            return tuple(Layer(f"{stem}{i}", Role.SAMPLING if i == length - 1 else Role.HIDDEN) for i in range(length))

        own, settings = (
            re.escape(f"{head}.pool"),
            (f"{head}_{x}" for x in ("pool_size", "sampling_ratio", "pool_aligned")),
        )
        size, ratio, aligned = (getattr(config, name) for name in settings)
        per_level, modulated = not shapes.has(rf"{own}\."), shapes.has(rf"{own}\d*\.mask")
        pools = (
            [f"{head}.pool{level}" for level in range(shapes.count(rf"{own}(\d+)"))] if per_level else [f"{head}.pool"]
        )
        branches = tuple(Branches(chain(f"{pool}.offset", 3), chain(f"{pool}.mask", 2 * modulated)) for pool in pools)
        gamma = getattr(config, f"{head}_pool_gamma") if branches else 0.0
        return cls(head, size, ratio, aligned, gamma, branches, per_level and bool(branches))

    @property
    def setting(self) -> str:
        return f"{self.head}_pool_size"

    def enter(self, table: Table, width: int) -> None:
        for branches in self.branches:
            for layers, per_bin in ((branches.offset, 2), (branches.mask, 1)):
                if layers:
                    channels = table.flattening(layers[:-1], width, self.size, self.setting)
                    table.layer(layers[-1], channels, 0, per_bin * self.size**2, f" for {self.setting} {self.size}")
        levels = len(table.config.roi_level_bounds) + 1
        if self.per_level and len(self.branches) != levels:
            table.problems.append(
                f"The {self.head} head has deformable pooling layers for {len(self.branches)} levels, but "
                f"roi_level_bounds has values for {levels}. Either some layers are missing, or it needs "
                f"{len(self.branches) - 1} values."
            )
