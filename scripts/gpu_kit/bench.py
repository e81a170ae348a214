"""What every measurement shares: the kit, the images and the clock. It does not need torch."""

import functools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Row = dict[str, Any]  # `name` and `text`; `ok` if there is a target to meet
CONTENT, ROUND, CPU_ARTIFACT, PACKED = "kit.json", "round", "r50-cpu", "weights.xz"
_SAMPLE = Path(__file__).resolve().parents[2] / "tvm_mrcnn" / "demo" / "sample.jpg"
_WARM_UP = 3  # calls; a module records its CUDA graph in the second
_BURST = 20  # launches between two waits for the GPU


def image(width: int, height: int) -> np.ndarray:
    with Image.open(_SAMPLE) as opened:
        return np.array(opened.convert("RGB").resize((width, height)))


def images() -> list[np.ndarray]:
    """The first is 640 x 480, which R50 resizes to 1066 x 800."""
    return [image(640, 480), image(375, 501)]


@dataclass(frozen=True)
class Bench:
    kit: Path
    place: str  # where torch runs
    seconds: float  # per timing
    timed: bool  # otherwise only answers are checked

    @functools.cached_property
    def content(self) -> dict[str, Any]:
        return dict(json.loads((self.kit / CONTENT).read_text()))

    @property
    def side(self) -> int:
        """Of the square image that TensorRT's published figure is for."""
        return 64 if self.content["small"] else 1344

    def milliseconds(
        self, job: Callable[[], object], wait: Callable[[], object] | None = None, share: float = 1.0
    ) -> float:
        """The median, without the first fifth of the rounds. A job that only launches comes with a way to `wait`."""
        for _ in range(_WARM_UP if self.seconds else 0):
            job()
        times: list[float] = []
        end, burst = time.perf_counter() + share * self.seconds, _BURST if wait and self.seconds else 1
        while len(times) < (5 if self.seconds else 1) or time.perf_counter() < end:
            started = time.perf_counter()
            for _ in range(burst):
                job()
            if wait:
                wait()
            times.append((time.perf_counter() - started) / burst)
        return 1000 * statistics.median(times[len(times) // 5 :])


def speed(name: str, text: str, detections: int, fast_enough: bool | None = None, **figures: Any) -> Row:
    """Without detections the mask head and the paste have nothing to do, so such a time meets no target."""
    verdict = {} if fast_enough is None and detections else {"ok": bool(fast_enough and detections)}
    return {"name": name, "text": f"{text}, {detections} detections", "detections": detections, **figures, **verdict}
