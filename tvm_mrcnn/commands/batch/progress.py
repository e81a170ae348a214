"""Progress on standard error: a bar on a terminal, and a plain line now and then elsewhere."""

import datetime
import importlib.util
import sys
import time
from typing import Any

from tvm_mrcnn.system.terminal import printable, say

__all__ = ["Progress", "printable", "say"]

_LOG_EVERY = 10.0  # seconds


class Progress:
    def __init__(self, total: int) -> None:
        self.total, self.done = total, 0
        self._started = self._logged = time.monotonic()
        self._bar = _bar() if sys.stderr.isatty() and importlib.util.find_spec("rich") else None

    def __enter__(self) -> "Progress":
        if self._bar is not None:
            self._task = self._bar.add_task(self._status(), total=self.total)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    @property
    def rate(self) -> float:
        return self.done / max(time.monotonic() - self._started, 1e-9)

    def advance(self) -> None:
        self.done += 1
        if self._bar is not None:
            self._bar.update(self._task, completed=self.done, total=self.total, description=self._status())
        elif time.monotonic() - self._logged >= _LOG_EVERY:
            self._logged = time.monotonic()
            say(self._status())

    def _status(self) -> str:
        if not self.done:
            return f"0/{self.total}"
        total = max(self.total, self.done)  # a video's length is an estimate
        left = datetime.timedelta(seconds=round((total - self.done) / self.rate))
        return f"{self.done}/{total}, {self.rate:.2f} pictures/s, ETA {left}"


def _bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    )
