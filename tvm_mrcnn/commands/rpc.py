"""Start the tracker or a worker for `tune --rpc`. A worker runs whatever it is sent: use a network that you trust."""

import argparse
from collections.abc import Sequence

from tvm_mrcnn.system.torchless import import_without_torch
from tvm_mrcnn.tuning import addresses


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tvm-mrcnn rpc", description=__doc__)
    roles = parser.add_subparsers(dest="role", required=True)
    tracker = roles.add_parser("tracker", help="hand workers out to tuning runs")
    tracker.add_argument("--port", type=addresses.port, default=9190, help="default: %(default)s")
    worker = roles.add_parser("worker", help="measure kernels on this machine")
    worker.add_argument("--port", type=addresses.port, help="default: the first free one from 9091")
    worker.add_argument("--tracker", type=addresses.address, default="127.0.0.1:9190", metavar="HOST:PORT")
    worker.add_argument("--key", required=True, help="one word, shared by the workers of one kind of hardware")
    for role in (tracker, worker):
        role.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.role == "worker" and (args.key.split() != [args.key] or not args.key.isascii()):
        parser.error("--key must be one word, in ASCII")

    import_without_torch("tvm")
    from tvm_mrcnn.tuning import servers

    if args.role == "tracker":
        servers.run_tracker(args.host, args.port)
    return servers.run_worker(args.host, args.port, args.tracker, args.key)
