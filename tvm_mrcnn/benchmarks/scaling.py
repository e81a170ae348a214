"""How an artifact's time and memory follow the picture's size."""

import contextlib
import math
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.benchmarks import ours
from tvm_mrcnn.benchmarks.race import Plan, Progress

_PIXEL_FACTORS = (1, 3, 10)


def run(plan: Plan, others: Sequence[Path], count: int, picture: np.ndarray, progress: Progress) -> dict[str, Any]:
    """`others` are the same model compiled at other working sizes."""
    pixels = _against_pixels(plan, others, picture, progress)
    return {"pixels": pixels, **_changing_sizes(plan, count, picture, progress)}


def different_sizes(height: int, width: int, count: int) -> list[tuple[int, int]]:
    """Distinct sizes, portrait and landscape, with sides from a half to twice the picture's mean side."""
    generator, side = random.Random(0), max(math.isqrt(height * width), math.isqrt(count) + 2)
    sizes: dict[tuple[int, int], None] = {}
    while len(sizes) < count:
        sizes[generator.randint(side // 2, side * 2), generator.randint(side // 2, side * 2)] = None
    return list(sizes)


def _resized(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    planes = [Image.fromarray(plane).resize((width, height)) for plane in picture.transpose(2, 0, 1)]
    return np.stack([np.asarray(plane) for plane in planes], axis=2)


def _changing_sizes(plan: Plan, count: int, picture: np.ndarray, progress: Progress) -> dict[str, Any]:
    """Every size is new to the process. `plan.runs` of them are run again at once, to see what being new cost."""
    repeated = set(np.linspace(0, count - 1, plan.runs).round().astype(int).tolist())
    rows: list[dict[str, Any]] = []
    with ours.start(plan.artifact, plan.threads) as artifact:
        for _ in range(plan.warmup):
            artifact.call("seconds", picture)
        artifact.call("end_warmup")
        for index, (height, width) in enumerate(different_sizes(picture.shape[0], picture.shape[1], count)):
            progress(f"size {index + 1} of {count}")
            resized = _resized(picture, height, width)
            first = artifact.call("seconds", resized)
            again = artifact.call("seconds", resized) if index in repeated else None
            memory = {
                "resident_bytes": artifact.call("resident_bytes"),
                "peak_bytes": artifact.call("peaks")["peak_bytes"],
            }
            rows.append({"height": height, "width": width, "seconds": first, "repeat_seconds": again, **memory})
    ratios = [row["seconds"] / row["repeat_seconds"] for row in rows if row["repeat_seconds"]]
    return {"sizes": rows, "new_over_repeated": statistics.median(ratios)}


def _against_pixels(
    plan: Plan, others: Sequence[Path], picture: np.ndarray, progress: Progress
) -> list[dict[str, Any]]:
    """Larger pictures through the one artifact, then the one picture through each of the others."""
    height, width = picture.shape[:2]
    cases = [(plan.artifact, _resized(picture, round(height * k**0.5), round(width * k**0.5))) for k in _PIXEL_FACTORS]
    cases += [(path, picture) for path in others]
    seconds: list[list[float]] = [[] for _ in cases]
    with contextlib.ExitStack() as processes:
        paths = dict.fromkeys(path for path, _ in cases)
        remotes = {path: processes.enter_context(ours.start(path, plan.threads)) for path in paths}
        counts = [len(remotes[path].call("detect", pixels).xyxy) for path, pixels in cases]
        for round_ in range(plan.runs):
            progress(f"time against pixels, round {round_ + 1} of {plan.runs}")
            for times, (path, pixels) in zip(seconds, cases, strict=True):
                times.append(remotes[path].call("seconds", pixels))
    return [
        {
            "artifact": str(path),
            "picture_pixels": pixels.shape[0] * pixels.shape[1],
            "working_pixels": _working_pixels(Manifest.read(path), pixels),
            "detections": count,
            "median": statistics.median(times),
        }
        for (path, pixels), count, times in zip(cases, counts, seconds, strict=True)
    ]


def _working_pixels(manifest: Manifest, picture: np.ndarray) -> int:
    """After the resize, to within its rounding."""
    short, long = sorted(picture.shape[:2])
    scale = min(manifest.config["min_size"] / short, manifest.config["max_size"] / long)
    return round(short * long * scale**2)
