"""OpenVINO's CPU plugin, set for latency and held to float32, on a model that it compiled beforehand."""

import importlib
import io
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.agreement import Answers
from tvm_mrcnn.benchmarks.peers import cache
from tvm_mrcnn.benchmarks.peers.paste import pasted
from tvm_mrcnn.benchmarks.timing import Runner

# The package imports its converter if it can. That reports usage over the network, and the core reads ONNX without it.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
openvino = importlib.import_module("openvino")


def _settings(threads: int) -> dict[str, Any]:
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # it would take bf16 where the CPU has it
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may run fewer threads than the others do
    }


def convert(model: Path, threads: int) -> Path:
    def write(path: Path) -> None:
        stream = io.BytesIO()
        openvino.Core().compile_model(model, "CPU", _settings(threads)).export_model(stream)
        path.write_bytes(stream.getbuffer())

    return cache.cached(model.with_suffix(f".openvino-{cache.machine_key(openvino.__version__)}.blob"), write)


class OpenVino(Runner):
    def __init__(self, model: Path, threads: int, mask_threshold: float, shape: tuple[int, ...]) -> None:
        self._blob = np.memmap(model, np.uint8, mode="c")  # as its own model cache does, to keep one copy
        compiled = openvino.Core().import_model(openvino.Tensor(self._blob, True), "CPU", _settings(threads))
        self._request, self._mask_threshold = compiled.create_infer_request(), mask_threshold

    def detect(self, picture: np.ndarray) -> Answers:
        outputs = self._request.infer([picture], share_inputs=True, share_outputs=True)
        return pasted(outputs.to_tuple(), picture, self._mask_threshold)

    def version(self) -> str:
        return openvino.__version__.partition("-")[0]
