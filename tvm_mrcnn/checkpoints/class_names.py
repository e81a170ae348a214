"""The names of a model's classes: the user's, the checkpoint's, or defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_mrcnn.checkpoints.formats import name_lists
from tvm_mrcnn.checkpoints.formats.name_lists import NameList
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
# These number their labels in the order in which the annotation file lists its categories, whatever the ids.
_IN_FILE_ORDER = ("mmdet", "maskrcnn_benchmark")


@dataclass(frozen=True)
class Naming:
    names: tuple[str, ...]
    origin: str  # "given", "checkpoint" or "default"
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def naming(
    given: ClassNames, count: int, first_id: int, family: str = "", stored: Mapping[str, Any] | None = None
) -> Naming:
    """`stored` holds what may be names in the checkpoint or its config, by where it is, the most trusted first."""
    held, doubts = _stored(stored or {}, count)
    if given is not None:
        return _given(given, count, family, held.names if held else ())
    if held is None:
        names, note = default_names(count, first_id)
        return Naming(names, "default", (note,), doubts[:1])
    order = (
        "MMDetection numbers labels in the annotation file's order, whatever the order of `classes`. If the two "
        "differ, give the training annotations with --class-names."
    )
    unsure = family == "mmdet" and count > 1 and held.names != _COCO
    return Naming(held.names, held.origin, (*held.notes, *[order] * unsure), held.warnings)


def default_names(count: int, first_id: int) -> tuple[tuple[str, ...], str]:
    """Names for a model that brings none, and a sentence that says so."""
    for names in (_COCO, _COCO_BY_ID):
        if count == len(names):
            return names, f"The {count} classes have COCO's names, since that is COCO's count."
    names = tuple(f"class_{first_id + i}" for i in range(count))
    return names, f"No file names the {count} class(es), so they are called {names[0]} and so on."


def _stored(stored: Mapping[str, Any], count: int) -> tuple[Naming | None, tuple[str, ...]]:
    doubts = []
    for where, value in stored.items():
        try:
            found = name_lists.from_value(value, where)
        except InputError:  # a key such as `classes` or `labels` can hold anything
            continue
        try:
            names, warnings = _counted(_by_id(found, count), count, where)
            return Naming(names, "checkpoint", (f"The class names are those in {where}.",), warnings), ()
        except InputError:
            doubts.append(
                f"The checkpoint names {len(found.names)} classes but predicts {count}, so the names in {where} are "
                "not used. Give them with --class-names."
            )
    return None, tuple(doubts)


def _given(given: Sequence[str] | Path | str, count: int, family: str, held: tuple[str, ...]) -> Naming:
    if isinstance(given, Path | str):
        found = name_lists.from_argument(Path(given), count)
    else:
        found = name_lists.from_value(list(given), "The list of class names")
    if not (found.are_categories and family in _IN_FILE_ORDER):
        names, warnings = _counted(_by_id(found, count), count, found.label)
        return Naming(names, "given", found.notes, warnings)
    listed = list(zip(found.ids or (), found.names, strict=True))
    if family == "mmdet" and held and set(held) <= set(found.names):  # it takes only the categories in `classes`
        listed = [(number, name) for number, name in listed if name in held]
    names, warnings = _counted([name for _, name in listed], count, found.label)
    by_id = tuple(name for _, name in sorted(listed) if name in names)
    for other, order in (("its category ids", by_id), ("the checkpoint's `classes`", held)):
        if order != names and sorted(order) == sorted(names):
            warnings += (
                f"{found.label} lists the classes in another order ({_some(names)}) than {other} ({_some(order)}). "
                f"The labels follow the file, as in training, so it must be the one that was trained on.",
            )
    return Naming(names, "given", (), warnings)


def _by_id(found: NameList, count: int) -> list[str]:
    if found.ids is None:
        return list(found.names)
    by_id = dict(zip(found.ids, found.names, strict=True))
    if len(by_id) != count and min(by_id, default=-1) >= 0 and max(by_id) == count:
        # The labels are the ids themselves: 0 is the background, and some may be unused.
        return [by_id.get(label, _UNUSED) for label in range(1, count + 1)]
    return [by_id[label] for label in sorted(by_id)]


def _counted(names: list[str], count: int, label: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The `count` names, and any doubt about them."""
    if names[:1] == ["__ignore__"]:  # labelme's lists start with it; it has no label
        del names[0]
    end = next((end for end in (0, -1) if names and names[end].strip("_ ").lower() in _BACKGROUND), None)
    if end is not None and len(names) == count:
        doubt = (
            f"{names[end]!r} is taken as one of the {count} classes, as in models trained on labelme's export. "
            f"If it is the model's background, {label} lacks a name."
        )
        return tuple(names), (doubt,)
    if end is not None:
        del names[end]
    if len(names) != count:
        raise InputError(
            f"{label} names {len(names)} class(es) ({_some(names)}), but the model has {count}. Give one name per "
            "class, in the order of the labels. A first or last entry called background, __background__ or BG is not "
            "counted."
        )
    return tuple(names), ()


def _some(names: Sequence[str]) -> str:
    return ", ".join(name[:40] for name in names[:4]) + ", ..." * (len(names) > 4)
