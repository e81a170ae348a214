"""OpenVINO's CPU plugin, set for latency, on a model that it compiled beforehand."""

import importlib
import io
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.agreement import Answers
from tvm_mrcnn.benchmarks.peers import cache, quantising
from tvm_mrcnn.benchmarks.peers.paste import pasted
from tvm_mrcnn.benchmarks.timing import Runner
from tvm_mrcnn.system import optional

# The package imports its converter if it can. That reports usage over the network, and the core reads ONNX without it.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # NNCF would report through it
openvino = importlib.import_module("openvino")
_BF16 = os.environ.get("PEER_PRECISION") == "bf16"


def _settings(threads: int) -> dict[str, Any]:
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if _BF16 else "f32",  # unasked, it takes bf16 where the CPU has it
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may run fewer threads than the others do
    }


def convert(model: Path, threads: int, calibration: Path | None) -> Path:
    def write(path: Path) -> None:
        stream = io.BytesIO()
        graph = model if calibration is None else _quantised(model, calibration)
        openvino.Core().compile_model(graph, "CPU", _settings(threads)).export_model(stream)
        path.write_bytes(stream.getbuffer())

    key = cache.machine_key(openvino.__version__, *["bf16"] * _BF16, *filter(None, [calibration]))
    return cache.cached(model.with_suffix(f".openvino-{key}.blob"), write)


def _quantised(model: Path, calibration: Path) -> Any:
    nncf = optional.require("nncf", "OpenVINO at int8")
    others = nncf.IgnoredScope(patterns=[f"^(?!.*{quantising.LAYERS}).*"], validate=False)
    graph = openvino.Core().read_model(model).clone()  # reading leaves dead nodes behind, on which NNCF fails
    return nncf.quantize(graph, nncf.Dataset(list(np.load(calibration))), ignored_scope=others)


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
