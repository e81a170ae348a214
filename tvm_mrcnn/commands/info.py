"""Show an artifact's source, classes, settings and checksum, and what a machine needs to run it."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from tvm_mrcnn.artifact import Manifest, info
from tvm_mrcnn.runtime.checks import check_fields
from tvm_mrcnn.system.terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn info", description=__doc__)
    parser.add_argument("artifact", type=Path, metavar="ARTIFACT", help="the folder that `compile` wrote")
    parser.add_argument("--json", action="store_true", help="print it as JSON, with the keys of Module.info")
    args = parser.parse_args(argv)
    manifest = Manifest.read(folder := args.artifact.expanduser())
    check_fields(folder, manifest)
    facts = info.describe(manifest)
    if args.json:
        print(json.dumps(facts, indent=1))
        return 0
    rows = {
        "Source": [f"{name}: {value}" for name, value in facts["source"].items() if value],
        "Target": [facts["target"]],
        "Precision": [facts["precision"]],
        "Needs": [f"Linux, and {info.hardware(manifest)}"],
        "Checksum": [facts["checksum"]],
        "Versions": [", ".join(f"{name} {version}" for name, version in facts["versions"].items())],
        "Outputs": [", ".join(facts["outputs"])],
        "Classes": [", ".join(f"{label} {name}" for label, name in facts["classes"].items())],
        "Settings": [f"{name}={json.dumps(value)}" for name, value in facts["settings"].items()],
    }
    for title, lines in rows.items():
        for index, line in enumerate(filter(None, lines)):
            print(printable(f"{'' if index else title:11}{line}"))
    return 0
