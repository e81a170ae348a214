"""Check that an artifact is whole, fits this machine, and gives the answers that it gave when it was compiled."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from tvm_mrcnn.commands.batch import options
from tvm_mrcnn.commands.checks import Finding, device, photos
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.system.terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn verify", description=__doc__)
    add = parser.add_argument
    add("artifact", type=Path, metavar="ARTIFACT", help="the folder that `compile` wrote")
    add("--images", metavar="DIR", help="also compare with torchvision on these photos")
    add("--weights", metavar="FILE", help="the checkpoint for --images, if it is no longer where the manifest says")
    options.add_hardware(parser)
    args = parser.parse_args(argv)
    if args.weights and args.images is None:
        raise InputError("--weights belongs to --images. Add that.")
    failed = False
    for subject, finding in _findings(args):
        print(printable(f"{'ok' if finding.ok else 'FAILED':7}{subject}: {finding.text}"), flush=True)
        failed |= not finding.ok
    return int(failed)


def _findings(args: argparse.Namespace) -> Iterator[tuple[str, Finding]]:
    sources = None if args.images is None else photos.find_photos(args.images)
    yield "Files", device.files(args.artifact.expanduser())
    with contextlib.closing(Engine(args.artifact, args.threads, args.device)) as engine:
        yield "Machine", device.machine(engine)
        yield "Built-in image", device.built_in_image(engine)
        if sources:
            yield "Photos", photos.against_torchvision(engine, sources, args.weights)
