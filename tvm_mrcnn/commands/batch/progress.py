"""Progress on standard error: a bar on a terminal, and a plain line now and then elsewhere."""

import datetime
import importlib.util
import re
import sys
import time
from typing import Any

_LOG_EVERY = 10.0  # seconds


def printable(text: str) -> str:
    """File and class names can hold control characters, bytes that are no text, and letters that the locale lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    escaped = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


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
