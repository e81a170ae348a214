"""PointRend (Kirillov et al. 2020): a coarse mask, which is doubled again and again, and recomputed where uncertain.

coarse.narrow, coarse.shrink   an optional 1x1 convolution, and a 2x2 of stride 2
coarse.fc{i}, coarse.logits    the last gives (class, row, column)
point.fc{i}, point.logits      (out, in, 1). The first reads a point's features, then its coarse logits; so may others
"""

import math
from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.heads.masks import MASKS
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.table import Table


@dataclass(frozen=True)
class PointRend:
    narrow: Layer | None
    coarse_fcs: tuple[Layer, ...]
    point_fcs: tuple[Layer, ...]
    shrink: Layer = Layer("coarse.shrink")
    coarse_logits: Layer = Layer("coarse.logits", Role.PREDICTOR)
    point_logits: Layer = Layer("point.logits", Role.PREDICTOR)
    summary, inputs, outputs = "PointRend", (), (MASKS,)

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig) -> "PointRend | None":
        if not shapes.has(r"coarse\.|point\.") or shapes.has(r"mask\."):
            return None
        fcs = (shapes.series(stem) or (Layer(f"{stem}0"),) for stem in ("coarse.fc", "point.fc"))
        return cls(Layer("coarse.narrow") if shapes["coarse.narrow"] else None, next(fcs), next(fcs))

    def enter(self, table: Table, width: int, classes: int) -> None:
        channels = table.layer(self.shrink, table.layer(self.narrow, width, 1) if self.narrow else width, 2)
        channels = table.flattening(self.coarse_fcs, channels, table.config.mask_pool_size // 2, "mask_pool_size")
        rows = table.layer(self.coarse_logits, channels)
        if classes and classes * math.isqrt(rows // classes) ** 2 != rows:
            table.report(self.coarse_logits.name, f"a square of rows for each of {classes} class(es)")
        widths = [width + classes]
        for layer in self.point_fcs:
            outputs = table.array(layer.name, *((0, inputs, 1) for inputs in widths))[0]
            widths = [outputs + classes, outputs]
        table.array(self.point_logits.name, *((count, inputs, 1) for count in (classes, 1) for inputs in widths))
