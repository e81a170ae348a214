"""What each kind of part tells of itself. `model/` has the function that builds each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm_mrcnn.spec.layer import Layer
from tvm_mrcnn.spec.table import Table


@dataclass(frozen=True)
class Section:
    """A run of a backbone's layers that reduced precision leaves in float32 together, or not at all."""

    name: str
    layers: tuple[Layer, ...]


class Backbone(Protocol):
    """From the normalised, padded image to maps, finest first. Built-in and imported ones meet it alike."""

    @property
    def summary(self) -> str:
        """Such as "a 50-layer backbone"."""

    @property
    def channels(self) -> int:
        """Of the image."""

    @property
    def border(self) -> int:
        """The zeros that the image brings along on each side, which spare the first layer its own padding."""

    @property
    def strides(self) -> tuple[int, ...]: ...

    @property
    def sections(self) -> tuple[Section, ...]:
        """In the order in which they run."""

    def enter(self, table: Table) -> list[int]:
        """Enter its layers, and return the channels of each map."""


class Neck(Protocol):
    """From the backbone's maps to the levels that the RPN reads. The heads pool from the first of them."""

    @property
    def summary(self) -> str: ...

    @property
    def strides(self) -> tuple[int, ...]: ...

    @property
    def pooled(self) -> int:
        """How many levels the heads usually pool from."""

    def enter(self, table: Table, widths: Sequence[int], width: int) -> None:
        """`widths` are the backbone's, and `width` is what every level must have."""


class Head(Protocol):
    """Runs on each detection, and adds an output or changes one."""

    @property
    def summary(self) -> str: ...

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the earlier heads' outputs that it reads."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of those that it adds."""

    def enter(self, table: Table, width: int, classes: int) -> None: ...
