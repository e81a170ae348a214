"""torchvision, eager and under torch.compile."""

import json
from pathlib import Path

import numpy as np
import safetensors
import torch
from safetensors.torch import load_file

from tvm_mrcnn import reference
from tvm_mrcnn.agreement import Answers
from tvm_mrcnn.benchmarks.peers.graph import Unpasted
from tvm_mrcnn.benchmarks.peers.paste import pasted
from tvm_mrcnn.benchmarks.timing import Runner
from tvm_mrcnn.config import ModelConfig


class Eager(Runner):
    def __init__(self, state: Path, threads: int, mask_threshold: float, shape: tuple[int, ...]) -> None:
        torch.set_num_threads(threads)
        with safetensors.safe_open(state, "pt") as file:
            config = ModelConfig().replace(json.loads(file.metadata()["config"]))
        # Copied, so that the mapped file leaves this process's memory.
        model = reference.from_state({key: _channels_last(tensor) for key, tensor in load_file(state).items()}, config)
        self._graph, self._mask_threshold = Unpasted(model, shape), mask_threshold

    def detect(self, picture: np.ndarray) -> Answers:
        with torch.inference_mode():
            outputs = self._graph(torch.from_numpy(picture))
        return pasted([output.numpy() for output in outputs], picture, self._mask_threshold)

    def version(self) -> str:
        return str(torch.__version__)


class Compiled(Eager):
    """Compiles the learned parts. Between them, shapes depend on the data and would only break the graph."""

    def __init__(self, state: Path, threads: int, mask_threshold: float, shape: tuple[int, ...]) -> None:
        super().__init__(state, threads, mask_threshold, shape)
        model, heads = self._graph.model, self._graph.model.roi_heads
        for part in (model.backbone, model.rpn.head, heads.box_head, heads.box_predictor):
            part.compile(dynamic=False)
        if heads.has_mask():
            heads.mask_head.compile(dynamic=False)
            heads.mask_predictor.compile(dynamic=False)


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.channels_last if tensor.ndim == 4 else torch.contiguous_format)
