"""The outputs that are one text for the whole run."""

import collections
import contextlib
import csv
import io
import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.commands.batch.inputs import Source
from tvm_mrcnn.commands.batch.pipeline import Frame
from tvm_mrcnn.commands.batch.replacement import Replacement, beside, naming
from tvm_mrcnn.commands.batch.writers.base import Writer
from tvm_mrcnn.runtime import Detections
from tvm_mrcnn.system.terminal import printable, say

STANDARD_OUTPUT = Path("-")

CategoryIds = Mapping[int, int] | None


def coco_rows(frame: Frame, found: Detections, category_ids: CategoryIds) -> list[dict[str, Any]]:
    """With `category_ids`, the classes that it lacks are left out."""
    return [{**_where(frame), **row} for row in _objects(frame, found, category_ids)]


def _where(frame: Frame) -> dict[str, Any]:
    when = {"frame": frame.video.index, "time": round(frame.video.seconds, 6)} if frame.video else {}
    return {"file_name": frame.source.file_name, **when}


def _objects(frame: Frame, found: Detections, category_ids: CategoryIds) -> list[dict[str, Any]]:
    if category_ids is not None:
        found = found[np.isin(found.class_id, list(category_ids))]
    return found.to_coco(frame.source.image_id, category_ids)


def _compact(content: Any) -> str:
    return json.dumps(content, separators=(",", ":"))


class Lines(Writer):
    """What was found, on standard output."""

    def write(self, frame: Frame, found: Detections) -> None:
        counts = collections.Counter(found.class_name.tolist())
        where = frame.source.file_name + (f" frame {frame.video.index}" if frame.video else "")
        what = ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"
        print(printable(f"{where}: {what}"), flush=True)


class _Growing:
    """A file that is whole after each `add`, also one that fails: it holds entire pieces, and then `tail`."""

    def __init__(self, path: Path, head: str, tail: str = "") -> None:
        self._file, self._tail = path.open("wb", buffering=0), tail.encode()
        try:
            self._write(head)
        except OSError:
            self._file.close()
            raise

    def add(self, text: str) -> None:
        start = self._file.tell() if self._file.seekable() else None
        try:
            self._write(text)
        except OSError:
            if start is not None:
                with contextlib.suppress(OSError):
                    self._file.truncate(self._file.seek(start) + len(self._tail))
                    self._write("")
            raise

    def close(self) -> None:
        with self._file:
            if not self._file.seekable():
                self._write(self._tail.decode())

    def _write(self, text: str) -> None:
        tail = self._tail if self._file.seekable() else b""
        data = memoryview(text.encode("utf-8", "backslashreplace") + tail)
        while data:
            data = data[self._file.write(data) :]
        if tail:
            self._file.seek(-len(tail), io.SEEK_CUR)


class RowFile(Writer):
    """It is opened on first use: a run that did nothing replaces nothing."""

    def __init__(self, path: Path, head: str = "", tail: str = "") -> None:
        self._path, self._head, self._tail = path, head, tail
        self._file: _Growing | None = None

    def begin(self) -> None:
        if self._file is None:
            with naming(self._path):
                self._file = self._open()

    def write(self, frame: Frame, found: Detections) -> None:
        self.begin()
        assert self._file
        with naming(self._path):
            self._file.add(self._text(frame, found))

    def close(self, complete: bool = True) -> None:
        if self._file is not None:
            with naming(self._path):
                self._file.close()
            self._settle(complete)

    def _text(self, frame: Frame, found: Detections) -> str:
        raise NotImplementedError

    def _open(self) -> _Growing:
        self._replacement = Replacement(self._path)
        try:
            return _Growing(self._replacement.partial, self._head, self._tail)
        except OSError:
            self._replacement.discard()
            raise

    def _settle(self, complete: bool) -> None:
        self._replacement.settle(complete)


class CocoResults(RowFile):
    """A row per line. The partial file is valid JSON after each image, so even a killed run leaves its results."""

    def __init__(self, path: Path, category_ids: CategoryIds) -> None:
        super().__init__(path, "[", "\n]\n")
        self._category_ids, self._separator = category_ids, ""

    def _text(self, frame: Frame, found: Detections) -> str:
        if not (lines := [f"\n{_compact(row)}" for row in coco_rows(frame, found, self._category_ids)]):
            return ""
        text, self._separator = self._separator + ",".join(lines), ","
        return text


class JsonLines(RowFile):
    """A line per image or frame. Readers follow the file as it grows, so it is the earlier one that is set aside."""

    def __init__(self, path: Path, category_ids: CategoryIds) -> None:
        super().__init__(path)
        self._category_ids = category_ids
        self._earlier: Path | None = None

    def begin(self) -> None:
        if self._path != STANDARD_OUTPUT:
            super().begin()

    def write(self, frame: Frame, found: Detections) -> None:
        if self._path == STANDARD_OUTPUT:
            print(self._text(frame, found), end="", flush=True)
        else:
            super().write(frame, found)

    def _text(self, frame: Frame, found: Detections) -> str:
        height, width = found.picture_shape
        line = {**_where(frame), "image_id": frame.source.image_id, "height": height, "width": width}
        return _compact({**line, "detections": _objects(frame, found, self._category_ids)}) + "\n"

    def _open(self) -> _Growing:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if self._path.is_file() and self._path.stat().st_size:
            self._earlier = beside(self._path, "earlier")
            try:
                shutil.copy(self._path, self._earlier)
            except OSError:
                self._earlier.unlink(missing_ok=True)
                raise
        return _Growing(self._path, "")

    def _settle(self, complete: bool) -> None:
        if self._earlier and complete:
            self._earlier.unlink()
        elif self._earlier:
            say(f"The run did not finish. {self._path} has the results so far. What it held is in {self._earlier}.")


class Table(RowFile):
    """CSV, with a row per object."""

    _COLUMNS = ("class_id", "class_name", "score", "x1", "y1", "x2", "y2", "area", "centroid_x", "centroid_y")

    def __init__(self, path: Path, sources: Sequence[Source], class_names: Iterable[str]) -> None:
        self._place = ["file_name", *(["frame", "time"] if any(source.is_video for source in sources) else [])]
        # Without a byte order mark Excel misreads UTF-8, and with one some programs misread the first column's name.
        plain = all(name.isascii() for name in (*class_names, *(source.file_name for source in sources)))
        super().__init__(path, ("" if plain else "\ufeff") + _csv([[*self._place, *self._COLUMNS]]))

    def _text(self, frame: Frame, found: Detections) -> str:
        where = _where(frame) | {"file_name": _as_text(frame.source.file_name)}
        measures = np.column_stack([found.xyxy, found.area, found.centroid]).astype(np.float64).round(2).tolist()
        objects = zip(found.class_id.tolist(), found.class_name.tolist(), found.confidence, measures, strict=True)
        return _csv(
            [*map(where.get, self._place), label, _as_text(name), f"{score:.6f}", *(f"{n:.15g}" for n in numbers)]
            for label, name, score, numbers in objects
        )


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{name}" if name.startswith(("\t", "\r")) or name.lstrip().startswith(tuple("=+-@")) else name


def _csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()
