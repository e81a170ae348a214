"""Measure an artifact's COCO box and mask AP, overall and per class."""

import argparse
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_mrcnn.coco.annotations import Annotations, key
from tvm_mrcnn.coco.categories import map_categories
from tvm_mrcnn.coco.results import merge_results
from tvm_mrcnn.coco.scoring import Row, Scorer
from tvm_mrcnn.coco.table import format_scores
from tvm_mrcnn.commands.batch import labelled, options, pipeline
from tvm_mrcnn.commands.batch.files import Destinations, replacing
from tvm_mrcnn.commands.batch.inputs import Source
from tvm_mrcnn.commands.batch.writers import coco_rows
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import Module
from tvm_mrcnn.system.terminal import printable, say


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn evaluate", description=__doc__)
    add = parser.add_argument
    add("artifact", metavar="ARTIFACT", help="the folder that `compile` wrote")
    add("annotations", type=Path, metavar="ANNOTATIONS", help="a COCO annotation file")
    add("images", type=Path, metavar="IMAGES", help="the folder of its pictures")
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
    options.add_hardware(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    annotations = Annotations(args.annotations)
    scorer = Scorer(annotations)
    names = [args.artifact, *filter(None, [args.compare])]
    if args.json:
        artifact_files = [path for name in names for path in Path(name).glob("*")]
        Destinations([args.annotations, *(args.results or ()), *artifact_files]).json_file(args.json)
    runs = [_merged(args.results, annotations)] if args.results else []
    skipped: dict[int | str, Source] = {}
    with contextlib.ExitStack() as stack:
        # Everything that can fail does so before the first picture is run.
        modules = [stack.enter_context(Module.load(name, args.threads, args.device)) for name in names[len(runs) :]]
        for module, (category_ids, notes) in [(m, map_categories(m.class_names, annotations)) for m in modules]:
            for note in notes:
                say(note)
            sources = [s for s in labelled.sources_of(annotations, args.images) if s.image_id not in skipped]
            rows, failed = _detect(module, sources, category_ids)
            runs.append((rows, module.has_masks))
            skipped |= {source.image_id: source for source in failed}
    if len(skipped) == len(annotations.pictures):
        raise InputError(f"No picture of {args.annotations} could be used. Is {args.images} their folder?")
    if 0 < scorer.without_mask < len(annotations.objects):
        say(f"{scorer.without_mask} labelled object(s) have no mask. Mask AP ignores what is found in their boxes.")
    scores = [{"artifact": name, **scorer.score(*run, skipped)} for name, run in zip(names, runs, strict=True)]
    _report(args, scores, len(annotations.pictures) - len(skipped), [s.file_name for s in skipped.values()])
    return 1 if skipped else 0


def _detect(module: Module, sources: list[Source], category_ids: dict[int, int]) -> tuple[list[Row], list[Source]]:
    rows: list[Row] = []
    outcome = pipeline.run(
        sources, module.channels, module, lambda frame, found: rows.extend(coco_rows(frame, found, category_ids))
    )
    if outcome.interrupted:
        raise KeyboardInterrupt
    return rows, outcome.skipped


def _merged(paths: list[Path], annotations: Annotations) -> tuple[list[Row], bool]:
    rows = merge_results(paths, annotations)
    if empty := len(annotations.pictures) - len({key(row["image_id"]) for row in rows}):
        say(f"{empty} of {len(annotations.pictures)} pictures have no rows: nothing was found, or a shard is missing.")
    return rows, all(row.get("segmentation") for row in rows)


def _report(args: argparse.Namespace, scores: list[dict[str, Any]], pictures: int, skipped: list[str]) -> None:
    models = args.artifact if len(scores) == 1 else f"A = {args.artifact}, B = {args.compare}"
    print(printable(f"{models} on {pictures} picture(s)" + (f"; {len(skipped)} left out" if skipped else "")))
    print(format_scores(scores))
    if args.json:
        content = {"annotations": str(args.annotations), "pictures": pictures, "skipped": skipped, **scores[0]}
        if args.compare:
            content["compared"] = scores[1]
        with replacing(args.json) as partial:
            partial.write_text(json.dumps(content, indent=1) + "\n", encoding="ascii")
