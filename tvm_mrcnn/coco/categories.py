"""Maps a model's labels to a data set's category ids.

Labels start at 0 or 1 and may have gaps, depending on the framework. Names mean the same everywhere, so they decide.
MMDetection and maskrcnn-benchmark number labels in the annotation file's order, whatever the ids or a config say.
"""

import unicodedata
from collections.abc import Mapping
from typing import Any

from tvm_mrcnn.coco.annotations import Annotations
from tvm_mrcnn.errors import InputError

_FILE_ORDER = {"mmdet": "MMDetection", "maskrcnn_benchmark": "maskrcnn-benchmark"}


def trained_names(
    class_names: Mapping[int, str], annotations: Annotations, source: Mapping[str, Any]
) -> tuple[dict[int, str], list[str]]:
    """The name that each label had in training on a file like this one; and a warning if that is not the model's."""
    names = list(class_names.values())
    coco = (len(names), names[0], names[-1]) == (80, "person", "toothbrush")  # COCO's own files are in this order
    if source.get("family") in _FILE_ORDER and source.get("class_names") != "given" and not coco:
        named = {category: class_names[label] for label, category in _by_name(class_names, annotations).items()}
        listed = [named[category] for category in annotations.categories if category in named]
        if len(listed) == len(names) and listed != names:
            note = (
                f"warning: The model lists its classes as {_some(names)}, and {annotations.path} as {_some(listed)}. "
                f"{_FILE_ORDER[source['family']]} numbers labels in the annotation file's order, so that is followed. "
                "If the training file had another order, compile with --class-names in that order."
            )
            return dict(zip(class_names, listed, strict=True)), [note]
    return dict(class_names), []


def map_categories(
    class_names: Mapping[int, str], annotations: Annotations, family: str | None = None
) -> tuple[dict[int, int], list[str]]:
    """`class_id` -> category id, without the classes that the data set lacks; and sentences on what was assumed."""
    categories, notes = annotations.categories, []
    ids = _by_name(class_names, annotations)
    if not ids and all(name == f"class_{label}" for label, name in class_names.items()):
        ordered = list(categories) if family in _FILE_ORDER else sorted(categories)
        ids = _by_position(list(class_names), ordered, annotations)
        pairs = _some([f"{label} is {categories[category]}" for label, category in ids.items()])
        if ordered == sorted(ordered):
            notes.append(f"The model's classes have no names. Going by the category ids, label {pairs}.")
        else:
            notes.append(
                f"warning: The model's classes have no names, and {annotations.path} does not list its categories in "
                f"the order of their ids. {_FILE_ORDER[str(family)]} follows the file's order, so label {pairs}."
            )
    if not ids:
        raise InputError(
            f"None of the model's classes ({_some(list(class_names.values()))}) is a category of {annotations.path} "
            f"({_some(list(categories.values()))}). Compile it with --class-names and the data set's names."
        )
    if dropped := [name for label, name in class_names.items() if label not in ids and name != "N/A"]:
        notes.append(f"Classes that are no category of {annotations.path} are left out: {_some(dropped)}.")
    if missed := [
        categories[category] for category in sorted(annotations.labelled & set(categories) - set(ids.values()))
    ]:
        notes.append(f"The model has no class for these categories, so their AP is 0: {_some(missed)}.")
    return ids, notes


def _by_name(class_names: Mapping[int, str], annotations: Annotations) -> dict[int, int]:
    ordered = sorted(annotations.categories)
    names = [_plain(annotations.categories[category]) for category in ordered]
    if names == [_plain(name) for name in class_names.values()]:  # the one case in which a name can repeat
        return dict(zip(class_names, ordered, strict=True))
    named: dict[str, list[int]] = {}
    for name, category in zip(names, ordered, strict=True):
        named.setdefault(name, []).append(category)
    ids = {}
    for label, name in class_names.items():
        fitting = named.get(_plain(name), []) if name != "N/A" else []
        # Some tools add an unused parent category with the name of its only child.
        fitting = [category for category in fitting if category in annotations.labelled] or fitting[-1:]
        if len(fitting) > 1:
            raise InputError(
                f"Categories {fitting} of {annotations.path} are all called {name!r}. Give each its own name."
            )
        if fitting:
            ids[label] = fitting[0]
    return ids


def _by_position(labels: list[int], ordered: list[int], annotations: Annotations) -> dict[int, int]:
    """The two ways in which training code numbers categories: in the order `ordered`, or by the id itself."""
    if len(ordered) != len(labels) and 0 not in annotations.labelled:
        ordered = [category for category in ordered if category != 0]  # a listed background
    if len(ordered) == len(labels):
        return dict(zip(labels, ordered, strict=True))
    if labels[0] == 1 and set(ordered) <= set(labels) and labels[-1] in ordered:
        return {category: category for category in ordered}
    return {}


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
