"""A process for trials, which is replaced after each failure."""

from collections.abc import Callable
from typing import Any

from tvm_mrcnn.errors import Error
from tvm_mrcnn.system.process import Failure, Process

__all__ = ["Child", "Failure"]

_START_SECONDS = 120.0


class Child:
    def __init__(self, prepare: Callable[[], object]) -> None:
        """`prepare` runs first in each new process, on no call's time."""
        self._prepare, self._prepared, self._closed = prepare, False, False
        self._start()

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._closed:
            raise Failure("stopped")
        if not self._process.alive:
            self._process.close()
            self._start()
        try:
            if not self._prepared:
                self._process.call(self._prepare, seconds=_START_SECONDS)
                self._prepared = True
            return self._process.call(function, *arguments, seconds=seconds)
        except (Error, Failure):
            self._process.kill()
            raise

    def close(self) -> None:
        """Also ends a call that another thread is in."""
        self._closed = True
        self._process.kill()

    def _start(self) -> None:
        self._process = Process(hide_torch=True)  # which TVM would import, and nothing there uses
        self._prepared = False
