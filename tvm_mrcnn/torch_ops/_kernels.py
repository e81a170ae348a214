"""Kernels, compiled on first use and kept on disk. Their sizes are symbolic, so a layer compiles once."""

import functools
import importlib.metadata
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tvm

from tvm_mrcnn import schedules
from tvm_mrcnn.ops.packing import Packing, packing
from tvm_mrcnn.system import cache
from tvm_mrcnn.torch_ops._devices import Device

_USUAL_ROWS = 4096  # one kernel serves every size, so its knobs are those for a middling one
_ALIGNMENT = 64  # bytes; kernels assume it


@dataclass(frozen=True)
class Loaded:
    function: Any
    last_sides: list[int | None]  # of each tensor that it takes, where constant. That of a packed weight is its panel

    def __call__(self, *arguments: torch.Tensor | int) -> None:
        """The last argument is the output, which must be contiguous and aligned."""
        self.function(*(_readable(a) if isinstance(a, torch.Tensor) else a for a in arguments[:-1]), arguments[-1])


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


@functools.cache
def kernel(op: object, device: Device) -> Loaded:
    """Processes that miss at once each compile. An entry appears whole and holds a checksum, so none needs a lock."""
    key = f"{op!r} {device.identity} {_version()}"
    return loaded(cache.kept("kernels", key, lambda: _compile(op, device)), device)


def loaded(entry: bytes, device: Device) -> Loaded:
    header, _, code = entry.partition(b"\n")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, f"kernel{device.suffix}")).write_bytes(code)
        return Loaded(tvm.runtime.load_module(str(file))["main"], json.loads(header))


def _compile(op: object, device: Device) -> bytes:
    backend, target = schedules.backend_for(device.target), device.target
    if isinstance(op, Packing):
        return entry_of(backend.build_plain(packing(op), target), device)
    return entry_of(backend.build(op, backend.default_knobs(op, _USUAL_ROWS, target), target).func, device)


def entry_of(func: tvm.tirx.PrimFunc, device: Device) -> bytes:
    """A line with `Loaded.last_sides`, and then the compiled kernel."""
    sides = [getattr(param.shape[-1], "value", None) for param in func.params if hasattr(param, "shape")]
    with tempfile.TemporaryDirectory() as folder:
        device.store(schedules.compile_kernel(func, device.target), file := Path(folder, f"kernel{device.suffix}"))
        return json.dumps(sides).encode() + b"\n" + file.read_bytes()


@functools.cache
def _version() -> str:
    """Of all the code that makes a kernel."""
    package = Path(__file__).parents[1]
    files = [
        file for part in ("ops", "schedules", "targets", "torch_ops") for file in sorted((package / part).rglob("*.py"))
    ]
    releases = [importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")]
    return f"{releases} {cache.digest(b''.join(file.read_bytes() for file in files))}"
