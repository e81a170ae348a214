"""Calling functions in another Python process, for work that may crash, hang or keep its memory."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from tvm_mrcnn.errors import Error

# With a group of its own it is spared Ctrl-C, and signals reach what it starts. In a new session, which would do
# the same, Linux would ignore its niceness.
_START = "import os, sys; os.setpgrp(); sys.path[:] = sys.argv[2:]; {}import {} as m; m._serve(int(sys.argv[1]))"
_WITHOUT_TORCH = "sys.modules['torch'] = None; "


class Failure(Exception):
    """A call raised, crashed or ran out of time."""


class Process:
    """It finds the modules that its parent finds, and keeps its state between calls."""

    def __init__(self, environment: Mapping[str, str] | None = None, hide_torch: bool = False) -> None:
        code = _START.format(_WITHOUT_TORCH if hide_torch else "", __name__)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(environment or {})},
            )
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
        """An `Error` that the function raises is raised here too. Anything else that goes wrong is a `Failure`."""
        try:
            self._connection.send((seconds, function, arguments))
            error, result = self._connection.recv()
        except (EOFError, OSError):
            raise Failure(self._cause_of_death(seconds)) from None
        if error is not None:
            raise error
        return result

    def signal(self, number: int) -> None:
        """Send a signal to the process and to all that it has started."""
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            for send in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError):  # it may not have its group yet
                    send(self.pid, number)

    def kill(self) -> None:
        """Also ends a call that another thread is in."""
        self.signal(signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._output.close()

    def _cause_of_death(self, seconds: float | None) -> str:
        status = self._process.wait()
        if status == -signal.SIGALRM and seconds is not None:
            return f"hung for {seconds:.0f} s"
        self._output.seek(0)
        last_line = _last_line(self._output.read().decode(errors="replace"))
        ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return f"{ending}: {last_line}" if last_line else ending


def _serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    while True:
        try:
            seconds, function, arguments = connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        if seconds is not None:
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.01))  # ends this process even if its parent is gone
        outcome: tuple[Exception | None, Any]
        try:
            outcome = None, function(*arguments)
        except Error as error:
            outcome = error, None
        except Exception as error:
            outcome = Failure(f"{type(error).__name__}: {_last_line(str(error))}"), None
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(outcome)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]
