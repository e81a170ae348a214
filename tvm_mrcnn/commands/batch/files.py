"""Settles where a run writes, so that it overwrites no input, no other output, and no image or labels of the user's."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tvm_mrcnn.commands.batch.inputs import Source, is_media
from tvm_mrcnn.errors import InputError

SIGNATURE = "Written by tvm-mrcnn predict"  # in the metadata of each file per input, so that a later run knows them
_METADATA_BYTES = 4096
_NAME_BYTES = 255


class Destinations:
    """Hands out the paths that a run will write, before it starts."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        self._inputs = {_identity(path) for path in inputs} - {None}
        self._taken: set[str] = set()

    def json_file(self, path: Path, option: str = "--json") -> Path:
        if path.is_dir() or is_media(path) or str(path) == "-":
            raise InputError(f"{option} takes the name of the file to write, such as results.{option[2:]}, not {path}.")
        if not path.exists():
            _check_writable(path.resolve().parent, option)
        elif path.is_file() and not _is_replaceable(path.resolve()):
            raise InputError(f"{option} cannot write {path}, which is read-only. Give it another place.")
        if _key(path) in self._taken:
            raise InputError(f"{option} names {path}, which another option writes. Give it another name.")
        self._claim(path, option)
        if _holds_annotations(path):
            raise InputError(f"{option} would overwrite {path}, which holds COCO annotations. Give it another name.")
        return path

    def mirror(
        self, sources: Sequence[Source], folder: Path, option: str, suffix_of: Callable[[Source], str]
    ) -> dict[Path, Path]:
        """A path in `folder` for each source, in the layout that the sources have below their common folder."""
        if is_media(folder) and not folder.is_dir():
            raise InputError(f"{option} takes the name of a folder, in which it writes a file per input, not {folder}.")
        _check_writable(folder, option)
        absolute = [Path(os.path.abspath(source.path)) for source in sources]  # noqa: PTH100 (links keep their names)
        root = os.path.commonpath([path.parent for path in absolute]) if sources else ""
        paths = {}
        for source, path in zip(sources, absolute, strict=True):
            base, suffix = folder / path.relative_to(root), suffix_of(source)
            numbered = (f"{base.stem[:50]}-{number}" for number in itertools.count(2))
            names = (base.with_name(stem + suffix) for stem in itertools.chain([base.stem, base.name], numbered))
            free = (n for n in names if len(os.fsencode(n.name)) <= _NAME_BYTES and _key(n) not in self._taken)
            paths[source.path] = name = next(free)
            self._claim(name, option)
            frames = "[0-9]*.geojson" if option == "--geojson" else "[0-9]*.png"  # a video's are in a folder
            for file in sorted(name.glob(frames)) if name.is_dir() else [name]:
                if _is_foreign(file):
                    raise InputError(
                        f"{option} would overwrite {file}, which `predict` did not write. Give it another folder."
                    )
        return paths

    def _claim(self, path: Path, option: str) -> None:
        if _identity(path) in self._inputs:
            raise InputError(f"{option} would overwrite {path}, which is an input. Give it another place.")
        self._taken.add(_key(path))


def _is_foreign(path: Path) -> bool:
    """Images have their metadata at the start, and videos at the end."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_METADATA_BYTES)
        file.seek(-len(start), os.SEEK_END)
        return bool(start) and SIGNATURE.encode() not in start + file.read()


def _holds_annotations(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            if b"{" not in file.read(_METADATA_BYTES).partition(b"[")[0]:  # results are a list, and can be huge
                return False
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and {"images", "categories"} <= content.keys()


def _is_replaceable(file: Path) -> bool:
    """A file that is mounted by itself can be writable in a read-only folder, and the other way round."""
    mounted_read_only = os.statvfs(file).f_flag & os.ST_RDONLY
    return os.access(file, os.W_OK) or (os.access(file.parent, os.W_OK) and not mounted_read_only)


def _check_writable(folder: Path, option: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{option} cannot write in {existing}, which is not a writable folder. Give it another place.")


def _key(path: Path) -> str:
    return os.path.realpath(path).casefold()  # memory cards and network shares ignore case


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
