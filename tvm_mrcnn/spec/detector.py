"""A detector's parts, and the one place that finds them from the names of its layers."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.backbones.convnext import ConvNeXt
from tvm_mrcnn.spec.backbones.resnet import ResNet
from tvm_mrcnn.spec.backbones.swin import Swin
from tvm_mrcnn.spec.backbones.vit import Vit
from tvm_mrcnn.spec.heads.keypoints import KeypointHead
from tvm_mrcnn.spec.heads.mask_scoring import MaskScoring
from tvm_mrcnn.spec.heads.masks import MASKS, MaskHead
from tvm_mrcnn.spec.heads.point_rend import PointRend
from tvm_mrcnn.spec.layer import Shapes
from tvm_mrcnn.spec.necks.direct import Direct
from tvm_mrcnn.spec.necks.fpn import Fpn
from tvm_mrcnn.spec.necks.simple import SimplePyramid
from tvm_mrcnn.spec.parts import Backbone, Head, Neck
from tvm_mrcnn.spec.semantics import Semantics
from tvm_mrcnn.spec.stages import BoxStage, Rpn
from tvm_mrcnn.spec.table import Table

# Each gives its part, or None if the layers hold none. The first backbone and neck count, and all heads, in order.
_BACKBONES: list[Callable[[Shapes, ModelConfig], Backbone | None]] = [
    Swin.found,
    ConvNeXt.found,
    Vit.found,
    ResNet.found,
]
_NECKS: list[Callable[[Shapes, ModelConfig, Backbone], Neck | None]] = [Fpn.found, SimplePyramid.found]
_HEADS: list[Callable[[Shapes, ModelConfig], Head | None]] = [
    MaskHead.found,
    PointRend.found,
    MaskScoring.found,
    KeypointHead.found,
]


@dataclass(frozen=True)
class Detector:
    backbone: Backbone
    neck: Neck
    rpn: Rpn
    stages: tuple[BoxStage, ...]
    heads: tuple[Head, ...]
    semantics: Semantics | None = None

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig, imported: Backbone | None = None) -> "Detector":
        """The detector that these layers are part of. Its table tells which are missing, surplus or do not fit."""
        backbone = imported or next(filter(None, (find(shapes, config) for find in _BACKBONES)))
        necks = () if imported else filter(None, (find(shapes, config, backbone) for find in _NECKS))
        neck = next(iter(necks), Direct(backbone.strides if imported else backbone.strides[-1:]))
        heads = tuple(filter(None, (find(shapes, config) for find in _HEADS)))
        semantics = Semantics.found(shapes, config, len(neck.strides))
        return cls(backbone, neck, Rpn.found(shapes), BoxStage.found(shapes, config), heads, semantics)

    @property
    def classes(self) -> int:
        return self.stages[0].classes

    @property
    def has_masks(self) -> bool:
        return any(MASKS in head.outputs for head in self.heads)

    @property
    def summary(self) -> str:
        kind = f"{'Cascade ' * (len(self.stages) > 1)}{'Mask' if self.has_masks else 'Faster'} R-CNN"
        pooling = "deformable RoI pooling" * bool(self.stages[0].pooler.branches)
        parts = [
            self.neck.summary,
            pooling,
            "a semantic branch" * bool(self.semantics),
            *(head.summary for head in self.heads),
        ]
        return ", ".join([f"{kind} on {self.backbone.summary}", *filter(None, parts)])

    def enter(self, table: Table) -> Table:
        self.neck.enter(table, self.backbone.enter(table), self.rpn.width)
        self.rpn.enter(table)
        if self.semantics:
            self.semantics.enter(table, self.rpn.width)
        for stage in self.stages:
            stage.enter(table, self.rpn.width, self.classes)
        for head in self.heads:
            head.enter(table, self.rpn.width, max(self.classes, 0))
        return table
