"""ONNX Runtime's CPU provider, on a graph that it optimised beforehand."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from tvm_mrcnn.agreement import Answers
from tvm_mrcnn.benchmarks.peers import cache, quantising
from tvm_mrcnn.benchmarks.peers.paste import pasted
from tvm_mrcnn.benchmarks.timing import Runner

_LEVELS = onnxruntime.GraphOptimizationLevel


def convert(model: Path, threads: int, calibration: Path | None) -> Path:
    if calibration is not None:
        quantised = model.with_suffix(f".int8-{cache.key(onnxruntime.__version__, calibration)}.onnx")
        model = cache.cached(quantised, functools.partial(_quantise, model, calibration))
    optimised = model.with_suffix(f".onnxruntime-{cache.machine_key(onnxruntime.__version__)}.onnx")
    return cache.cached(optimised, lambda path: _session(model, threads, _LEVELS.ORT_ENABLE_ALL, str(path)))


def _quantise(model: Path, calibration: Path, path: Path) -> None:
    import onnx
    from onnxruntime import quantization

    class Pictures(quantization.CalibrationDataReader):
        remaining = iter(np.load(calibration))

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({"picture": picture} for picture in self.remaining), None)

    nodes = [node.name for node in onnx.load(model).graph.node if re.search(quantising.LAYERS, node.name)]
    unsigned = quantization.QuantType.QUInt8  # as its x86 kernels take them
    quantization.quantize_static(
        model, path, Pictures(), per_channel=True, activation_type=unsigned, nodes_to_quantize=nodes
    )


def _session(model: Path, threads: int, level: Any, save_as: str = "") -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = level
    options.optimized_model_filepath = save_as
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class OnnxRuntime(Runner):
    def __init__(self, model: Path, threads: int, mask_threshold: float, shape: tuple[int, ...]) -> None:
        self._session, self._mask_threshold = _session(model, threads, _LEVELS.ORT_DISABLE_ALL), mask_threshold

    def detect(self, picture: np.ndarray) -> Answers:
        return pasted(self._session.run(None, {"picture": picture}), picture, self._mask_threshold)

    def version(self) -> str:
        return onnxruntime.__version__
