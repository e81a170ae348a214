"""Reads a COCO annotation file, and ties its images to files."""

import itertools
import json
import os
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tvm_mrcnn.errors import InputError

Id = int | str
FAULTS = (LookupError, TypeError, ValueError, OverflowError, RecursionError)  # of reading a field of the wrong kind
_PATH_LENGTH = 4096
_T = TypeVar("_T")


@dataclass(frozen=True)
class PictureEntry:
    id: Id
    file_name: str
    shape: tuple[int, int] | None


@dataclass(slots=True)
class _Ending:
    """The entries whose `file_name` ends in some parts, and the endings that are one part longer."""

    entries: list[PictureEntry] = field(default_factory=list)
    exact: list[PictureEntry] = field(default_factory=list)  # those that have no further part
    longer: dict[str, "_Ending"] = field(default_factory=dict)


class Annotations:
    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_json(path)
        if not isinstance(content, dict) or not all(isinstance(content.get(k), list) for k in ("images", "categories")):
            raise InputError(f"{path} is not a COCO annotation file, which has the lists 'images' and 'categories'.")
        # Keyed by text, since files mix 7 and "7".
        self.pictures = {key(picture.id): picture for picture in self._read(content, "images", _picture)}
        self.categories = dict(self._read(content, "categories", _category))  # in the file's order
        self.labelled = set(self._read(content, "annotations", lambda entry: whole(entry["category_id"])))
        self.objects: list[dict[str, Any]] = content.get("annotations") or []
        for name, unique in (("images", self.pictures), ("categories", self.categories)):
            if len(unique) != len(content[name]):
                raise InputError(f"Two {name} in {path} have the same id. Give each its own.")
        self._endings = _Ending()
        for picture in self.pictures.values():
            ending = self._endings
            for part in reversed(_parts(picture.file_name)):
                ending = ending.longer.setdefault(part, _Ending())
                ending.entries.append(picture)
            ending.exact.append(picture)

    def _read(self, content: dict[str, Any], section: str, read: Callable[[Any], _T]) -> list[_T]:
        values: list[_T] = []
        try:
            for entry in content.get(section) or ():
                values.append(read(entry))
        except FAULTS as error:
            raise InputError(f"Entry {len(values) + 1} of '{section}' in {self.path} {describe(error)}.") from None
        return values

    def find(self, path: str) -> PictureEntry | None:
        """The entry whose `file_name` has the longest ending in common with `path`, if one does."""
        ending = self._endings
        for part in reversed(_parts(path)):
            if part not in ending.longer:
                break
            ending = ending.longer[part]
        best = ending.exact or ending.entries
        return best[0] if len(best) == 1 else None

    def locate(self, entry: PictureEntry, folder: Path) -> Path:
        """The image at its `file_name` in `folder`; or failing that at an ending of it that is its alone."""
        parts = entry.file_name.replace("\\", "/").split("/")
        named, endings = folder / entry.file_name, (folder.joinpath(*parts[start:]) for start in range(len(parts)))
        paths = itertools.chain([named], (path for path in endings if self.find(str(path)) is entry))
        return next(filter(os.path.isfile, paths), named)  # unlike Path.is_file, it never raises


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # from bytes, it finds a byte order mark and UTF-16 by itself
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} is not a COCO file: its JSON is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}).") from None


def whole(value: Any) -> int:
    """7, 7.0 or "7" as an int."""
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"{value} is not a whole number")
    return int(value)


def key(image_id: Any) -> str:
    return image_id if isinstance(image_id, str) else str(whole(image_id))


def describe(error: Exception) -> str:
    return f"has no {error}" if isinstance(error, KeyError) else f"has a wrong value ({error})"


def _picture(entry: dict[str, Any]) -> PictureEntry:
    name = entry["file_name"]
    if not isinstance(name, str) or not _parts(name):
        raise ValueError(f"the file_name {name!r}")
    if len(name) > _PATH_LENGTH:
        raise ValueError(f"its file_name is longer than {_PATH_LENGTH} characters")
    shape = whole(entry.get("height") or 0), whole(entry.get("width") or 0)
    image_id = entry["id"] if isinstance(entry["id"], str) else whole(entry["id"])
    return PictureEntry(image_id, name, shape if min(shape) > 0 else None)


def _category(entry: dict[str, Any]) -> tuple[int, str]:
    if abs(category := whole(entry["id"])) >= 2**63:
        raise ValueError("its id does not fit 64 bits")
    return category, str(entry["name"])


def _parts(name: str) -> list[str]:
    """Tools on Windows write backslashes, and those on macOS decompose accents."""
    return [part for part in unicodedata.normalize("NFC", name).replace("\\", "/").split("/") if part not in ("", ".")]
