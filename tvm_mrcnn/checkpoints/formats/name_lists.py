"""The ways in which people write down class names."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from tvm_mrcnn.checkpoints.text import read_text
from tvm_mrcnn.errors import InputError

# What data sets and training scripts keep names under, the least ambiguous first.
KEYS = (
    *("class_names", "classnames", "CLASS_NAMES", "thing_classes", "classes", "CLASSES", "id2label", "idx_to_class"),
    *("class_to_idx", "label2id", "label_map", "category_names", "label_names", "categories", "names", "labels"),
)
_FORMS = "Give one name per line, a JSON list of names, or COCO annotations."
_LONGEST_SOURCE = 1_000_000  # characters of Python or YAML
_FILE_NAME = re.compile(r".*(/.*|\.(txt|json|names|csv|tsv|ya?ml|py|labels|pbtxt))", re.IGNORECASE | re.DOTALL)
_ASSIGNMENT = re.compile(r"\w+\s*=\s*(?=[\[({])")
_BRACKETED = re.compile(r"""\{|[\[(](\s|u?['"]|\{)|[\[(][^\[\]()]*[\])]\Z""")
_YAML = re.compile(rf"(- .*\n?)+\Z|(?s:.*\n)?({'|'.join(KEYS)}):")
_GAP = r"(?P<gap>\s*(?:[:=,;|]|->|=>)\s*|[.)]\s+|\s+-\s+|\s+)"
_ID = r"(?P<id>\d{1,9})(?:\.0)?"
_NUMBERED = (re.compile(rf"{_ID}{_GAP}(?P<name>.+)"), re.compile(rf"(?P<name>.+?){_GAP}{_ID}"))
_HEADING = re.compile(r"(?i)(?:[\W_]*(?:id|index|idx|class|label|category|name)(?:e?s)?)+\W*")


@dataclass(frozen=True)
class NameList:
    """Names in the order in which they are written."""

    label: str  # where, for messages
    names: tuple[str, ...]
    ids: tuple[int, ...] | None = None
    are_categories: bool = False  # of a COCO annotation file
    notes: tuple[str, ...] = ()


def from_argument(path: Path, count: int) -> NameList:
    """Those in a file. What is no file and does not look like one's name is the names themselves."""
    try:
        text = read_text(path, InputError, "the class names")
    except (OSError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        if isinstance(error, IsADirectoryError | PermissionError) or _FILE_NAME.fullmatch(str(path)):
            cause = getattr(error, "strerror", error)
            raise InputError(f"The class names in {path} cannot be read: {cause}.") from error
        found = _from_text(str(path), count, f"{str(path)!r}, which is no file,")
        return replace(found, notes=(f"No file is called {str(path)!r}, so that is taken as the class names.",))
    return _from_text(text, count, str(path), is_json=path.suffix.lower() == ".json")


def from_value(value: Any, label: str) -> NameList:
    """Of a list of names or of categories, a dict between ids and names, or a dict that holds one of those."""
    key = (
        next((key for key in KEYS if isinstance(value.get(key), list | tuple | Mapping)), None)
        if _is_dict(value)
        else None
    )
    value = value if key is None else value[key]
    if isinstance(value, list | tuple) and value and all(map(_is_dict, value)):
        if not all("id" in category and "name" in category for category in value):
            raise InputError(f"{label} needs COCO's 'categories': a list in which each has an 'id' and a 'name'.")
        return replace(_numbered([(each["id"], each["name"]) for each in value], label), are_categories=True)
    if isinstance(value, list | tuple):
        return NameList(label, _checked(value, label))
    if _is_dict(value) and value and all(map(_is_id, value)):
        return _numbered(list(value.items()), label)
    if _is_dict(value) and value and all(map(_is_id, value.values())):
        return _numbered([(number, name) for name, number in value.items()], label)
    raise InputError(f"{label} holds neither names nor COCO's 'categories'. {_FORMS}")


def _from_text(text: str, count: int, label: str, is_json: bool = False) -> NameList:
    if not text.strip():
        raise InputError(f"{label} is empty. {_FORMS}")
    if is_json:
        return from_value(_parsed(text, label), label)
    lines = [line.strip() for line in text.split("\n") if line.strip() and not line.startswith("# ")]
    bare = "\n".join(lines)
    start = match.end() if (match := _ASSIGNMENT.match(bare)) else 0
    if _BRACKETED.match(bare, start):
        return from_value(_parsed(bare[start:], label), label)
    if _YAML.match(bare):
        return from_value(_yaml(text, label), label)
    if re.match(r"item\s*\{", bare):
        raise InputError(f"{label} is a TensorFlow label map, which is not read. {_FORMS}")
    if len(lines) == 1 and count > 1:
        lines = re.split(r"[,;\t]", lines[0])
    lines = [line.strip().rstrip(",;\t ") for line in lines if line.strip(",;\t ")]
    if len(lines) > count and _HEADING.fullmatch(re.split(r"[,;\t]", lines[0][:24])[0]):
        del lines[0]
    return _from_numbered_lines(lines, label) or NameList(label, _checked(list(map(_unquoted, lines)), label))


def _from_numbered_lines(lines: list[str], label: str) -> NameList | None:
    for pattern in _NUMBERED:
        matches = [match for line in lines if (match := pattern.fullmatch(line[:300].replace('"', "")))]
        if not matches or len(matches) < len(lines):
            continue
        names, ids = [_unquoted(match["name"]) for match in matches], [int(match["id"]) for match in matches]
        spaced = {match["gap"].strip(" ") for match in matches} <= {"", "-"}
        used = [name for name in names if name != "N/A"]
        if spaced and (len(set(used)) < len(used) or len(set(ids)) < len(ids)):
            return None  # as in "grade 1" and "grade 2", the numbers belong to the names
        in_a_row = min(ids) <= 1 and max(ids) - min(ids) == len(ids) - 1
        if spaced and pattern is _NUMBERED[1] and (not in_a_row or len(ids) == 1):
            return None  # "Boeing 747"
        if spaced and not in_a_row:
            raise InputError(
                f"In {label}, the number in {lines[-1]!r} could be a label or a part of the name. "
                f"Write `{ids[-1]}: {names[-1]}`, or give the names as a JSON list."
            )
        gap = matches[0]["gap"].strip(" ")
        if gap in (",", ";", "\t", "|") and all(gap in name for name in names):
            raise InputError(f"{label} has more columns than an id and a name, as in {lines[0]!r}. {_FORMS}")
        note = f"In {label}, the number on each line is taken as the label, and not as a part of the name."
        return replace(_numbered(list(zip(ids, names, strict=True)), label), notes=(note,) * spaced)
    if len(lines) > 1 and all(re.search(r"[;\t]|,\S", line) for line in lines):
        raise InputError(f"{label} has several columns, as in {lines[0]!r}. {_FORMS}")
    return None


def _parsed(text: str, label: str) -> Any:
    """JSON, a Python literal, or a list of words without quotes."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = ast.literal_eval(text[:_LONGEST_SOURCE].strip())
        return [value] if isinstance(value, str) else value  # ('balloon') for ('balloon',) is a common slip
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if re.fullmatch(r"""\[[^'"\[\]{}]*\]""", text):
            return _yaml(text, label)
        raise InputError(f"{label} is not valid JSON, nor a Python list: {cause}. {_FORMS}") from None


def _yaml(text: str, label: str) -> Any:
    try:
        return yaml.load(text[:_LONGEST_SOURCE], yaml.BaseLoader)  # all is text to it, a class called `no` too
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{label} is not valid YAML: {' '.join(str(error).split())}. {_FORMS}") from error


def _numbered(pairs: list[tuple[Any, Any]], label: str) -> NameList:
    if not all(_is_id(number) for number, _ in pairs):
        raise InputError(f"Each category in {label} needs a whole number as its id.")
    ids = tuple(int(number) for number, _ in pairs)
    if len(set(ids)) != len(ids):
        raise InputError(f"Two categories in {label} have the same id.")
    return NameList(label, _checked([name for _, name in pairs], label), ids)


def _checked(names: Any, label: str) -> tuple[str, ...]:
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"{label} must hold only names: text that is not empty.")
    return tuple(map(str, names))


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 2 and name[0] + name[-1] in ("''", '""', "\u201c\u201d", "\u2018\u2019") else name


def _is_dict(value: Any) -> bool:
    return isinstance(value, Mapping)


def _is_id(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"-?[0-9]{1,18}", value.strip()))
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())
