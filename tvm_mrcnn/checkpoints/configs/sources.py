"""Where the text of a config and of its bases comes from, and how much work reading them may take."""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tvm_mrcnn.checkpoints.text import read_text
from tvm_mrcnn.errors import CheckpointError

_MOST_BYTES = 1_000_000
_MOST_STEPS = 500_000
_STEPS_PER_FILE = 1000
_LONGEST_CHAIN = 64  # of bases


@dataclass
class Budget:
    """Shared by a config and all its bases. A step is about the work of one value."""

    label: str
    left: int = _MOST_STEPS

    def spend(self, steps: int = 1) -> None:
        self.left -= steps
        if self.left < 0:
            raise CheckpointError(
                f"Reading {self.label} takes over {_MOST_STEPS:,} steps: it computes or inherits too much to be read "
                "as data. Pass a config that spells its values out with --config."
            )


@dataclass(frozen=True)
class Source:
    """One file of a config."""

    path: Path
    label: str
    budget: Budget
    heirs: tuple["Source", ...] = ()  # the files that inherit from it, the last of them directly
    stored: Mapping[str, str] | None = field(default=None, repr=False)  # a checkpoint's files, in place of the disk's

    @classmethod
    def file(cls, path: Path) -> "Source":
        return cls(path, str(path), Budget(str(path)))

    def base(self, name: Path | str) -> "Source":
        if len(self.heirs) >= _LONGEST_CHAIN:
            raise CheckpointError(
                f"The bases of {self.budget.label} go over {_LONGEST_CHAIN} deep. Merge some of them."
            )
        path = self.path.parent / os.path.expanduser(str(name).replace("\\", "/"))  # noqa: PTH111, Path's can raise
        label = str(path) if self.stored is None else self.label
        return replace(self, path=path, label=label, heirs=(*self.heirs, self))

    def text(self) -> str:
        try:
            text = self._on_disk() if self.stored is None else self._in_checkpoint(self.stored)
            same = os.path.realpath if self.stored is None else os.path.normpath
            if same(self.path) in [same(heir.path) for heir in self.heirs]:
                raise CheckpointError(f"The config {self.path} inherits from itself, through {self.heirs[-1].path}.")
        except OSError as error:
            raise CheckpointError(f"The config {self.path} cannot be read: {error.strerror}.") from error
        self.budget.spend(_STEPS_PER_FILE + len(text) // 4)
        return text

    def _in_checkpoint(self, stored: Mapping[str, str]) -> str:
        text = stored.get(os.path.normpath(self.path))
        if text is None:
            raise CheckpointError(
                f"The base config {self.path} is not in the checkpoint. Pass the config with --config."
            )
        self._check_size(len(text))
        return text

    def _on_disk(self) -> str:
        if self.path.is_file():
            self._check_size(self.path.stat().st_size)
            return read_text(self.path, CheckpointError, "the config")
        if self.heirs:
            raise CheckpointError(
                f"The base config {self.path}, which {self.heirs[-1].path} names, is missing. Put it there, or give "
                "the whole config that the framework wrote beside its checkpoints."
            )
        raise CheckpointError(f"The config {self.path} {'is a folder' if self.path.is_dir() else 'does not exist'}.")

    def _check_size(self, size: int) -> None:
        if size > _MOST_BYTES:
            raise CheckpointError(
                f"A config can have {_MOST_BYTES:,} bytes, and {self.label} has {size:,}. "
                "Pass the model's config with --config."
            )


def package_folder(name: str) -> Path:
    """Where a package is installed, found without importing it. Otherwise a path that names it in the error."""
    found = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    return Path(found.origin).parent if found and found.origin else Path(f"/<{name}, which is not installed>")
