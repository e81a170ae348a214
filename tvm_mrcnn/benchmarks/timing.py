"""The clock, which runs in the process of the runtime that it times."""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_mrcnn.agreement import Answers
from tvm_mrcnn.benchmarks import memory


class Window(NamedTuple):
    """A box-sized boolean mask and the place of its top left pixel."""

    x: int
    y: int
    mask: np.ndarray


class Runner:
    """A runtime with a model loaded. The same work is timed for each: from a decoded picture to its `Window`s."""

    def detect(self, picture: np.ndarray) -> Answers:
        raise NotImplementedError

    def version(self) -> str:
        raise NotImplementedError

    def seconds(self, picture: np.ndarray) -> float:
        start = time.perf_counter()
        self.detect(picture)
        return time.perf_counter() - start

    def end_warmup(self) -> None:
        self._earlier_peak = memory.peak_bytes()
        memory.reset_peak()

    def peaks(self) -> dict[str, int]:
        running = memory.peak_bytes()
        return {"peak_bytes": max(self._earlier_peak, running), "running_peak_bytes": running}


def summary(seconds: Sequence[float]) -> dict[str, float]:
    median, mean = statistics.median(seconds), statistics.fmean(seconds)
    return {"min": min(seconds), "median": median, "mean": mean, "max": max(seconds)}
