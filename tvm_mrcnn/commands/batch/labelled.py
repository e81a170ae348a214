"""Ties sources to the images of a COCO annotation file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from tvm_mrcnn.coco.annotations import Annotations, Id
from tvm_mrcnn.commands.batch.inputs import Source
from tvm_mrcnn.errors import InputError


def identify(sources: Sequence[Source], annotations: Annotations) -> list[Source]:
    """The sources with the ids, names and sizes that they have in `annotations`."""
    owners: dict[Id, Source] = {}
    identified = []
    for source in sources:
        entry, problem = annotations.find(str(source.path.absolute())), source.problem
        if entry is None:
            problem = problem or f"{source.path} matches no single file_name in {annotations.path}."
        elif not problem and (owner := owners.setdefault(entry.id, source)) is not source:
            raise InputError(
                f"{owner.path} and {source.path} both match {entry.file_name} in {annotations.path}. Give one."
            )
        known = source if entry is None else Source(source.path, entry.id, entry.file_name, entry.shape)
        identified.append(dataclasses.replace(known, problem=problem))
    return identified


def sources_of(annotations: Annotations, folder: Path) -> list[Source]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that holds the images of {annotations.path}.")
    entries = annotations.pictures.values()
    return [Source(annotations.locate(entry, folder), entry.id, entry.file_name, entry.shape) for entry in entries]
