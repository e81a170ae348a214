"""Compile a trained Mask R-CNN into an artifact that `Module.load` runs without PyTorch."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from tvm_mrcnn.commands.model_options import add_model_options, parsed_settings
from tvm_mrcnn.system.terminal import say
from tvm_mrcnn.system.torchless import import_without_torch


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn compile", description=__doc__)
    parser.add_argument("checkpoint", nargs="?", metavar="CHECKPOINT", help="the same as --weights")
    parser.add_argument("--device", help=argparse.SUPPRESS)  # as other tools call the target
    add_model_options(parser)
    parser.add_argument(
        "-o", "--out", type=Path, default=Path("artifacts/model"), metavar="DIR", help="default: %(default)s"
    )
    args = parser.parse_args(argv)
    if args.device:
        parser.error("an artifact is compiled for a target: in place of --device, use --target cuda or --target cpu")
    if args.checkpoint and args.weights:
        parser.error("give the checkpoint once: by itself, or with --weights")
    args.weights = args.weights or args.checkpoint
    settings, started = parsed_settings(args.set), time.monotonic()

    def progress(step: str) -> None:
        say(f"[{time.monotonic() - started:4.0f} s] {step}")

    def notice(text: str) -> None:
        say(f"notice: {text}")

    import_without_torch("tvm")
    from tvm_mrcnn.commands import summary
    from tvm_mrcnn.commands.model_reading import read_model
    from tvm_mrcnn.compiler import build, logs

    target = build.check_request(args.target, args.precision, args.out)
    records = logs.load(target, args.tuning_logs, notice)
    spec = read_model(args, settings, progress, say)
    manifest = build.build_artifact(
        spec, target, args.precision, args.out, progress, records=records, notice=notice, calibrate=args.calibrate
    )
    progress("Done")
    print(summary.describe(spec, manifest, args.out))
    return 0
