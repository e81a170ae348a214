"""Run an artifact on pictures, folders, patterns and videos."""

import argparse
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tvm_mrcnn.coco.annotations import Annotations
from tvm_mrcnn.coco.categories import map_categories
from tvm_mrcnn.commands.batch import inputs, labelled, options, pipeline, writers
from tvm_mrcnn.commands.batch.files import Destinations
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import Detections, Module
from tvm_mrcnn.system.terminal import say

# AP is measured with every weak detection, and people do not want to look at those.
_SHOWN_SCORE = 0.5


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn predict", description=__doc__)
    add = parser.add_argument
    add("artifact", metavar="ARTIFACT", help="the folder that `compile` wrote")
    add("inputs", metavar="INPUT", nargs="+", help="a picture, a video, a folder, or a pattern such as 'a/**/*.jpg'")
    add("--json", type=Path, metavar="FILE", help="write COCO results")
    add("--draw", type=Path, metavar="DIR", help="write the pictures and videos with their detections drawn")
    add("--masks", type=Path, metavar="DIR", help="write a PNG per picture whose pixels number its detections")
    add(
        "--threshold",
        type=options.score,
        metavar="S",
        help=f"keep scores over S (default: the artifact's for --json, {_SHOWN_SCORE} for all else)",
    )
    add("--classes", nargs="+", action="extend", metavar="NAME", help="keep only these classes")
    add("--max-detections", type=int, metavar="N", help="per picture, of all classes (default: the artifact's)")
    add("--annotations", type=Path, metavar="FILE", help="take image and category ids from this COCO file")
    add("--shard", type=inputs.shard, default=slice(None), metavar="I/N", help="run every Nth input, from the Ith")
    options.add_hardware(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    with Module.load(args.artifact, args.threads, args.device) as module, contextlib.ExitStack() as stack:
        labels = options.class_ids(module, args.classes) if args.classes else None
        sources, category_ids = inputs.find_sources(args.inputs, [d for d in (args.draw, args.masks) if d]), None
        if args.annotations:
            annotations = Annotations(args.annotations)
            sources = labelled.identify(sources, annotations)
            category_ids, notes = map_categories(module.class_names, annotations)
            for note in notes:
                say(note)
        outputs = [stack.enter_context(contextlib.closing(w)) for w in _writers(args, module, sources, category_ids)]

        def detect(pixels: np.ndarray) -> Detections:
            found = module(pixels, score_threshold=args.threshold, max_detections=args.max_detections)
            return found if labels is None else found[np.isin(found.class_id, labels)]

        def write(frame: pipeline.Frame, found: Detections) -> None:
            for output in outputs:
                output.write(frame, found)

        outcome = pipeline.run(sources[args.shard], module.channels, detect, write)
    _summarize(args, outcome)
    return 130 if outcome.interrupted else 1 if outcome.skipped else 0


def _writers(
    args: argparse.Namespace, module: Module, sources: list[inputs.Source], category_ids: Mapping[int, int] | None
) -> list[writers.Writer]:
    """Paths are settled for all sources, not only this shard's, so that shards can share their output folders."""
    if args.masks and not module.has_masks:
        raise InputError(f"{args.artifact} has no mask head. Leave --masks out.")
    places = Destinations([*(s.path for s in sources), *module.path.iterdir(), *filter(None, [args.annotations])])
    readable = [source for source in sources if not source.problem]
    shown = _SHOWN_SCORE if args.threshold is None else 0.0
    results = writers.CocoResults(places.json_file(args.json), category_ids) if args.json else None
    outputs: list[writers.Writer] = [results] if results else []
    for option, folder, kind in (("--draw", args.draw, writers.Drawings), ("--masks", args.masks, writers.MaskMaps)):
        if folder:
            outputs.append(kind(places.mirror(readable, folder, option, [kind.suffix(s) for s in readable]), shown))
    if results and not sources[args.shard]:  # more shards than inputs: each still leaves its file
        results.begin()
    return outputs or [writers.Lines(shown)]


def _summarize(args: argparse.Namespace, outcome: pipeline.Outcome) -> None:
    parts = [f"{'Interrupted after' if outcome.interrupted else 'Ran'} {outcome.pictures} picture(s)"]
    if outcome.pictures:
        parts[0] += f" at {outcome.rate:.2f}/s"
        if written := [str(path) for path in (args.json, args.draw, args.masks) if path]:
            parts.append(f"Wrote {', '.join(written)}")
        if args.threshold is None and (args.draw or args.masks or not args.json):
            parts.append(f"Scores under {_SHOWN_SCORE} are not shown; --threshold changes that")
    if outcome.skipped:
        parts.append(f"Skipped {len(outcome.skipped)} input(s)")
    say(". ".join(parts) + ".")
