"""Reads live PyTorch models and ONNX files into a ModelSpec or an ArrayGraph. See docs/importing.md."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tvm_mrcnn.checkpoints.class_names import ClassNames
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.importers.arrays import ArrayGraph
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.parts import Backbone

__all__ = ["ArrayGraph", "holds_graph", "load", "with_backbone"]


def holds_graph(model: Any) -> bool:
    """Whether `model` is for `load`, and not a checkpoint."""
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() == ".onnx"
    return not isinstance(model, ModelSpec)


def load(
    model: Any,
    overrides: Mapping[str, Any],
    class_names: ClassNames = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
) -> ModelSpec | ArrayGraph:
    """`model` is the path of an ONNX file, a `torch.nn.Module` or an `ExportedProgram`."""
    ModelConfig().replace(overrides)
    if isinstance(model, str | os.PathLike):
        return _from_onnx(Path(model), overrides, class_names)
    # Imported here, since PyTorch takes seconds to load and a file does not need it.
    import torch

    from tvm_mrcnn.importers.torch import detector as torch_detector
    from tvm_mrcnn.importers.torch import reader as torch_reader

    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise InputError(f"Cannot compile a {type(model).__name__}. Give a file's path or a torch.nn.Module.")
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # as torch.compile keeps it
    if torch_detector.is_detector(model):
        return torch_detector.load(model, overrides, class_names)
    if isinstance(model, torch.nn.Module):
        for name, part in model.named_modules():
            if torch_detector.is_detector(part):
                raise InputError(f"{type(model).__name__} wraps a detector. Compile that by itself: model.{name}")
    _refuse_settings(overrides, class_names)
    return torch_reader.array_graph(model, example_inputs, dynamic_shapes)


def with_backbone(module: Any, load_heads: Callable[[Backbone], ModelSpec]) -> ModelSpec:
    """The checkpoint that `load_heads` reads, on a `torch.nn.Module` in the place of its backbone and neck."""
    from tvm_mrcnn.importers.torch import backbone

    return backbone.under_heads(module, load_heads)


def _from_onnx(path: Path, overrides: Mapping[str, Any], class_names: ClassNames) -> ModelSpec | ArrayGraph:
    from tvm_mrcnn.importers import lowering, rewrites
    from tvm_mrcnn.importers.onnx import detector as onnx_detector
    from tvm_mrcnn.importers.onnx import reader as onnx_reader

    network, source = onnx_reader.read(path), {"family": "ONNX", "weights": str(path), "config": None}
    if onnx_detector.is_detector(network):
        return onnx_detector.load(network, overrides, class_names, source)
    _refuse_settings(overrides, class_names)
    simplified = rewrites.simplified(network)
    lowering.check_operators(simplified.nodes)
    graph = ArrayGraph(simplified, network.outputs)
    graph.source = source
    return graph


def _refuse_settings(overrides: Mapping[str, Any], class_names: ClassNames) -> None:
    if given := [*overrides, *["class names"] * (class_names is not None)]:
        raise InputError(f"This graph is no detector: it takes and returns arrays. Leave out {', '.join(given)}.")
