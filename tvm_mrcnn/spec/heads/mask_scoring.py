"""Mask scoring (Huang et al. 2019), which multiplies each score by the IoU that it predicts for the mask.

mask_score.conv{i}        the first reads the pooled features and then the mask; the last has stride 2
mask_score.fc{i}, mask_score.ious   a row per class
"""

from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.heads.masks import MASKS
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.pooler import Pooler
from tvm_mrcnn.spec.table import Table


@dataclass(frozen=True)
class MaskScoring:
    pooler: Pooler
    convs: tuple[Layer, ...]
    fcs: tuple[Layer, ...]
    ious: Layer = Layer("mask_score.ious", Role.PREDICTOR)
    summary, inputs, outputs = "mask scoring", (MASKS,), ()

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig) -> "MaskScoring | None":
        if not (shapes.has(r"mask_score\.") and shapes.has(r"mask\.")) or shapes.has(r"shared\."):
            return None
        convs, fcs = (shapes.series(stem) or (Layer(f"{stem}0"),) for stem in ("mask_score.conv", "mask_score.fc"))
        return cls(Pooler.found(shapes, config, "mask"), convs, fcs)

    def enter(self, table: Table, width: int, classes: int) -> None:
        channels = table.chain(self.convs, width + (width > 0), 3)
        channels = table.flattening(self.fcs, channels, (self.pooler.size + 1) // 2, self.pooler.setting)
        table.layer(self.ious, channels, 0, classes)
