"""Run an artifact on images, folders, patterns and videos."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

from tvm_mrcnn.coco.annotations import Annotations
from tvm_mrcnn.commands.batch import inputs, labelled, options, pipeline, writers
from tvm_mrcnn.commands.batch.detector import Detector
from tvm_mrcnn.commands.batch.files import Destinations
from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.runtime import Detections, Module
from tvm_mrcnn.system.terminal import say

# AP is measured with every weak detection, and people do not want to look at those.
_SHOWN_SCORE = 0.5


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn predict", description=__doc__)
    add = parser.add_argument
    add("artifact", metavar="ARTIFACT", help="the folder that `compile` wrote")
    add("inputs", metavar="INPUT", nargs="+", help="an image, a video, a folder, or a pattern such as 'a/**/*.jpg'")
    add(
        "--threshold",
        type=options.score,
        metavar="S",
        help=f"keep scores over S (default: the artifact's for --json, {_SHOWN_SCORE} for all else)",
    )
    add("--classes", nargs="+", action="extend", metavar="CLASS", help="look only for these, by name or id")
    add("--every", type=options.count, default=1, metavar="N", help="run every Nth frame of a video")
    add("--annotations", type=Path, metavar="FILE", help="take image and category ids from this COCO file")
    add("--shard", type=inputs.shard, default=slice(None), metavar="I/N", help="run every Nth input, from the Ith")
    options.add_hardware(parser)
    add = parser.add_argument_group("outputs", "Without any, a line per image is printed.").add_argument
    add("--json", type=Path, metavar="FILE", help="COCO results")
    add("--jsonl", type=Path, metavar="FILE", help="a line per image or frame, as it is done; - is standard output")
    add("--csv", type=Path, metavar="FILE", help="a row per object, with its box, area and centroid")
    add("--geojson", type=Path, metavar="DIR", help="polygons for QuPath or QGIS; in map coordinates for a GeoTIFF")
    add("--simplify", type=options.positive, default=0, metavar="PIXELS", help="let those polygons be so far off")
    add("--draw", type=Path, metavar="DIR", help="the images and videos with their detections drawn")
    add("--masks", type=Path, metavar="DIR", help="a PNG per image whose pixels number its detections")
    options.add_detection(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = options.parse(_parser(), argv)
    with Module.load(args.artifact, args.threads, args.device, max_pixels=args.max_pixels) as module:
        annotations = Annotations(args.annotations) if args.annotations else None
        detector = Detector(module, args, annotations, args.classes, args.threshold)
        sources = inputs.find_sources(args.inputs, [folder for folder in (args.draw, args.masks) if folder])
        if annotations:
            sources = labelled.identify(sources, annotations)
        outcome = _run(args, detector, sources[args.shard], _writers(args, detector, sources))
    _summarize(args, outcome)
    return 130 if outcome.interrupted else 1 if outcome.skipped else 0


def _run(
    args: argparse.Namespace, detector: Detector, sources: list[inputs.Source], outputs: list[writers.Writer]
) -> pipeline.Outcome:
    def write(frame: pipeline.Frame, found: Detections) -> None:
        shown = found[found.confidence >= _SHOWN_SCORE] if args.threshold is None else found
        for output in outputs:
            output.write(frame, found if isinstance(output, writers.CocoResults) else shown)

    try:
        for output in outputs:
            if not sources and isinstance(output, writers.RowFile):  # more shards than inputs: each leaves its file
                output.begin()
        outcome = pipeline.run(sources, detector, write, args.every)
        while outputs:  # a video can still fail as it is closed, so the row files come last
            outputs.pop().close(complete=not outcome.interrupted)
    finally:
        for output in outputs:
            with contextlib.suppress(Error, OSError):  # the first error is the one to report
                output.close(complete=False)
    return outcome


def _writers(args: argparse.Namespace, detector: Detector, sources: list[inputs.Source]) -> list[writers.Writer]:
    """Paths are settled for all sources, not only this shard's, so that shards can share their output folders."""
    if args.masks and not detector.has_masks:
        cause = "--no-masks turns masks off" if args.no_masks else f"{args.artifact} has no mask head"
        raise InputError(f"{cause}. Leave --masks out.")
    if args.simplify and not args.geojson:
        raise InputError("--simplify is for the polygons of --geojson. Give that too.")
    own = detector.module.path.iterdir()
    places = Destinations([*(source.path for source in sources), *own, *filter(None, [args.annotations])])
    readable = [source for source in sources if not source.problem]
    outputs: list[writers.Writer] = []
    if args.json:
        outputs.append(writers.CocoResults(places.json_file(args.json), detector.category_ids))
    if args.jsonl:
        path = args.jsonl if args.jsonl == writers.STANDARD_OUTPUT else places.json_file(args.jsonl, "--jsonl")
        outputs.append(writers.JsonLines(path, detector.category_ids))
    if args.csv:
        outputs.append(writers.Table(places.json_file(args.csv, "--csv"), readable, detector.class_names.values()))
    if args.geojson:
        paths = places.mirror(readable, args.geojson, "--geojson", writers.Features.suffix)
        outputs.append(writers.Features(paths, args.simplify))
    if args.draw:
        outputs.append(writers.Drawings(places.mirror(readable, args.draw, "--draw", writers.Drawings.suffix)))
    if args.masks:
        paths = places.mirror(readable, args.masks, "--masks", writers.MaskMaps.suffix)
        outputs.append(writers.MaskMaps(paths, args.max_pixels))
    return outputs or [writers.Lines()]


def _summarize(args: argparse.Namespace, outcome: pipeline.Outcome) -> None:
    parts = [f"{'Interrupted after' if outcome.interrupted else 'Ran'} {outcome.pictures} image(s)"]
    if outcome.pictures:
        parts[0] += f" at {outcome.rate:.2f}/s"
        shown = [path for path in (args.jsonl, args.csv, args.geojson, args.draw, args.masks) if path]
        written = [str(path) for path in (args.json, *shown) if path not in (None, writers.STANDARD_OUTPUT)]
        if written and not outcome.interrupted:
            parts.append(f"Wrote {', '.join(written)}")
        if args.threshold is None and (shown or not args.json):
            parts.append(f"Scores under {_SHOWN_SCORE} are not shown; --threshold changes that")
    if outcome.skipped:
        parts.append(f"Skipped {len(outcome.skipped)} input(s)")
    say(". ".join(parts) + ".")
