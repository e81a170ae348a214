"""An artifact as one of the timed runtimes."""

from pathlib import Path

import numpy as np

from tvm_mrcnn import __version__
from tvm_mrcnn.agreement import Answers
from tvm_mrcnn.benchmarks import memory
from tvm_mrcnn.benchmarks.process import Remote
from tvm_mrcnn.benchmarks.timing import Runner, Window
from tvm_mrcnn.runtime import Module
from tvm_mrcnn.runtime.engine import CallTime, Engine

NAME = "tvm_mrcnn"


def start(artifact: Path, threads: int) -> Remote:
    return Remote(f"{__name__}:Ours", artifact, threads, environment={"OPENBLAS_NUM_THREADS": "1"})


class Ours(Runner):
    def __init__(self, artifact: Path, threads: int) -> None:
        self._engine = Engine(artifact, threads)
        self._module = Module(self._engine)

    def detect(self, picture: np.ndarray) -> Answers:
        found = self._module(picture)
        # Unpacked, since the peers give a byte per pixel too.
        windows = None if found.box_masks is None else [Window(m.x, m.y, m.mask) for m in found.box_masks]
        return Answers(found.xyxy, found.confidence, found.class_id, windows)

    def version(self) -> str:
        return __version__

    def profile(self, picture: np.ndarray) -> list[CallTime]:
        return self._engine.profile(picture)

    def resident_bytes(self) -> int:
        return memory.resident_bytes()
