"""The names of a model's classes: the user's, or defaults."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_mrcnn.checkpoints.text import read_text
from tvm_mrcnn.errors import InputError

ClassNames = Sequence[str] | Path | str | None

_UNUSED = "N/A"
# By category id, from 1. Ten ids were never labelled.
_COCO_TEXT = """
    person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant,
    N/A, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, N/A,
    backpack, umbrella, N/A, N/A, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat,
    baseball glove, skateboard, surfboard, tennis racket, bottle, N/A, wine glass, cup, fork, knife, spoon, bowl,
    banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed,
    N/A, dining table, N/A, N/A, toilet, N/A, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven,
    toaster, sink, refrigerator, N/A, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"""
_COCO_BY_ID = tuple(name.strip() for name in _COCO_TEXT.split(","))
_COCO = tuple(name for name in _COCO_BY_ID if name != _UNUSED)
_BACKGROUND = {"background", "bg"}


def default_names(count: int, first_id: int) -> tuple[tuple[str, ...], str]:
    """Names for a model that brings none, and a sentence that says so."""
    for names in (_COCO, _COCO_BY_ID):
        if count == len(names):
            return names, f"The {count} classes have COCO's names, since that is COCO's count."
    names = tuple(f"class_{first_id + i}" for i in range(count))
    return names, f"No file names the {count} class(es), so they are called {names[0]} and so on."


def given_names(given: Sequence[str] | Path | str, count: int) -> tuple[str, ...]:
    """The `count` names in a list, a text file with one on each line, or a COCO annotation file."""
    if not isinstance(given, Path | str):
        return _counted(list(given), count, "The list of class names")
    path = Path(given)
    try:
        text = read_text(path)
    except OSError as error:
        raise InputError(f"The class names in {path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save the class names as UTF-8.") from error
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", '["', "[\n")):
        return _counted(_json_names(text, count, path), count, str(path))
    return _counted([line.strip() for line in text.split("\n") if line.strip()], count, str(path))


def _json_names(text: str, count: int, path: Path) -> list[Any]:
    try:
        content = json.loads(text)
        if isinstance(content, list):
            return content
        by_id = {int(category["id"]): category["name"] for category in content["categories"]}
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} needs COCO's 'categories': a list in which each has an 'id' and a 'name'.") from error
    if len(by_id) != len(content["categories"]):
        raise InputError(f"Two categories in {path} have the same id.")
    if len(by_id) != count and min(by_id, default=-1) >= 0 and max(by_id) == count:
        # The labels are the ids themselves: 0 is the background, and some may be unused.
        return [by_id.get(label, _UNUSED) for label in range(1, count + 1)]
    return [by_id[label] for label in sorted(by_id)]


def _counted(names: list[Any], count: int, label: str) -> tuple[str, ...]:
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"{label} must hold only names: text that is not empty.")
    if names[:1] == ["__ignore__"]:  # labelme's lists start with it; it has no label
        del names[0]
    for end in (0, -1):
        if names and _is_background(names[end]):
            del names[end]
            break
    if len(names) != count:
        raise InputError(
            f"{label} names {len(names)} class(es), but the model has {count}. Give one name per class, in the order "
            "of the labels. A first or last entry called background, __background__ or BG is not counted."
        )
    return tuple(map(str, names))


def _is_background(name: str) -> bool:
    return name.strip("_ ").lower() in _BACKGROUND
