"""A process for work that may crash or hang. It needs only the standard library."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from tvm_mrcnn.errors import Error

# Without torch, which TVM would import and nothing there uses. The child finds what its parent finds.
_START = (
    "import sys; sys.modules['torch'] = None; sys.path[:] = sys.argv[2:]; "
    "from tvm_mrcnn.tuning.child import serve; serve(int(sys.argv[1]))"
)
_START_SECONDS = 120.0


class Failure(Exception):
    """A call raised, crashed or ran out of time."""


class Child:
    """Calls functions in one process, which keeps its state between calls and is replaced after a failure."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        """`prepare` runs first in each new process, on no call's time."""
        self._prepare, self._prepared, self._closed = prepare, False, False
        self._start()

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """An `Error` that the function raises is the user's to fix, and is raised here too."""
        if self._closed:
            raise Failure("stopped")
        if self._process.poll() is not None:
            self._start()
        if not self._prepared:
            self._exchange(_START_SECONDS, self._prepare, ())
            self._prepared = True
        return self._exchange(seconds, function, arguments)

    def close(self) -> None:
        """Also ends a call that another thread is in."""
        self._closed = True
        self._kill()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self._connection, self._prepared = Connection(ours.detach()), False

    def _kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # with any linker that it runs
        self._process.wait()

    def _exchange(self, seconds: float, function: Callable[..., Any], arguments: tuple) -> Any:
        try:
            self._connection.send((seconds, function, arguments))
            result = self._connection.recv()
        except (EOFError, OSError):
            raise Failure(self._cause_of_death(seconds)) from None
        if isinstance(result, Error | Failure):
            self._kill()
            raise result
        return result

    def _cause_of_death(self, seconds: float) -> str:
        status = self._process.wait()
        if status == -signal.SIGALRM:
            return f"hung for {seconds:.0f} s"
        if status < 0:
            return f"crashed ({signal.strsignal(-status)})"
        self._output.seek(0)
        return f"exited ({_last_line(self._output.read().decode(errors='replace'))})"


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    while True:
        try:
            seconds, function, arguments = connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.01))  # ends this process even if its parent is gone
        try:
            result = function(*arguments)
        except Error as error:
            result = error
        except Exception as error:
            result = Failure(f"{type(error).__name__}: {_last_line(str(error))}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(result)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]
