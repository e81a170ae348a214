"""Write one folder with all that a device needs: the artifact, a runtime-only wheel and the C API."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from tvm_mrcnn.deployment import folder
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.system.terminal import printable, say


def _python(text: str) -> str:
    if not (match := re.fullmatch(r"(3\.[1-9][0-9])(\.[0-9]+)?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a Python version from 3.10 on, such as 3.11")
    return match[1]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn pack", description=__doc__)
    add = parser.add_argument
    add("artifact", type=Path, metavar="ARTIFACT", help="the folder that `compile` wrote")
    add("-o", "--out", type=Path, required=True, metavar="DIR", help="a new folder, or one that `pack` wrote")
    add("--offline", action="store_true", help="add the dependencies' wheels, for a device with no network")
    add(
        "--python",
        type=_python,
        metavar="3.X",
        help="the device's Python, for --offline (default: its JetPack's, or this one)",
    )
    args = parser.parse_args(argv)
    if args.python and not args.offline:
        raise InputError("--python belongs to --offline. The wheel itself serves every Python from 3.10 on.")
    readme = folder.write(args.artifact.expanduser(), args.out, args.offline, args.python, say)
    size = sum(path.stat().st_size for path in args.out.rglob("*") if path.is_file())
    print(*map(printable, [f"Packed {args.out} ({size / 1e6:.0f} MB)", *readme.splitlines()]), sep="\n")
    return 0
