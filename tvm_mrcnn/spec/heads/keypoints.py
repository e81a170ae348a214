"""The keypoint head.

keypoint.conv{i}, keypoint.logits   the last is a 4x4 transposed convolution of stride 2, (in, keypoints, 4, 4)
"""

from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.pooler import Pooler
from tvm_mrcnn.spec.table import Table

KEYPOINTS = "keypoints"


@dataclass(frozen=True)
class KeypointHead:
    pooler: Pooler
    convs: tuple[Layer, ...]
    logits: Layer = Layer("keypoint.logits", Role.PREDICTOR)
    summary, inputs, outputs = "keypoints", (), (KEYPOINTS,)

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig) -> "KeypointHead | None":
        if not shapes.has(r"keypoint\.(conv|logits)"):
            return None
        size, ratio, aligned = config.keypoint_pool_size, config.keypoint_sampling_ratio, config.keypoint_pool_aligned
        return cls(Pooler("keypoint", size, ratio, aligned), shapes.series("keypoint.conv"))

    def enter(self, table: Table, width: int, classes: int) -> None:
        table.transposed(self.logits, table.chain(self.convs, width, 3), 4)
