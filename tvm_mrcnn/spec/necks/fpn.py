"""The feature pyramid network.

fpn.lateral{s}, fpn.output{s}   for each stage s that feeds it. One more level takes every second pixel of the last
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.layer import Layer, Role, Shapes, indices
from tvm_mrcnn.spec.parts import Backbone
from tvm_mrcnn.spec.table import Table


@dataclass(frozen=True)
class Fpn:
    first: int  # the stage that feeds the finest level
    laterals: tuple[Layer, ...]
    outputs: tuple[Layer, ...]
    strides: tuple[int, ...]
    summary = "an FPN"

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig, backbone: Backbone) -> "Fpn | None":
        if not (fed := indices(shapes.names, r"fpn\.(?:lateral|output)(\d+)")):
            return None
        stages = range(min(fed[0], len(backbone.strides) - 1), len(backbone.strides))
        return cls(
            stages[0],
            tuple(shapes.layer(f"fpn.lateral{stage}") for stage in stages),
            tuple(shapes.layer(f"fpn.output{stage}", Role.LEVEL) for stage in stages),
            (*backbone.strides[stages[0] :], 2 * backbone.strides[-1]),
        )

    @property
    def pooled(self) -> int:
        return len(self.outputs)

    def enter(self, table: Table, widths: Sequence[int], width: int) -> None:
        for lateral, output, inputs in zip(self.laterals, self.outputs, widths[self.first :], strict=True):
            table.layer(lateral, inputs, 1, width)
            table.layer(output, width, 3, width)
