"""The table of a detector's parameters. Each part enters its layers, and each is checked against its neighbours."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.layer import Layer, Shape, Shapes


@dataclass(frozen=True)
class Entry:
    """What a checkpoint must hold for a layer besides its weight."""

    # needed: a bias or a norm. norm: a norm. optional: zeros stand in. none: the weight is an array by itself.
    bias: Literal["needed", "norm", "optional", "none"] = "needed"
    output_axis: int = 0  # of the weight. A transposed convolution has 1
    class_rows: int = 0  # given where each class has so many outputs, and some families predict the background's too


_PLAIN = Entry()


class Table:
    """Channel counts pass from layer to layer. After a missing or malformed one they are 0, which fits all."""

    def __init__(
        self, shapes: Shapes, config: ModelConfig, origin: Callable[[str], str] = str, background: int = 0
    ) -> None:
        """`origin` names a layer in a problem. `background` is 1 while outputs by class still have a row for it."""
        self.shapes, self.config, self.origin, self.background = shapes, config, origin, background
        self.entries: dict[str, Entry] = {}
        self.problems: list[str] = []

    def report(self, name: str, wanted: str) -> None:
        self.problems.append(f"{self.origin(name)}.weight has the shape {self.shapes[name]}; expected {wanted}.")

    def array(self, name: str, *options: Shape, entry: Entry = _PLAIN, why: str = "") -> Shape:
        """Enters a weight of one of these shapes, in which 0 is any length. Returns the shape to go on with."""
        self.entries[name], shape, rank = entry, self.shapes[name], len(options[0])
        if len(shape) != rank or 0 in shape:
            if name in self.shapes.names:
                self.report(name, f"{rank} axes, none of them empty")
            return (0,) * rank
        wanted = [tuple(side or given for side, given in zip(option, shape, strict=True)) for option in options]
        if shape not in wanted:
            self.report(name, " or ".join(map(str, dict.fromkeys(wanted))) + why)
        return shape if shape in wanted else wanted[0]

    def layer(
        self, layer: Layer, inputs: int, kernel: int = 0, outputs: int = 0, why: str = "", entry: Entry = _PLAIN
    ) -> int:
        """Enters a convolution, or with no kernel a fully connected layer. Returns its output channels."""
        rows = self.array(layer.name, (outputs, inputs, *[kernel] * (2 if kernel else 0)), entry=entry, why=why)[0]
        if layer.norm:
            self.array(layer.norm.name, (rows,))
            if self.config.norm == "group" and rows % self.config.norm_groups:
                self.report(layer.norm.name, f"a multiple of norm_groups, which is {self.config.norm_groups}")
        return rows

    def chain(self, layers: Sequence[Layer], channels: int, kernel: int = 0) -> int:
        for layer in layers:
            channels = self.layer(layer, channels, kernel)
        return channels

    def flattening(self, layers: Sequence[Layer], channels: int, side: int, setting: str) -> int:
        """Fully connected layers, of which the first reads a map as (channel, row, column)."""
        first = self.layer(layers[0], channels * side * side, why=f" for {setting} {getattr(self.config, setting)}")
        return self.chain(layers[1:], first)

    def transposed(self, layer: Layer, inputs: int, kernel: int) -> int:
        return self.array(layer.name, (inputs, 0, kernel, kernel), entry=Entry(output_axis=1))[1]

    def by_class(self, layer: Layer, rest: Shape, classes: int, rows: int = 1) -> None:
        """Enters a layer with `rows` outputs for each class, or with one such set that the classes share."""
        options = [(rows * (count + self.background) * (classes > 0), *rest) for count in (classes, 1)]
        self.array(layer.name, *options, entry=Entry(class_rows=rows), why=f" for {classes} class(es)")

    def offsets(self, layer: Layer, inputs: int, kernel: int) -> None:
        per_group = (3 if self.config.deform_modulated else 2) * kernel * kernel
        groups, rest = divmod(self.layer(layer, inputs, kernel), per_group)
        if rest or inputs % max(groups, 1):
            modulated = json.dumps(self.config.deform_modulated)
            self.report(layer.name, f"{per_group} rows per deformable group, since deform_modulated is {modulated}")
