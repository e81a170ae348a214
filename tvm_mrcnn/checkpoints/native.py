"""Our own format: canonical weights in a safetensors file, with the settings and class names in its metadata."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from tvm_mrcnn.checkpoints.formats.containers import Container
from tvm_mrcnn.checkpoints.validation import validate
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError, InputError
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.stages import ANCHORS

FAMILY_NAME = "tvm_mrcnn"
_KEY = "tvm_mrcnn"  # one entry, since the library writes several in a random order
_VERSION = 1


def save(spec: ModelSpec, path: Path | str, dtype_of: Callable[[str], str] = lambda name: "float32") -> None:
    """Writes a model. `dtype_of(name)` is "float32", "float16" or "int8"; the anchors always stay float32."""
    validate(spec)
    arrays: dict[str, np.ndarray] = {}
    for name, weight in spec.weights.items():
        arrays |= _encoded(name, weight, "float32" if name == ANCHORS else dtype_of(name))
    header = {"version": _VERSION, "config": dataclasses.asdict(spec.config), "class_names": spec.class_names}
    content = safetensors.numpy.save(
        {name: np.ascontiguousarray(array) for name, array in arrays.items()}, {_KEY: json.dumps(header)}
    )
    staging = Path(f"{path}.{os.getpid()}.tmp")
    try:
        staging.write_bytes(content)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def is_native(container: Container) -> bool:
    return _KEY in container.metadata


def read(container: Container, path: Path) -> ModelSpec:
    """The model in an open file."""
    header = json.loads(container.metadata[_KEY])
    if header["version"] != _VERSION:
        raise CheckpointError(f"{path} has format version {header['version']}, not {_VERSION}. Upgrade tvm_mrcnn.")
    arrays = dict(container.content)
    for name in [name for name, array in arrays.items() if array.dtype == np.int8]:
        scale, shape = arrays.pop(f"{name}.scale", None), _scale_shape(name, arrays[name])
        if scale is None or scale.shape != (max(shape),):
            raise CheckpointError(f"{name} in {path} is int8, so it needs {name}.scale with {max(shape)} values.")
        arrays[name] = arrays[name] * scale.astype(np.float32).reshape(shape)
    weights = {name: array.astype(np.float32, copy=False) for name, array in arrays.items()}
    spec = ModelSpec(ModelConfig().replace(header["config"]), weights, tuple(map(str, header["class_names"])))
    validate(spec)
    return spec


def _scale_shape(name: str, weight: np.ndarray) -> list[int]:
    """One scale per output channel, which a transposed convolution has on its second axis."""
    output_axis = 1 if name == "mask.upsample.weight" else 0
    return [size if axis == output_axis else 1 for axis, size in enumerate(weight.shape)]


def _encoded(name: str, weight: np.ndarray, dtype: str) -> dict[str, np.ndarray]:
    if dtype == "int8":
        others = tuple(axis for axis, size in enumerate(_scale_shape(name, weight)) if size == 1)
        peak = np.abs(weight).max(axis=others, keepdims=True)
        scale = np.maximum(peak / 127, np.finfo(np.float32).tiny).astype(np.float32)
        return {name: np.round(weight / scale).astype(np.int8), f"{name}.scale": scale.reshape(-1)}
    if dtype not in ("float32", "float16"):
        raise InputError(f"{name} can be saved as float32, float16 or int8, not as {dtype!r}.")
    if np.abs(weight).max() > np.finfo(dtype).max:
        raise InputError(f"{name} has values beyond the range of {dtype}. Save it as float32.")
    return {name: weight.astype(dtype)}
