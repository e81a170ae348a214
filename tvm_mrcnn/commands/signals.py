"""Ends a command promptly, and with nothing left behind, on Ctrl-C, SIGTERM or a closed terminal."""

import gc
import os
import signal
import threading
from typing import Any

from tvm_mrcnn.artifact import staging

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE = 1.0  # seconds


class Signals:
    """Within this, each of them raises KeyboardInterrupt.

    Python handles a signal only when native code returns, which TVM's compiler may not do for a minute. So while output
    is staged, a thread ends the process after a moment's grace.
    """

    def __init__(self) -> None:
        self.received = 0
        self._done = threading.Event()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._stderr, (self._reader, self._writer) = os.dup(2), os.pipe()
            os.set_blocking(self._writer, False)
            self._wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
            self._thread = threading.Thread(target=self._watch, name="signals", daemon=True)
            self._thread.start()
            heeded = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self._handlers = {number: signal.signal(number, self._interrupt) for number in heeded}
            _active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self not in _active:
            return
        self._done.set()
        if self.received:
            gc.collect()  # TVM's half-built objects complain as they go
            os.dup2(self._stderr, 2)
        self._restore()
        os.write(self._writer, b"\0")
        self._thread.join()
        for descriptor in (self._stderr, self._reader, self._writer):
            os.close(descriptor)

    def _restore(self) -> None:
        _active.remove(self)
        signal.set_wakeup_fd(self._wakeup)
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._interrupt:
                signal.signal(number, handler)

    def _interrupt(self, number: int, _frame: object) -> None:
        if self._done.is_set() or (self.received and staging.in_use()):  # a second one must not stop the clearing up
            return
        self.received = number
        if staging.in_use():  # what the compiler says as it unwinds is noise
            os.dup2(silence := os.open(os.devnull, os.O_WRONLY), 2)
            os.close(silence)
        raise KeyboardInterrupt

    def _watch(self) -> None:
        while number := os.read(self._reader, 1)[0]:
            if number in self._handlers and not self._done.wait(_GRACE) and staging.in_use():
                try:
                    staging.discard_all()
                    os.write(self._stderr, b"interrupted\n")
                finally:
                    os._exit(128 + number)


_active: list[Signals] = []


def _after_fork() -> None:
    """The child's signals are its own."""
    while _active:
        _active[-1]._restore()


os.register_at_fork(after_in_child=_after_fork)
