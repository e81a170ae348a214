"""Running a job's trials in a child process, so that one that crashes or hangs costs only itself."""

import functools
import gc
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tvm_mrcnn.errors import Error
from tvm_mrcnn.tuning.child import Child, Failure
from tvm_mrcnn.tuning.stopwatch import LEAST_GAIN, Built, Case, Stopwatch

_OPEN_SECONDS, _OPEN_ATTEMPTS = 300.0, 3
_PATIENCE_SECONDS, _PATIENCE_CALLS = 30.0, 1000  # a trial may take so long, and the time of so many default calls
_MARGIN = 0.01  # by which a candidate must seem to beat the best so far to get a contest


class Place(Protocol):
    """This machine, or the workers behind a tracker."""

    def workers(self) -> int: ...

    def prepare(self) -> None: ...

    def open(self) -> Any:
        """A `Device`, which also has `describe()`."""


@dataclass(frozen=True)
class Job:
    """Kernels for one task. It is plain data, with files named relative to a folder."""

    name: str
    cases: list[Case]
    quick: list[Case]
    default: Built
    candidates: list[Built]  # the default may be among them
    best: float  # the best confirmed ratio so far


class Measurer:
    def __init__(self, place: Place, folder: Path) -> None:
        self._place, self._folder = place, folder
        self._child = Child(functools.partial(type(place).prepare, place))

    def describe(self) -> tuple[str, int]:
        """The device's name and its number of threads."""
        try:
            return self._child.call(60, _describe, self._place)
        except Failure as failure:
            raise Error(f"The device to measure on does not answer: it {failure}.") from None

    def run(self, job: Job, deadline: float = math.inf) -> Iterator[tuple[Built, dict[str, Any]]]:
        """Each candidate with the measured fields of its record, until the deadline of `time.monotonic`."""
        best, default_seconds = job.best, None
        for built in job.candidates:
            default_seconds = default_seconds or self._open(job, deadline)
            if default_seconds is None or time.monotonic() >= deadline:
                break
            seconds = min(_PATIENCE_SECONDS + _PATIENCE_CALLS * default_seconds, _left(deadline))
            bar = min(best - _MARGIN, 1 - LEAST_GAIN)
            try:
                fields = self._child.call(seconds, _trial, None if built == job.default else built, bar)
            except Failure as failure:
                if time.monotonic() >= deadline:
                    return
                fields, default_seconds = {"error": str(failure)}, None
            best = min(best, fields["ratio"]) if fields.get("confirmed") else best
            yield built, fields
        if default_seconds is not None:
            self._release()

    def ratio(self, job: Job, pairs: int) -> float:
        """The first candidate's time over the default's."""
        self._open(job, math.inf)
        return self._child.call(_OPEN_SECONDS, _ratio, job.candidates[0], pairs)

    def close(self) -> None:
        self._child.close()

    def _open(self, job: Job, deadline: float) -> float | None:
        """Tries again after a failure, since a worker may have left while others remain."""
        for _ in range(_OPEN_ATTEMPTS):
            if time.monotonic() >= deadline:
                return None
            try:
                return self._child.call(min(_OPEN_SECONDS, _left(deadline)), _open, self._place, self._folder, job)
            except Failure as failure:
                cause = failure
        if time.monotonic() >= deadline:
            return None
        raise Error(f"The default kernel of {job.name} failed on the device: {cause}. Does --target suit the device?")

    def _release(self) -> None:
        try:
            self._child.call(_PATIENCE_SECONDS, _release)
        except Failure:
            return  # the process has ended, which frees the device too


def _left(deadline: float) -> float:
    """With a little grace, so that a trial under way is seldom wasted."""
    return deadline - time.monotonic() + 2


# The rest runs in the child.
_stopwatches: list[Stopwatch] = []


def _describe(place: Place) -> tuple[str, int]:
    return place.open().describe()


def _open(place: Place, folder: Path, job: Job) -> float:
    _release()
    _stopwatches.append(Stopwatch(place.open(), folder, job.cases, job.quick, job.default))
    return _stopwatches[0].default_seconds


def _trial(built: Built | None, bar: float) -> dict[str, Any]:
    return _stopwatches[0].measure_default() if built is None else _stopwatches[0].trial(built, bar)


def _ratio(built: Built, pairs: int) -> float:
    return _stopwatches[0].ratio(built, pairs)


def _release() -> None:
    _stopwatches.clear()
    gc.collect()  # a remote worker is free again once nothing refers to its session
