"""Compile a trained Mask R-CNN into an artifact that `Module.load` runs without PyTorch."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tvm_mrcnn.commands.model_options import add_model_options, parsed_settings
from tvm_mrcnn.system.torchless import import_without_torch


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn compile", description=__doc__)
    add_model_options(parser)
    parser.add_argument(
        "-o", "--out", type=Path, default=Path("artifacts/model"), metavar="DIR", help="default: %(default)s"
    )
    args = parser.parse_args(argv)
    settings, started = parsed_settings(args.set), time.monotonic()

    def progress(step: str) -> None:
        print(f"[{time.monotonic() - started:4.0f} s] {step}", file=sys.stderr, flush=True)

    def notice(text: str) -> None:
        print(f"notice: {text}", file=sys.stderr)

    import_without_torch("tvm")
    from tvm_mrcnn.commands import summary
    from tvm_mrcnn.compiler import build, logs

    target = build.check_request(args.target, args.precision, args.out)
    records = logs.load(target, args.tuning_logs, notice)
    progress(f"Reading {args.weights}" if args.weights else "No --weights given: reading the bundled demo model")
    weights = args.weights or "demo"
    spec = build.load_spec(
        weights, args.config, args.min_size, args.max_size, settings, args.class_names, weights_key=args.weights_key
    )
    for doubt in build.doubts(spec):
        print(f"warning: {doubt}", file=sys.stderr)
    manifest = build.build_artifact(
        spec, target, args.precision, args.out, progress, records=records, notice=notice, calibrate=args.calibrate
    )
    progress("Done")
    print(summary.describe(spec, manifest, args.out))
    return 0
