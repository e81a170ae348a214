"""Check and time prebuilt CUDA artifacts beside torchvision, on a machine with a GPU, torch and no network.

    python scripts/gpu_check.py build build/gpu-kit --target cuda:sm_90    # where tvm_mrcnn is installed
    python scripts/gpu_check.py run build/gpu-kit --out results            # on the GPU, in a copy of this repository

docs/cuda.md says what it measures.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[1]), str(Path(__file__).resolve().parent)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    build, run = commands.add_parser("build", help="make the kit"), commands.add_parser("run", help="run its jobs")
    job = commands.add_parser("job", help="one job, as `run` starts it")
    for command in (build, run, job):
        command.add_argument("kit", type=Path, help="the kit's folder")
    add = build.add_argument
    add("--target", default="cuda:sm_90", help="default: %(default)s")
    add("--cpu-target", default="x86-64-v3", help="the GPU machine's CPU (default: %(default)s)")
    add("--python", default="3.12", help="the GPU machine's version (default: %(default)s)")
    add("--trials", type=int, default=120, help="candidate kernels to carry for tuning (default: %(default)s)")
    add("--small", action="store_true", help="tiny sizes and a slim network, to try the script itself")
    add = run.add_argument
    add("--out", type=Path, default=Path("gpu-results"), help="for results and logs (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="rewritten after each measurement (default: OUT/results.json)")
    add("--only", action="append", metavar="JOB", help="run this job; * is a wildcard")
    add("--minutes", type=float, default=math.inf, help="for all jobs together (default: no limit)")
    add("--job-minutes", type=float, default=3.0, help="for each job (default: %(default)s)")
    for command in (run, job):
        command.add_argument("--seconds", type=float, default=2.0, help="per timing (default: %(default)s)")
        command.add_argument("--torch-device", default="cuda", help="where torchvision runs (default: %(default)s)")
    job.add_argument("name")
    job.add_argument("rows", type=Path, help="the file to write them to")
    job.add_argument("--untimed", action="store_true", help="check answers only")
    args = parser.parse_args(argv)
    if args.command == "build":
        from gpu_kit import building

        building.build(args.kit, args.target, args.cpu_target, args.python, args.trials, args.small)
        return 0
    from gpu_kit import bench, running

    if args.command == "run":
        return running.run(args)
    from tvm_mrcnn.runtime import libraries

    sys.path.append(str(args.kit.resolve() / "site"))  # last, so that an installed TVM keeps its own FFI package
    libraries.BUNDLED = args.kit.resolve() / "lib"
    libraries.load_runtime()  # before torch, for which the FFI package would compile an extension
    running.job(
        args.name, bench.Bench(args.kit.resolve(), args.torch_device, args.seconds, not args.untimed), args.rows
    )
    return 0


if __name__ == "__main__":
    from tvm_mrcnn.commands import ending

    ending.run(main)
