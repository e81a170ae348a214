"""From the command line's files, folders and patterns to a list of sources."""

import argparse
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_mrcnn.runtime.pictures import PICTURE_SUFFIXES
from tvm_mrcnn.runtime.video import is_address, is_video


@dataclass(frozen=True, slots=True)
class Source:
    path: Path
    image_id: int | str
    file_name: str  # as results name it
    shape: tuple[int, int] | None = None  # the height and width that an annotation gives it
    problem: str | None = None  # why it will be skipped, if that is known beforehand

    @property
    def is_video(self) -> bool:
        return is_video(self.path)


def is_media(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES or is_video(path)


def find_sources(arguments: Sequence[str], outputs: Sequence[Path] = ()) -> list[Source]:
    """Each file once, numbered in the order of the arguments, then of the names. Folders `outputs` are not entered."""
    avoided = {os.path.realpath(folder) for folder in outputs}
    sources: dict[str, Source] = {}
    for argument in arguments:
        for path, problem in _expand(argument, avoided):
            sources.setdefault(os.path.abspath(path), Source(path, len(sources), str(path), problem=problem))  # noqa: PTH100
    return list(sources.values())


def _expand(argument: str, avoided: set[str]) -> list[tuple[Path, str | None]]:
    path = Path(os.path.expanduser(argument))  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft.jpg)
    if argument and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return list(_walk(path, avoided)) or [(path, f"{path} holds no images or videos.")]
    if os.path.lexists(path) and argument:
        return [(path, None)]
    if is_address(argument):
        return [(path, "`predict` reads no addresses. In Python, use module.stream(address).")]
    if not re.search(r"[*?[]", argument):
        return [(path, f"{argument!r} does not exist.")]
    found: list[tuple[Path, str | None]] = []
    for match in map(Path, sorted(glob.glob(str(path), recursive=True))):  # noqa: PTH207
        real = Path(os.path.realpath(match))
        if _entered_output(path, real, avoided):
            continue
        if match.is_dir():
            found += _walk(match, avoided)
        elif is_media(match):
            found.append((match, None))
    return found or [(path, f"No image or video matches {argument!r}.")]


def _entered_output(pattern: Path, match: Path, avoided: set[str]) -> bool:
    """Whether a wildcard, and not the user, led into an output folder."""
    named = {str(folder) for folder in Path(os.path.realpath(pattern)).parents}
    return any(str(folder) in avoided - named for folder in (match, *match.parents))


def _walk(root: Path, avoided: set[str]) -> Iterator[tuple[Path, str | None]]:
    errors: list[OSError] = []
    seen = {os.path.realpath(root), *avoided}  # links can lead in a circle
    for folder, folders, files in os.walk(root, onerror=errors.append, followlinks=True):
        real = {name: os.path.realpath(Path(folder, name)) for name in sorted(folders) if not name.startswith(".")}
        folders[:] = [name for name in real if real[name] not in seen]
        seen.update(real.values())
        paths = (Path(folder, name) for name in sorted(files) if not name.startswith("."))
        yield from ((path, None) for path in paths if is_media(path))
    yield from ((Path(error.filename), f"{error.filename} cannot be read ({error.strerror}).") for error in errors)


def shard(text: str) -> slice:
    """The argument type of `--shard I/N`. Shard N is shard 0, so that job arrays can count from 0 or from 1."""
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or int(match[2]) == 0 or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1, or from 1 to N")
    return slice(int(match[1]) % int(match[2]), None, int(match[2]))
