"""The convolutional mask head.

mask.conv{i}, mask.upsample   upsample is a 2x2 transposed convolution, (in, out, 2, 2)
mask.logits               a row per class, without the background; one in all if classes share a mask
"""

from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.pooler import Pooler
from tvm_mrcnn.spec.table import Table

MASKS = "probabilities"  # the output that is pasted


@dataclass(frozen=True)
class MaskHead:
    pooler: Pooler
    convs: tuple[Layer, ...]
    upsample: Layer = Layer("mask.upsample", Role.FLOAT)
    logits: Layer = Layer("mask.logits", Role.PREDICTOR)
    summary, outputs = "", (MASKS,)

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig) -> "MaskHead | None":
        return cls(Pooler.found(shapes, config, "mask"), shapes.series("mask.conv")) if shapes.has(r"mask\.") else None

    def enter(self, table: Table, width: int, classes: int) -> None:
        self.pooler.enter(table, width)
        channels = table.transposed(self.upsample, table.chain(self.convs, width, 3), 2)
        table.by_class(self.logits, (channels, 1, 1), classes)
