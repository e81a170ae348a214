"""An object in a process of its own, which is frozen between calls so that its threads cannot spin."""

import contextlib
import ctypes
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from tvm_mrcnn.errors import Error

_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as m; m._serve(int(sys.argv[2]))"
_PR_SET_PDEATHSIG = 1


class RemoteError(Error):
    """The call raised in the other process, or that process died."""


class Remote:
    """Holds the result of `factory(*arguments)`, where `factory` is "module:name", imported only over there."""

    def __init__(self, factory: str, *arguments: Any, environment: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(list(map(str, sys.path))), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(environment or {})},
            )
        try:
            self.call(factory, *arguments)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, method: str, *arguments: Any) -> Any:
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((method, arguments))
            failure, result = self._connection.recv()
        except (EOFError, OSError):
            raise RemoteError(self._cause_of_death()) from None
        self._signal(signal.SIGSTOP)
        if failure:
            raise RemoteError(failure)
        return result

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._log.close()

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            os.kill(self.pid, number)
            with contextlib.suppress(ProcessLookupError):  # it may not have its group yet
                os.killpg(self.pid, number)

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        ending = signal.Signals(-status).name if status < 0 else f"status {status}"
        return f"its process ended with {ending}" + (f": {last_line}" if last_line else "")


def call_once(function: str, *arguments: Any, environment: Mapping[str, str] | None = None) -> Any:
    """The result of "module:name" in a process that then ends, and takes its imports and its memory along."""
    with Remote("builtins:object", environment=environment) as remote:
        return remote.call(function, *arguments)


def _serve(descriptor: int) -> None:
    # A frozen process cannot notice that its parent is gone.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    # So that signals reach what it starts. A new session would also do that, but Linux would then ignore its niceness.
    os.setpgrp()
    connection, held = Connection(descriptor), None
    while True:
        name, arguments = connection.recv()
        module, _, attribute = name.rpartition(":")
        try:
            result = getattr(importlib.import_module(module) if module else held, attribute)(*arguments)
            if held is None:
                held, result = result, None
            connection.send((None, result))
        except Exception as error:  # another runtime can fail in any way, and that is a result to report
            connection.send((_describe(error), None))


def _describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed. `pip install 'tvm-mrcnn[peers]'` installs what the peers need."
    text = " ".join(str(error).split())
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text[:400]}"
