"""The convolutional mask head, or one for each stage of a cascade: mask, mask1, mask2 and so on.

mask.conv{i}, mask.upsample   upsample is a 2x2 transposed convolution, (in, out, 2, 2)
mask.logits               a row per class, without the background; one in all if classes share a mask
mask{n}.inflow            in a hybrid task cascade: a 1x1 layer from the previous head's features to this one's input
"""

from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.backbones.resnet import Block
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.pooler import Pooler
from tvm_mrcnn.spec.stages import enter_blocks, numbered, shared_blocks
from tvm_mrcnn.spec.table import Table

MASKS = "probabilities"  # the output that is pasted


@dataclass(frozen=True)
class MaskStage:
    inflow: Layer | None
    convs: tuple[Layer, ...]
    upsample: Layer
    logits: Layer


@dataclass(frozen=True)
class MaskHead:
    pooler: Pooler
    blocks: tuple[Block, ...]  # the box head's, in a C4 model
    stages: tuple[MaskStage, ...]
    summary, inputs, outputs = "", (), (MASKS,)

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig) -> "MaskHead | None":
        stages = []
        for index in range(max(shapes.has(r"mask\."), shapes.count(r"mask(\d+)\."))):
            name = numbered("mask", index)
            inflow = shapes.layer(f"{name}.inflow", Role.FLOAT) if index and shapes[f"{name}.inflow"] else None
            ends = Layer(f"{name}.upsample", Role.FLOAT), Layer(f"{name}.logits", Role.PREDICTOR)
            stages.append(MaskStage(inflow, shapes.series(f"{name}.conv"), *ends))
        return cls(Pooler.found(shapes, config, "mask"), shared_blocks(shapes), tuple(stages)) if stages else None

    def enter(self, table: Table, width: int, classes: int) -> None:
        self.pooler.enter(table, width)
        channels = width = enter_blocks(table, self.blocks, width)
        for stage in self.stages:
            if stage.inflow:
                table.layer(stage.inflow, channels, 1, width)
            channels = table.chain(stage.convs, width, 3)
            table.by_class(stage.logits, (table.transposed(stage.upsample, channels, 2), 1, 1), classes)
