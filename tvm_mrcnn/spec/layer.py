"""A layer as a description names it, and the names and shapes that descriptions are found from."""

import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]


class Role(enum.Enum):
    """What reads a layer's output. The precision policy goes by this, and never by a name."""

    HIDDEN = "hidden"  # convolutions and pooling, which take any number format
    LEVEL = "level"  # RoI pooling, together with the pyramid's other levels, which must share its format
    FLOAT = "float"  # a kernel that takes floating-point values of any width
    SAMPLING = "sampling"  # sampling positions, in float32
    PREDICTOR = "predictor"  # box arithmetic or the user, in float32 and with its weights as they are


@dataclass(frozen=True)
class Layer:
    """Its arrays are `{name}.weight` and `{name}.bias`: float32, in PyTorch's layouts, with BatchNorm folded in."""

    name: str
    role: Role = Role.HIDDEN
    section: str = ""  # of the backbone
    offsets: "Layer | None" = (
        None  # makes a convolution deformable. Its channels are the offsets, then the mask's logits
    )
    norm: "Layer | None" = None  # follows it, and cannot be folded: a GroupNorm or a LayerNorm


class Shapes:
    """The shape of each layer's weight. Counts come from the highest index, so a gap shows as a missing layer."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = dict(shapes)
        self.names = frozenset(shapes)

    @classmethod
    def of(cls, weights: Mapping[str, np.ndarray]) -> "Shapes":
        return cls(
            {key.removesuffix(".weight"): array.shape for key, array in weights.items() if key.endswith(".weight")}
        )

    def __getitem__(self, name: str) -> Shape:
        """Empty for a layer that is missing."""
        return self._shapes.get(name, ())

    def has(self, pattern: str) -> bool:
        return any(map(re.compile(pattern).match, self.names))

    def count(self, pattern: str) -> int:
        return count(self.names, pattern)

    def layer(self, name: str, role: Role = Role.HIDDEN, section: str = "") -> Layer:
        offsets, norm = f"{name}.offset", f"{name}.norm"
        return Layer(
            name,
            role,
            section,
            Layer(offsets, Role.SAMPLING, section) if offsets in self.names else None,
            Layer(norm, role, section) if norm in self.names else None,
        )

    def series(self, stem: str) -> tuple[Layer, ...]:
        """The layers `stem0`, `stem1` and so on."""
        return tuple(self.layer(f"{stem}{i}") for i in range(self.count(re.escape(stem) + r"(\d+)")))


def indices(names: Iterable[str], pattern: str) -> list[int]:
    """The numbers that the pattern's group captures at the start of names."""
    return sorted({int(match[1]) for match in map(re.compile(pattern).match, names) if match})


def count(names: Iterable[str], pattern: str) -> int:
    return max(indices(names, pattern), default=-1) + 1
