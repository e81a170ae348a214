"""An object in a process of its own, which is frozen between calls so that its threads cannot spin."""

import ctypes
import importlib
import signal
from collections.abc import Callable, Mapping
from typing import Any

from tvm_mrcnn.errors import Error
from tvm_mrcnn.system import optional
from tvm_mrcnn.system.process import Failure, Process

_PR_SET_PDEATHSIG = 1


class RemoteError(Error):
    """The call raised in the other process, or that process died."""


class Remote:
    """Holds the result of `factory(*arguments)`, where `factory` is "module:name", imported only over there."""

    def __init__(self, factory: str, *arguments: Any, environment: Mapping[str, str] | None = None) -> None:
        self._process = Process(environment)
        self.pid = self._process.pid
        try:
            self._thawed(_hold, factory, arguments)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        return self._thawed(_invoke, method, arguments)

    def close(self) -> None:
        self._process.close()

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _thawed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._process.signal(signal.SIGCONT)
        try:
            return self._process.call(function, *arguments)
        except Failure as failure:
            raise RemoteError(f"its process {failure}") from None
        finally:
            self._process.signal(signal.SIGSTOP)


def call_once(function: str, *arguments: Any, environment: Mapping[str, str] | None = None) -> Any:
    """The result of "module:name" in a process that then ends, and takes its imports and its memory along."""
    with Remote("builtins:object", environment=environment) as remote:
        return remote.call(function, *arguments)


# The rest runs in the other process.

_held: Any = None


def _hold(factory: str, arguments: tuple) -> None:
    global _held
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # frozen, it cannot notice that its parent is gone
    _held = _invoke(factory, arguments)


def _invoke(name: str, arguments: tuple) -> Any:
    module, _, attribute = name.rpartition(":")
    try:
        return getattr(importlib.import_module(module) if module else _held, attribute)(*arguments)
    except Exception as error:  # another runtime can fail in any way, and that is a result to report
        raise RemoteError(_describe(error)) from None


def _describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed. {optional.advice(str(error.name))}"
    text = " ".join(str(error).split())
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text[:400]}"
