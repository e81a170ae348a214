"""Progress on standard error: a bar on a terminal, and a plain line now and then elsewhere."""

import datetime
import importlib.util
import sys
import time
from typing import Any

from tvm_mrcnn.system.terminal import say

_LOG_EVERY = 10.0  # seconds


class Progress:
    def __init__(self, total: int) -> None:
        self.total, self.done = total, 0
        self._tiles = (0, 1)  # of the current image: those done, and all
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
        self.advance_within(0, 1)

    def advance_within(self, tiles_done: int, tiles: int) -> None:
        self._tiles = tiles_done, tiles
        if self._bar is not None:
            self._bar.update(self._task, completed=self._position, total=self.total, description=self._status())
        elif time.monotonic() - self._logged >= _LOG_EVERY:
            self._logged = time.monotonic()
            say(self._status())

    @property
    def _position(self) -> float:
        return self.done + self._tiles[0] / self._tiles[1]

    def _status(self) -> str:
        parts = [f"{self.done}/{self.total}"]
        if self._tiles[1] > 1:
            parts.append("tile {}/{}".format(*self._tiles))
        elif self.done:
            parts.append(f"{self.rate:.2f} images/s")
        if self._position:
            left = max(self.total / self._position - 1, 0) * (time.monotonic() - self._started)  # lengths are estimates
            parts.append(f"ETA {datetime.timedelta(seconds=round(left))}")
        return ", ".join(parts)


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
