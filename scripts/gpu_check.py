"""Check and time prebuilt CUDA artifacts beside torchvision, on a machine with a GPU, torch and no network.

    python scripts/gpu_check.py build build/gpu-kit --target cuda:sm_90    # where tvm_mrcnn is installed
    python scripts/gpu_check.py run build/gpu-kit --json results.json      # on the GPU, in a copy of this repository

docs/cuda.md says what it measures.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[1]), str(Path(__file__).resolve().parent)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    build, run = commands.add_parser("build"), commands.add_parser("run")
    for command in (build, run):
        command.add_argument("kit", type=Path, help="the kit's folder")
    build.add_argument("--target", default="cuda:sm_90", help="default: %(default)s")
    build.add_argument("--python", default="3.12", help="the GPU machine's version (default: %(default)s)")
    build.add_argument("--small", action="store_true", help="tiny sizes, to try the script itself")
    run.add_argument("--json", type=Path, metavar="FILE", help="rewritten after each measurement")
    run.add_argument("--seconds", type=float, default=3.0, help="per timing (default: %(default)s)")
    run.add_argument("--torch-device", default="cuda", help="where torchvision runs (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.command == "build":
        from gpu_kit import building

        building.build(args.kit, args.target, args.python, args.small)
        return 0
    sys.path.append(str(args.kit.resolve() / "site"))  # last, so that an installed TVM keeps its own FFI package
    from tvm_mrcnn.runtime import libraries

    libraries.BUNDLED = args.kit.resolve() / "lib"
    libraries.load_runtime()  # before torch, for which the FFI package would compile an extension
    from gpu_kit import running

    return running.run(args.kit, args.torch_device, args.seconds, args.json)


if __name__ == "__main__":
    from tvm_mrcnn.commands import ending

    ending.run(main)
