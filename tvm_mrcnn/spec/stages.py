"""The stages that find boxes: the region proposal network, and one box head or a cascade of them.

rpn.conv{i}, rpn.objectness, rpn.deltas   channel 4a + i of the deltas belongs to anchor a
box.conv{i}, box.fc{i}    a cascade goes on with box1, box2 and so on
box.scores                row 0 is the background
box.deltas                four rows per class, without the background; four in all if classes share a box
shared.{b}.*              a C4 model's last ResNet stage, which runs on each RoI, in the box and the mask head
"""

from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.backbones.resnet import Block, found_stage
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.pooler import Pooler
from tvm_mrcnn.spec.table import Table

# The one array that is no layer's: (levels, anchors, 4), the corners of each level's anchors at cell (0, 0).
ANCHORS = "rpn.anchors"


@dataclass(frozen=True)
class Rpn:
    convs: tuple[Layer, ...]
    width: int  # of the levels
    anchors: int  # per location
    objectness: Layer = Layer("rpn.objectness", Role.PREDICTOR)
    deltas: Layer = Layer("rpn.deltas", Role.PREDICTOR)

    @classmethod
    def found(cls, shapes: Shapes) -> "Rpn":
        convs = shapes.series("rpn.conv")
        first = shapes[convs[0].name if convs else cls.objectness.name]
        return cls(convs, (*first, 0, 0)[1], (*shapes[cls.objectness.name], 0)[0])

    def enter(self, table: Table) -> None:
        channels = table.chain(self.convs or [Layer("rpn.conv0")], self.width, 3)
        anchors = table.layer(self.objectness, channels, 1)
        table.layer(self.deltas, channels, 1, 4 * anchors, f" for the {anchors} rows of the objectness layer")


def shared_blocks(shapes: Shapes) -> tuple[Block, ...]:
    return found_stage(shapes, "shared", 2) if shapes.has(r"shared\.") else ()


def enter_blocks(table: Table, blocks: tuple[Block, ...], channels: int) -> int:
    for block in blocks:
        channels = block.enter(table, channels)
    return channels


@dataclass(frozen=True)
class BoxStage:
    name: str
    pooler: Pooler
    blocks: tuple[Block, ...]  # their output is averaged over the RoI, in place of fully connected layers
    convs: tuple[Layer, ...]
    fcs: tuple[Layer, ...]
    scores: Layer
    deltas: Layer
    classes: int
    shared_box: bool
    delta_weights: tuple[float, ...]

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig) -> tuple["BoxStage", ...]:
        pooler, weights, stages = Pooler.found(shapes, config, "box"), config.box_delta_weights, []
        for index in range(max(1, shapes.count(r"box(\d+)\."))):
            name = numbered("box", index)
            scores, deltas = (Layer(f"{name}.{part}", Role.PREDICTOR) for part in ("scores", "deltas"))
            hidden = shared_blocks(shapes), shapes.series(f"{name}.conv"), shapes.series(f"{name}.fc")
            classes, shared_box = (*shapes[scores.name], 0)[0] - 1, shapes[deltas.name][:1] == (4,)
            weights = (config.box_delta_weights, *config.cascade_delta_weights, *[weights] * index)[index]
            stages.append(cls(name, pooler, *hidden, scores, deltas, classes, shared_box, weights))
        return tuple(stages)

    def enter(self, table: Table, width: int, classes: int) -> None:
        self.pooler.enter(table, width)
        channels = table.chain(self.convs, enter_blocks(table, self.blocks, width), 3)
        if not self.blocks:
            fcs = self.fcs or [Layer(f"{self.name}.fc0")]
            channels = table.flattening(fcs, channels, self.pooler.size, self.pooler.setting)
        if table.layer(self.scores, channels, 0, (classes + 1) * (classes > 0)) == 1:
            table.report(self.scores.name, "a row for the background and one per class")
        table.by_class(self.deltas, (channels,), max(classes, 0), 4)


def numbered(head: str, index: int) -> str:
    """The name of a cascade's head."""
    return f"{head}{index or ''}"
