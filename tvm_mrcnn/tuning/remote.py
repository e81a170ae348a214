"""Measuring on the workers of a TVM RPC tracker. Any of TVM's RPC servers will do."""

import socket
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import rpc
from tvm.rpc import base

from tvm_mrcnn.errors import Error
from tvm_mrcnn.tuning.local import GPU_FLUSH_BYTES

_ANSWER_SECONDS = 4.0
_JOIN_SECONDS, _RETURN_SECONDS = 3.0, 30.0  # the wait for a first worker, and for one to come back
_SESSION_SECONDS = 600  # after which a worker frees itself of a kernel that hangs
_CPU_FLUSH_BYTES = 16 << 20


@dataclass
class Tracker:
    """The place to measure at. `device` is "cpu" or "cuda"."""

    address: tuple[str, int]
    key: str
    device: str
    _had_workers: bool = False

    def workers(self) -> int:
        deadline = time.monotonic() + (_RETURN_SECONDS if self._had_workers else _JOIN_SECONDS)
        while self.key not in (keys := _keys(summary(self.address))):
            if time.monotonic() > deadline:
                host, port = self.address
                others = f" It has workers for: {', '.join(sorted(set(keys)))}." if keys else ""
                raise Error(
                    f"The tracker at {host}:{port} has no worker with the key {self.key!r}.{others} "
                    f"Start one with: tvm-mrcnn rpc worker --tracker {host}:{port} --key {self.key}"
                )
            time.sleep(0.2)
        self._had_workers = True
        return keys.count(self.key)

    def prepare(self) -> None:
        """Getting here has imported TVM."""

    def open(self) -> "_Device":
        # A request would wait for ever if the last worker left.
        while not summary(self.address)["queue_info"].get(self.key, {}).get("free"):
            self.workers()
            time.sleep(0.05)
        session = rpc.connect_tracker(*self.address).request(self.key, session_timeout=_SESSION_SECONDS, max_retry=1)
        return _Device(session, self.key, self.device)


def summary(address: tuple[str, int]) -> dict[str, Any]:
    """The tracker's own. TVM's client would try for a minute, and then wait for an answer without end."""
    try:
        with socket.create_connection(address, _ANSWER_SECONDS) as connection:
            connection.sendall(magic := struct.pack("<i", base.RPC_TRACKER_MAGIC))
            if base.recvall(connection, len(magic)) != magic:
                raise OSError("something else listens there")
            base.sendjson(connection, [base.TrackerCode.SUMMARY])
            return base.recvjson(connection)[1]
    except (OSError, UnicodeError) as error:
        raise Error(
            f"No RPC tracker answers at {address[0]}:{address[1]} ({getattr(error, 'strerror', None) or error}). "
            "Start one with `tvm-mrcnn rpc tracker`."
        ) from None


def _keys(content: dict[str, Any]) -> list[str]:
    return [server["key"].removeprefix("server:") for server in content["server_info"]]


class _Device:
    def __init__(self, session: rpc.RPCSession, key: str, kind: str) -> None:
        self._session, self._key, self._on_cpu, self._device = session, key, kind == "cpu", session.device(kind)
        if not self._on_cpu and not self._device.exist:
            raise Error(f"A worker with the key {key!r} has no GPU that TVM can use. See what nvidia-smi says there.")
        self._loaded: set[str] = set()

    def describe(self) -> tuple[str, int]:
        if not self._on_cpu:
            return str(self._device.device_name), 1
        return f"RPC worker {self._key}", int(self._session.get_function("runtime.NumThreads")())

    def load(self, library: Path) -> Any:
        if library.name not in self._loaded:  # writing over a library that is loaded would crash the worker
            self._session.upload(str(library))
            self._loaded.add(library.name)
        return self._session.load_module(library.name)

    def upload(self, array: np.ndarray) -> Any:
        return tvm.runtime.tensor(np.asarray(array), self._device)

    weight = upload

    def download(self, tensor: Any) -> np.ndarray:
        return tensor.numpy()

    def run(self, kernel: Any, arguments: list[Any]) -> None:
        kernel["main"](*arguments)
        self._device.sync()

    def seconds(self, kernel: Any, arguments: list[Any], weights: list[Any]) -> float:
        """By the worker's clock. It cannot flush chosen tensors, so a large copy pushes all out of its caches."""
        flush = _CPU_FLUSH_BYTES if self._on_cpu else GPU_FLUSH_BYTES
        timer = kernel.time_evaluator("main", self._device, number=1, repeat=1, cache_flush_bytes=flush)
        return float(timer(*arguments).mean)
