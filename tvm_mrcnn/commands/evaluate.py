"""Measure an artifact's COCO box, mask and keypoint AP, overall and per class."""

import argparse
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_mrcnn.coco.annotations import Annotations, key
from tvm_mrcnn.coco.results import merge_results
from tvm_mrcnn.coco.scoring import Scorer
from tvm_mrcnn.coco.table import format_scores
from tvm_mrcnn.coco.truth import Row
from tvm_mrcnn.commands.batch import labelled, options, pipeline
from tvm_mrcnn.commands.batch.detector import Detector
from tvm_mrcnn.commands.batch.files import Destinations
from tvm_mrcnn.commands.batch.inputs import Source
from tvm_mrcnn.commands.batch.replacement import replacing
from tvm_mrcnn.commands.batch.writers import coco_rows
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import Module
from tvm_mrcnn.system.terminal import printable, say


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn evaluate", description=__doc__)
    add = parser.add_argument
    add("artifact", metavar="ARTIFACT", help="the folder that `compile` wrote")
    add("annotations", type=Path, metavar="ANNOTATIONS", help="a COCO annotation file")
    add("images", type=Path, metavar="IMAGES", help="the folder of its images")
    add("--json", type=Path, metavar="FILE", help="write the scores")
    add("--compare", metavar="ARTIFACT", help="score a second artifact beside the first")
    add(
        "--results",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="merge and score these files from `predict --annotations`, and do not run ARTIFACT",
    )
    add(
        "--keypoint-sigmas",
        type=options.positive,
        nargs="+",
        metavar="S",
        help="the tolerance of each keypoint, if they are not COCO's 17",
    )
    options.add_hardware(parser)
    options.add_detection(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = options.parse(_parser(), argv)
    annotations = Annotations(args.annotations)
    scorer = Scorer(annotations, args.max_detections, args.keypoint_sigmas)
    names = [args.artifact, *filter(None, [args.compare])]
    if args.json:
        artifact_files = [path for name in names for path in Path(name).glob("*")]
        Destinations([args.annotations, *(args.results or ()), *artifact_files]).json_file(args.json)
    runs = [_merged(args, annotations)] if args.results else []
    skipped: dict[int | str, Source] = {}
    for note in scorer.remarks:
        say(note)
    with contextlib.ExitStack() as stack:
        # Everything that can fail does so before the first image is run.
        loaded = (
            Module.load(name, args.threads, args.device, max_pixels=args.max_pixels) for name in names[len(runs) :]
        )
        for detector in [Detector(stack.enter_context(module), args, annotations) for module in loaded]:
            sources = [s for s in labelled.sources_of(annotations, args.images) if s.image_id not in skipped]
            rows, failed = _detect(detector, sources)
            runs.append((rows, detector.has_masks))
            skipped |= {source.image_id: source for source in failed}
    if len(skipped) == len(annotations.pictures):
        raise InputError(f"No image of {args.annotations} could be used. Is {args.images} their folder?")
    scores = [{"artifact": name, **scorer.score(*run, skipped)} for name, run in zip(names, runs, strict=True)]
    for note in dict.fromkeys(scorer.unscored):
        say(note)
    _report(args, scores, len(annotations.pictures) - len(skipped), [s.file_name for s in skipped.values()])
    return 1 if skipped else 0


def _detect(detector: Detector, sources: list[Source]) -> tuple[list[Row], list[Source]]:
    rows: list[Row] = []
    outcome = pipeline.run(
        sources, detector, lambda frame, found: rows.extend(coco_rows(frame, found, detector.category_ids))
    )
    if outcome.interrupted:
        raise KeyboardInterrupt
    return rows, list(outcome.skipped)


def _merged(args: argparse.Namespace, annotations: Annotations) -> tuple[list[Row], bool]:
    if not args.compare and (unused := sorted(options.call_options(args).keys() - {"max_detections", "masks"})):
        raise InputError(f"With --results no model is run. Give --{unused[0].replace('_', '-')} to `predict`.")
    rows = merge_results(args.results, annotations)
    if empty := len(annotations.pictures) - len({key(row["image_id"]) for row in rows}):
        say(f"{empty} of {len(annotations.pictures)} images have no rows: nothing was found, or a shard is missing.")
    bare = sum("segmentation" not in row for row in rows)
    if 0 < bare < len(rows):
        say(f"No mask AP: {bare} of {len(rows)} rows have no mask.")
    return rows, not bare and not args.no_masks


def _report(args: argparse.Namespace, scores: list[dict[str, Any]], pictures: int, skipped: list[str]) -> None:
    models = args.artifact if len(scores) == 1 else f"A = {args.artifact}, B = {args.compare}"
    print(printable(f"{models} on {pictures} image(s)" + (f"; {len(skipped)} left out" if skipped else "")))
    print(format_scores(scores))
    if args.json:
        content = {"annotations": str(args.annotations), "pictures": pictures, "skipped": skipped, **scores[0]}
        if args.compare:
            content["compared"] = scores[1]
        with replacing(args.json) as partial:
            partial.write_text(json.dumps(content, indent=1) + "\n", encoding="ascii")
