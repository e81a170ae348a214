"""A family's layer names against the canonical ones, readable in both directions."""

import re
from collections.abc import Iterable

# {b} is an index, and {s+1} is one that the family counts from 1.
_INDEX = re.compile(r"\{([a-z])(?:\+(\d+))?\}")


class KeyMap:
    """Pairs of templates: (the family's name, the canonical name). The first pair that fits wins.

    The BatchNorm that follows layer `x` has the canonical name `x.norm`.
    """

    def __init__(self, *pairs: tuple[str, str]) -> None:
        self._forward = [(_Template(source), _Template(canonical)) for source, canonical in pairs]

    def canonical(self, layer: str) -> str | None:
        return _translated(layer, self._forward)

    def source(self, layer: str) -> str | None:
        return _translated(layer, (pair[::-1] for pair in self._forward))


class _Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self.firsts = {match[1]: int(match[2] or 0) for match in _INDEX.finditer(text)}
        self.pattern = re.compile(_INDEX.sub(r"(?P<\1>0|[1-9][0-9]{0,2})", text.replace(".", r"\.")))

    def indices(self, name: str) -> dict[str, int] | None:
        match = self.pattern.fullmatch(name)
        if not match:
            return None
        indices = {letter: int(match[letter]) - first for letter, first in self.firsts.items()}
        return indices if min(indices.values(), default=0) >= 0 else None

    def filled(self, indices: dict[str, int]) -> str:
        return _INDEX.sub(lambda match: str(indices[match[1]] + self.firsts[match[1]]), self.text)


def _translated(name: str, pairs: Iterable[tuple[_Template, ...]]) -> str | None:
    for given, wanted in pairs:
        indices = given.indices(name)
        if indices is not None:
            return wanted.filled(indices)
    return None
