"""An artifact against torchvision itself, on the user's photos."""

import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path

from tvm_mrcnn import agreement
from tvm_mrcnn.commands.batch.inputs import Source, find_sources
from tvm_mrcnn.commands.batch.progress import Progress
from tvm_mrcnn.commands.checks import Finding
from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.runtime import Module
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.runtime.pictures import Reading
from tvm_mrcnn.system.terminal import say

_REFERENCE = "tvm_mrcnn.reference"


def find_photos(folder: str) -> list[Source]:
    """Raises what can be raised before any long step."""
    if not importlib.util.find_spec(_REFERENCE):
        raise Error("--images needs torchvision and the full tvm-mrcnn. Run it on the machine that compiles.")
    sources = [source for source in find_sources([folder]) if not source.is_video]
    if not any(source.problem is None for source in sources):
        raise InputError(f"{sources[0].problem if sources else f'{folder} holds no images.'} Give --images photos.")
    return sources


def against_torchvision(engine: Engine, sources: list[Source], weights: str | None) -> Finding:
    engine.manifest.require_detector(engine.folder)
    compare = _comparer(engine, weights)
    reports, skipped = [], 0
    with Progress(len(sources)) as progress:
        for source in sources:
            try:
                reports.append(report := compare(source.path))
            except InputError as error:
                say(f"Skipped: {source.problem or error}")
                skipped += 1
            else:
                if not report.ok:
                    say(f"{source.path}: {report}")
            progress.advance()
    total = _pooled(reports, engine.manifest.precision)
    text = f"{total.pictures} compared with torchvision, {total}"
    if skipped:
        text += f". {skipped} could not be read"
    if vacuous := not total.expected and not total.found:
        text += ". That shows nothing: give photos in which the model finds something"
    return Finding(total.ok and not skipped and not vacuous, text)


def _comparer(engine: Engine, weights: str | None) -> Callable[[Path], agreement.Report]:
    reference, manifest, module = importlib.import_module(_REFERENCE), engine.manifest, Module(engine)
    model = reference.source_model(reference.source_spec(manifest, weights))

    def compare(path: Path) -> agreement.Report:
        picture = Reading.of(manifest).read(path)
        expected = reference.detect(model, picture, manifest.config["mask_threshold"])
        return agreement.compare(module(picture), expected, manifest.precision)

    return compare


def _mean_over_matches(reports: list[agreement.Report], name: str) -> float | None:
    parts = [(getattr(r, name), max(r.expected_matched, r.found_matched)) for r in reports]
    parts = [(value, pairs) for value, pairs in parts if value is not None]
    return sum(value * pairs for value, pairs in parts) / sum(pairs for _, pairs in parts) if parts else None


def _pooled(reports: list[agreement.Report], precision: str) -> agreement.Report:
    """Reports are pooled, not results: torchvision's full-size masks would fill the memory."""
    counts = [
        sum(getattr(report, name) for report in reports)
        for name in ("pictures", "expected", "expected_matched", "found", "found_matched")
    ]
    mask_iou, keypoints = (_mean_over_matches(reports, name) for name in ("mask_iou", "keypoints"))
    edge, score = (max((getattr(r, name) for r in reports), default=0.0) for name in ("edge_error", "score_error"))
    pictures, expected, expected_matched, found, found_matched = counts
    return agreement.Report(
        precision, pictures, expected, expected_matched, found, found_matched, mask_iou, edge, score, keypoints
    )
