"""The checkpoint behind an artifact, in a process that is never timed: the right answers, and the peers' files."""

import dataclasses
import hashlib
import json
from pathlib import Path

import numpy as np
import torch
import torchvision
from safetensors.torch import save_file

from tvm_mrcnn import reference
from tvm_mrcnn.agreement import Answers
from tvm_mrcnn.artifact import Manifest, describe_file
from tvm_mrcnn.benchmarks.peers import cache, graph
from tvm_mrcnn.benchmarks.timing import Window
from tvm_mrcnn.reference import deformable


class Source:
    def __init__(self, manifest: Manifest, weights: str | None) -> None:
        self._spec = reference.source_spec(manifest, weights)
        self._model = reference.source_model(self._spec)
        digest = hashlib.sha256()
        for name, weight in sorted(self._spec.weights.items()):
            digest.update(f"{name}{weight.shape}".encode() + weight.tobytes())
        code = [describe_file(Path(str(module.__file__))) for module in (graph, reference, deformable)]
        versions = (torch.__version__, torchvision.__version__)
        self._folder = cache.root() / cache.key(digest.hexdigest(), self._spec.config, code, versions)

    def answers(self, picture: np.ndarray) -> Answers:
        """From torchvision as it is, with its own paste and the checkpoint's own BatchNorm layers."""
        found = reference.detect(self._model, picture, self._spec.config.mask_threshold)
        return found if found.mask is None else dataclasses.replace(found, mask=[_cropped(mask) for mask in found.mask])

    def state_file(self) -> Path:
        """A state dict with BatchNorm folded, and the settings in its metadata."""
        metadata = {"config": json.dumps(dataclasses.asdict(self._spec.config))}
        return cache.cached(
            self._folder / "state.safetensors",
            lambda path: save_file(reference.from_spec(self._spec).state_dict(), path, metadata),
        )

    def onnx_file(self, picture: np.ndarray) -> Path:
        return cache.cached(
            self._folder / f"{picture.shape[0]}x{picture.shape[1]}.onnx",
            lambda path: graph.export_onnx(reference.from_spec(self._spec), picture, path),
        )


def _cropped(mask: np.ndarray) -> Window:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return Window(0, 0, mask[:0, :0])
    return Window(int(columns[0]), int(rows[0]), mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
