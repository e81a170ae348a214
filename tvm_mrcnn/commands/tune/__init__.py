"""Search for faster kernels on this machine or on others, and log them for `compile`."""

import argparse
import importlib.util
import math
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from tvm_mrcnn.commands.model_options import add_model_options
from tvm_mrcnn.errors import Error
from tvm_mrcnn.system import optional
from tvm_mrcnn.system.torchless import import_without_torch
from tvm_mrcnn.tuning import addresses


def main(argv: Sequence[str] | None = None) -> int:
    started, parser = time.monotonic(), _parser()
    args = parser.parse_args(argv)
    if args.minutes is not None and not 0 < args.minutes < math.inf:
        parser.error("--minutes must be above 0")
    if args.trials is not None and args.trials < 1:
        parser.error("--trials must be at least 1")
    if args.op and (args.weights or args.kernel):
        parser.error("--op tunes one operator without a model: leave out --weights and --kernel")
    if args.shape and not args.op:
        parser.error("--shape goes with --op")
    if bool(args.rpc) != bool(args.rpc_key):
        parser.error("--rpc and --rpc-key go together")
    if args.rpc and (args.export or args.results):
        parser.error("--rpc measures at once, and --export and --import later: choose one way")
    if args.search == "xgboost" and not importlib.util.find_spec("xgboost"):  # TVM would miss it only after a round
        raise Error(f"The search needs xgboost. {optional.advice('xgboost')} Or use --search random.")
    import_without_torch("tvm")
    from tvm_mrcnn.commands.tune import session

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C: report, and clear up
    try:
        return session.run(args, started)
    finally:
        signal.signal(signal.SIGTERM, before)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn tune", description=__doc__)
    add_model_options(parser)
    add = parser.add_argument_group("the search").add_argument
    add("--minutes", type=float, metavar="M", help="stop after this long (default: 10, unless --trials is given)")
    add("--trials", type=int, metavar="N", help="stop after this many candidates")
    add("--kernel", action="append", metavar="NAME", help="only this kernel of the table; * is a wildcard")
    add("--op", metavar="NAME", help="one operator: conv2d, modulated_deform_conv2d, roi_align or deform_roi_pool")
    add("--shape", metavar="N,C,H,W", help="that operator's input; --set gives its other settings")
    add("--search", choices=["xgboost", "random"], default="xgboost", help="default: xgboost")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--plot", type=Path, metavar="FILE", help="also draw latency against trials as a PNG, SVG or PDF")
    add = parser.add_argument_group("measuring on other machines").add_argument
    add("--rpc", type=addresses.address, metavar="HOST:PORT", help="the tracker whose workers measure")
    add("--rpc-key", metavar="KEY", help="the key of those workers")
    add("--export", type=Path, metavar="DIR", help="only build a round of candidates, with a script that measures them")
    add("--import", type=Path, dest="results", metavar="DIR", help="log the results of such a round")
    return parser
