"""Show that a refactor is pure: two checkouts must generate the same kernels and pack the same weights.

    python scripts/compare_builds.py OLD_CHECKOUT NEW_CHECKOUT --standins DIR --photos DIR --work DIR

`--standins` is a folder of checkpoints, each as NAME/model.* with an optional NAME/config.*. Builds that are already
in `--work` are kept, so the old checkout is built only once: delete WORK/new to build the new one again.
"""

import argparse
import difflib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

# Runs in either checkout. It takes the program just before code generation, and stops there unless it calibrates.
_BUILD = """
import hashlib, json, sys
from pathlib import Path
sys.modules["torch"] = None
from tvm_mrcnn import compile_model
from tvm_mrcnn.compiler import pipeline

out, options, generate = Path(sys.argv[1]), json.loads(sys.argv[2]), pipeline.executable

def note(program, *rest):
    texts = {name.name_hint: function.script() for name, function in program.module.functions_items()}
    weights = (f"{name} {x.dtype} {x.shape} {hashlib.sha256(x.tobytes()).hexdigest()}" for name, x in program.weights)
    (out / "last.json").write_text(json.dumps({**texts, "weights": "\\n".join(weights)}))
    return generate(program, *rest) if "calibrate" in options else sys.exit()

pipeline.executable = note
out.mkdir(parents=True, exist_ok=True)
compile_model(out=out / "artifact", **options)
"""


def cases(standins: Path, photos: Path) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {
        "demo": {},
        "demo-int8": {"precision": "int8", "calibrate": str(photos.resolve())},
        "demo-cuda": {"precision": "fp16", "target": "cuda:sm_86"},
    }
    for weights in sorted(standins.resolve().glob("*/model.*")):
        config = next(map(str, weights.parent.glob("config.*")), None)
        found[weights.parent.name] = {"model": str(weights), "config": config, "min_size": 320, "max_size": 512}
    return found


def built(checkout: Path, out: Path, options: dict[str, Any]) -> dict[str, str]:
    """The text of each function, and a description of the weights."""
    if not (out / "build.json").is_file():
        environment = {**os.environ, "PYTHONPATH": str(checkout.resolve())}
        command = [sys.executable, "-c", _BUILD, str(out.resolve()), json.dumps(options)]
        subprocess.run(command, cwd=checkout, env=environment, check=True)
        (out / "last.json").rename(out / "build.json")
    return json.loads((out / "build.json").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("old", "new"):
        parser.add_argument(name, type=Path)
    for name in ("--standins", "--photos", "--work"):
        parser.add_argument(name, type=Path, required=True, metavar="DIR")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="such as demo, demo-int8, demo-cuda or a NAME")
    args, differing = parser.parse_args(), 0
    for case, options in cases(args.standins, args.photos).items():
        if args.only and case not in args.only:
            continue
        old, new = (built(getattr(args, side), args.work / side / case, options) for side in ("old", "new"))
        changed = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
        print(f"{case}: {len(changed)} of {len(old)} parts differ" if changed else f"{case}: the same", flush=True)
        for name in changed:
            lines = (side.get(name, "").splitlines() for side in (old, new))
            difference = difflib.unified_diff(next(lines), next(lines), f"old {name}", f"new {name}", n=0, lineterm="")
            print(*(line[:200] for line in list(difference)[:12]), sep="\n")
        differing += bool(changed)
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
