"""The two halves of a transformer's block, each of which adds to its input. ConvNeXt has the second.

{block}.norm1, .qkv, .proj    qkv's outputs are (query, key or value; head; channel)
{block}.norm2, .fc1, .fc2     with GELU after fc1

What is added to stays floating-point at every precision, and so do the queries and keys.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.parts import Section
from tvm_mrcnn.spec.table import Entry, Table

BARE, UNBIASED = Entry(bias="none"), Entry(bias="optional")


@dataclass(frozen=True)
class SelfAttention:
    norm: Layer
    qkv: Layer
    attended: Layer  # has no weights
    proj: Layer

    @classmethod
    def named(cls, block: str, section: str) -> "SelfAttention":
        roles = {"norm1": Role.HIDDEN, "qkv": Role.FLOAT, "attended": Role.HIDDEN, "proj": Role.FLOAT}
        return cls(*(Layer(f"{block}.{name}", role, section) for name, role in roles.items()))

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.norm, self.qkv, self.proj

    def enter(self, table: Table, width: int) -> None:
        table.array(self.norm.name, (width,))
        table.layer(self.qkv, width, outputs=3 * width, entry=UNBIASED)
        table.layer(self.proj, width, outputs=width)


@dataclass(frozen=True)
class Mlp:
    norm: Layer
    fc1: Layer
    fc2: Layer

    @classmethod
    def named(cls, block: str, section: str) -> "Mlp":
        roles = {"norm2": Role.HIDDEN, "fc1": Role.HIDDEN, "fc2": Role.FLOAT}
        return cls(*(Layer(f"{block}.{name}", role, section) for name, role in roles.items()))

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.norm, self.fc1, self.fc2

    def enter(self, table: Table, width: int) -> None:
        table.array(self.norm.name, (width,))
        table.layer(self.fc2, table.layer(self.fc1, width), outputs=width)


@dataclass(frozen=True)
class Outlet:
    """The LayerNorm through which a neck reads a stage. A checkpoint may have one that nothing reads."""

    norm: Layer
    read: bool

    @classmethod
    def found(cls, shapes: Shapes, name: str, stage: int, last: bool) -> "Outlet":
        return cls(Layer(f"{name}.out_norm", section=name), last or f"fpn.lateral{stage}" in shapes.names)

    def enter(self, table: Table, width: int) -> None:
        if self.read or self.norm.name in table.shapes.names:
            table.array(self.norm.name, (width,))


def in_sections(layers: Iterable[Layer | None]) -> tuple[Section, ...]:
    present = list(filter(None, layers))
    names = dict.fromkeys(layer.section for layer in present)
    return tuple(Section(name, tuple(layer for layer in present if layer.section == name)) for name in names)


def stem_shape(shapes: Shapes, name: str) -> tuple[int, int]:
    """The channels and the side of the patches that a layer embeds. For a malformed layer, they fit anything."""
    shape = shapes[name]
    return (shape[1], shape[2]) if len(shape) == 4 and min(shape) > 0 else (0, 4)
