"""Times an artifact from a decoded image to its masks, alone or beside other runtimes."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from tvm_mrcnn.artifact import LIBRARY, MANIFEST, WEIGHTS, Manifest
from tvm_mrcnn.benchmarks import context, race, report, scaling
from tvm_mrcnn.benchmarks.peers import PEERS
from tvm_mrcnn.commands.batch.files import Destinations
from tvm_mrcnn.commands.batch.replacement import replacing
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import read_picture
from tvm_mrcnn.runtime.checks import check_artifact
from tvm_mrcnn.system import host, optional
from tvm_mrcnn.system.terminal import printable, say

_SAMPLE = Path(__file__).parents[1] / "demo" / "sample.jpg"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn bench", description=__doc__)
    add = parser.add_argument
    add("artifact", type=Path, metavar="ARTIFACT", nargs="?", help="the folder that `compile` wrote")
    add("image", type=Path, metavar="IMAGE", nargs="?", default=_SAMPLE, help="default: the bundled sample")
    add("--json", type=Path, metavar="FILE", help="write the results, with every timing")
    add("--threads", type=_count, metavar="N", help="for each runtime (default: the CPUs that this process may use)")
    add("--runs", type=_count, default=10, metavar="N", help="timed runs of each runtime (default: 10)")
    add("--warmup", type=_count, default=2, metavar="N", help="runs before those (default: 2)")
    add("--kernels", type=_count, default=20, metavar="N", help="list the N slowest kernels (default: 20)")
    add = parser.add_argument_group("other runtimes").add_argument
    add("--peers", action="store_true", help=f"time {', '.join(PEERS)} too")
    add("--peer", action="append", choices=PEERS, metavar="NAME", help="time only this one of them; can be repeated")
    add("--weights", metavar="FILE", help="the checkpoint, if it is no longer where the manifest says")
    add("--avx2", action="store_true", help="hold the peers to AVX2 (default: if the artifact is built for no more)")
    add = parser.add_argument_group("changing sizes").add_argument
    add("--scaling", action="store_true", help="measure how time and memory follow the image's size")
    add("--sizes", type=_count, default=200, metavar="N", help="how many different sizes (default: 200)")
    add(
        "--beside", type=Path, action="append", default=[], metavar="ARTIFACT", help="the model at another working size"
    )
    add = parser.add_argument_group("without an artifact").add_argument
    add("--operators", action="store_true", help="time RoIAlign, deformable pooling and DCNv2 beside torchvision's")
    return parser


def _plan(args: argparse.Namespace, manifest: Manifest) -> race.Plan:
    peers = list(dict.fromkeys(args.peer or (PEERS if args.peers else ())))
    if args.scaling and peers:
        raise InputError("--scaling times the artifact alone. Run it and --peers one after the other.")
    if args.beside and not args.scaling:
        raise InputError("--beside belongs to --scaling. Add that.")
    if (args.weights or args.avx2) and not peers:
        raise InputError("--weights and --avx2 are for the peers. Add --peers.")
    avx2 = bool(peers) and context.needs_avx2_cap(manifest, asked=args.avx2)
    threads = args.threads or host.default_threads()
    return race.Plan(args.artifact, threads, args.runs, args.warmup, peers, args.weights, avx2)


def _operators(args: argparse.Namespace) -> int:
    if any((args.artifact, args.peers, args.peer, args.weights, args.avx2, args.scaling, args.beside)):
        raise InputError("--operators takes no artifact, and no options but --threads, --runs, --warmup and --json.")
    if args.json:
        Destinations([]).json_file(args.json)
    optional.require("torchvision", "bench --operators")
    from tvm_mrcnn.benchmarks import operators

    measured = operators.run(args.threads or host.default_threads(), args.runs, args.warmup, say)
    results = {"cpu": host.cpu_name(), **measured}
    print(results["cpu"], operators.text(results), sep="\n")
    _save(results, args.json)
    return 0 if all(row["same_answers"] for row in results["operators"]) else 1


def _save(results: dict, path: Path | None) -> None:
    if path:
        with replacing(path) as partial:
            partial.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args.operators:
        return _operators(args)
    if args.artifact is None:
        parser.error("give an ARTIFACT, or --operators")
    for folder in (*args.beside, args.artifact):
        check_artifact(folder, manifest := Manifest.read(folder))
    plan, picture = _plan(args, manifest), read_picture(args.image, manifest.channels).copy()
    if args.json:
        own = [folder / name for folder in (args.artifact, *args.beside) for name in (MANIFEST, LIBRARY, WEIGHTS)]
        checkpoints = [Path(name) for name in (args.weights, manifest.source.get("weights")) if name]
        Destinations([args.image, *own, *checkpoints]).json_file(args.json)

    results = context.describe(plan, manifest, args.image, picture)
    if args.scaling:
        results["scaling"] = scaling.run(plan, args.beside, args.sizes, picture, say)
    else:
        results |= race.run(plan, manifest, picture, say)
    print(*map(printable, report.text(results, args.kernels).split("\n")), sep="\n")
    _save(results, args.json)
    return 1 if not args.scaling and results["runtimes"][0].get("same_answers") is False else 0
