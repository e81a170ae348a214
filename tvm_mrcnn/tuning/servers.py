"""TVM's RPC tracker and server, run in the foreground."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from tvm.rpc import server, tracker

from tvm_mrcnn.errors import Error
from tvm_mrcnn.system import host as this_host
from tvm_mrcnn.tuning import remote

_WORKER_PORTS = range(9091, 9190)


def run_tracker(host: str, port: int) -> NoReturn:
    _end_on_interrupt()
    state = _listening(tracker.PopenTrackerServerState, host, range(port, port + 1))
    print(f"The tracker listens on {host}:{state.port}", flush=True)
    state.thread.join()
    sys.exit(0)


def run_worker(host: str, port: int | None, tracker_address: tuple[str, int], key: str) -> int:
    """TVM's server stops for good when a kernel crashes, so it is started again each time."""
    remote.summary(tracker_address)
    # The threads of our runtime. TVM by itself takes half the cores, and pins them.
    os.environ |= {"TVM_NUM_THREADS": str(this_host.default_threads()), "TVM_BIND_THREADS": "0"}
    ports = _WORKER_PORTS if port is None else range(port, port + 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(host, ports, tracker_address, key))
        process.start()
        try:
            process.join()
        finally:
            _kill_group(process)
        if process.exitcode == 1:
            return 1
        print("A session crashed. Starting again.", file=sys.stderr, flush=True)
        time.sleep(0.2)


def _serve(host: str, ports: range, tracker_address: tuple[str, int], key: str) -> None:
    """In a process group of its own, which ends together with the supervisor however that ends."""
    supervisor = os.getppid()
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        state = _listening(server.PopenRPCServerState, host, ports, tracker_addr=tracker_address, key=key)
    except Error as error:
        sys.exit(f"error: {error}")
    print(f"The worker {key!r} listens on {host}:{state.port}", flush=True)
    while state.thread.is_alive() and os.getppid() == supervisor:
        state.thread.join(0.1)
    os.killpg(0, signal.SIGKILL)


def _kill_group(process: Any) -> None:
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        process.kill()
    process.join()


def _listening(kind: Callable[..., Any], host: str, ports: range, **options: Any) -> Any:
    try:
        return kind(host, ports.start, ports.stop, silent=True, **options)
    except (OSError, ValueError) as error:
        cause = "the port is in use" if type(error) is ValueError else error
        raise Error(f"Cannot listen on {host}:{ports.start} ({cause}). Give another --host or --port.") from None


def _end_on_interrupt() -> None:
    """Python would wait at exit for TVM's thread, which never ends."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
