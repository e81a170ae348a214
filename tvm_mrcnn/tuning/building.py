"""Compiling candidates into libraries, several at a time, each in a child process."""

import itertools
import math
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn import targets
from tvm_mrcnn.compiler import export
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.schedules import backend_for, compile_kernel
from tvm_mrcnn.tuning import samples
from tvm_mrcnn.tuning.child import Child, Failure
from tvm_mrcnn.tuning.stopwatch import Built

_BUILD_SECONDS = 90.0


@dataclass
class Batch:
    """What became of some (operator, knobs) requests."""

    built: dict[Any, Built] = field(default_factory=dict)
    failed: dict[Any, str] = field(default_factory=dict)
    misfits: list[Any] = field(default_factory=list)  # refused by their template, which takes no time


class Builders:
    def __init__(self, target: targets.Target, folder: Path, count: int) -> None:
        self._target, self._folder, self._serials = target, folder, itertools.count()
        self._children = [Child(_prepare) for _ in range(count)]
        self._threads = ThreadPoolExecutor(count)

    def build(self, requests: Iterable[tuple[Any, Any]], count: int, deadline: float = math.inf) -> Batch:
        """Work through the requests, in order, until `count` have been built or have failed."""
        batch, waiting, slots, lock = Batch(), iter(requests), threading.Semaphore(count), threading.Lock()

        def work(child: Child) -> None:
            while time.monotonic() < deadline and slots.acquire(blocking=False):
                with lock:
                    request, stem = next(waiting, None), self._folder / f"kernel{next(self._serials)}"
                if request is None:
                    return
                seconds = min(_BUILD_SECONDS, deadline - time.monotonic())
                try:
                    built = child.call(seconds, _build, *request, self._target.name, stem)
                except Failure as failure:
                    if time.monotonic() < deadline:
                        batch.failed[request] = f"compiling: {failure}"
                    continue
                if built is None:
                    batch.misfits.append(request)
                    slots.release()
                else:
                    batch.built[request] = built

        list(self._threads.map(work, self._children))
        return batch

    def discard(self, built: Built) -> None:
        for name in (built["library"], *built["weights"]):
            (self._folder / name).unlink(missing_ok=True)

    def close(self) -> None:
        for child in self._children:
            child.close()
        self._threads.shutdown()


def _prepare() -> None:
    """Getting here has imported the compiler."""


def _build(op: Any, knobs: Any, target_name: str, stem: Path) -> Built | None:
    target = targets.resolve(target_name)
    try:
        kernel = backend_for(target).build(op, knobs, target)
    except ValueError:
        return None
    library, weights = stem.with_suffix(".so"), []
    export.write_library(compile_kernel(kernel.func, target), library, target)
    if isinstance(op, Conv) and kernel.pack:
        shape = (op.outputs, op.channels // op.groups, *op.window.kernel)
        for index, array in enumerate(kernel.pack(*samples.layer_weights(shape))):
            weights.append(f"{stem.name}-{index}.npy")
            np.save(stem.with_name(weights[-1]), array)
    return {"library": library.name, "weights": weights, "overwrites": kernel.overwrites}
