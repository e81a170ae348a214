"""A config's values, among them those that only running its code would tell."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm_mrcnn.errors import CheckpointError


@dataclass(frozen=True)
class Unreadable:
    """Takes the place of a value that code computes. It is an error only if the value turns out to be needed."""

    where: str
    imported: str = ""  # the name, if the value is something that the file imports


# In a dict, this key says that it may have more keys than those known. Its value is an Unreadable.
MORE_KEYS = "**"
# In a LazyConfig, these keys hold the callable that a dict is for, and whether more arguments are to come.
TARGET, PARTIAL = "_target_", "_partial_"


class UnreadableError(CheckpointError):
    """A value that is needed is computed by code, which is never run."""


def unreadable_in(value: Any) -> Unreadable | None:
    if isinstance(value, Unreadable):
        return value
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return next(filter(None, map(unreadable_in, parts)), None)


class Section:
    """A dict in a config. Keys can be dotted paths, and errors give the whole path."""

    def __init__(self, values: Mapping[Any, Any], file: str, path: str = "") -> None:
        self._values, self.file, self._path = values, file, path

    def __bool__(self) -> bool:
        return bool(self._values)

    def rewritten(self, change: Callable[[dict[Any, Any]], None]) -> "Section":
        """A copy whose values `change` has altered."""
        change(values := copy.deepcopy(dict(self._values)))
        return Section(values, self.file, self._path)

    def name(self, key: str) -> str:
        return f"{self._path}.{key}".strip(".")

    def get(self, key: str, default: Any = None) -> Any:
        """A value that is wholly known."""
        value = self._peek(key, default)
        self._need(key, unreadable_in(value))
        return value

    def first(self, *keys: str, default: Any = None) -> Any:
        """The value under the first of several spellings that is there."""
        return next((value for value in map(self.get, keys) if value is not None), default)

    def section(self, key: str) -> "Section":
        """The dict under a key; empty if there is none."""
        return self._as_section(key, self._peek(key, None))

    def sections(self, key: str) -> list["Section"]:
        """The dicts in the list under a key, or the one dict there."""
        value = self._peek(key, None)
        if not isinstance(value, list | tuple):
            return [] if value is None else [self._as_section(key, value)]
        return [self._as_section(f"{key}[{i}]", item) for i, item in enumerate(value)]

    def kind(self, key: str = "type") -> str | None:
        """The class that a key names, as text or by an import, without its module."""
        value = self._peek(key, None)
        name = value.imported if isinstance(value, Unreadable) and value.imported else self.get(key)
        return None if name is None else str(name).rpartition(".")[2]

    def names(self) -> list[str]:
        self._need("", self._values.get(MORE_KEYS))
        return [str(key) for key in self._values]

    def leaves(self) -> Iterator[str]:
        """The dotted key of every value that is not a dict."""
        for key in self.names():
            if isinstance(self._values.get(key), dict):
                yield from (f"{key}.{leaf}" for leaf in self.section(key).leaves())
            else:
                yield key

    def allow(self, key: str, *allowed: Any, default: Any = ...) -> None:
        """Refuses all values but these. If the key is absent, it has the value `default`, or else the first one."""
        value = self.get(key, allowed[0] if default is ... else default)
        if _listed(value) not in map(_listed, allowed):
            verb = "is" if self._peek(key, ...) is not ... else "is not set, so it is"
            raise CheckpointError(
                f"{self.name(key)} in {self.file} {verb} {value!r}, which is not supported. "
                f"It must be {' or '.join(map(repr, allowed))}."
            )

    def leading(self, key: str, items: Sequence[Any], default: Any = ...) -> int:
        """Refuses all values but the first few of `items`, and returns how many there are."""
        self.allow(key, *(items[:count] for count in range(len(items), 0, -1)), default=default)
        return len(self.get(key, items if default is ... else default))

    def allow_kind(self, *allowed: str, key: str = "type") -> str:
        """Refuses all classes but these, of which the first is the default."""
        kind = self.kind(key) or allowed[0]
        Section({key: kind}, self.file, self._path).allow(key, *allowed)
        return kind

    def refusal(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.name(key)} in {self.file} is not supported: {reason}.")

    def _peek(self, key: str, default: Any) -> Any:
        parent, _, last = key.rpartition(".")
        values = self.section(parent)._values if parent and key not in self._values else self._values
        return values.get(key if key in values else last, values.get(MORE_KEYS, default))

    def _as_section(self, key: str, value: Any) -> "Section":
        self._need(key, value if isinstance(value, Unreadable) else None)
        if not isinstance(value, dict | None):
            raise CheckpointError(f"{self.name(key)} in {self.file} must hold settings by name, not {value!r}.")
        return Section(value or {}, self.file, self.name(key))

    def _need(self, key: str, unknown: Unreadable | None) -> None:
        if isinstance(unknown, Unreadable):
            raise UnreadableError(
                f"{self.name(key) or 'The config'} depends on code ({unknown.where}), and configs are never run. "
                "Pass a config that spells the value out with --config."
            )


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value
