"""Writing a compiled program into an artifact's folder."""

import platform
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tvm_mrcnn.artifact import ALIGNMENT
from tvm_mrcnn.compiler import cuda_compilers, cuda_library
from tvm_mrcnn.errors import Error
from tvm_mrcnn.targets import Target


def find_linker(target: Target) -> str:
    """The C++ compiler that links the library."""
    if target.machine == platform.machine():
        names, package = ["g++", "clang++", "c++"], "g++"
    else:
        names, package = [f"{target.machine}-linux-gnu-g++"], f"g++-{target.machine.replace('_', '-')}-linux-gnu"
    for name in names:
        if path := shutil.which(name):
            return path
    raise Error(f"Linking for {target.machine} needs {names[0]}. On Debian or Ubuntu: sudo apt install {package}")


def write_library(module: tvm.runtime.Module, path: Path, target: Target, objects: Sequence[bytes] = ()) -> None:
    linker, options = find_linker(target), ["-Wl,--as-needed", "-Wl,--strip-debug"]
    if target.device == "cuda":
        cuda_library.write(module, target, path, linker, options)
        return
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"kernel{index}.o") for index in range(len(objects))]
        for file, code in zip(files, objects, strict=True):
            file.write_bytes(code)
        module.export_library(str(path), addons=[*map(str, files)], cc=linker, options=options)


def describe_target(target: Target) -> dict[str, Any]:
    """The manifest's `target`."""
    if target.device != "cuda":
        return target.describe()
    compiler = cuda_compilers.find(target)
    return {**target.describe(), "ptx": compiler.adds_ptx, "cuda_version": [*compiler.version]}


def write_weights(weights: list[tuple[str, np.ndarray]], path: Path) -> list[dict[str, Any]]:
    """Returns the manifest's `weights`."""
    entries = []
    with path.open("wb") as file:
        for name, array in weights:
            file.write(bytes(-file.tell() % ALIGNMENT))
            entries.append({"name": name, "dtype": str(array.dtype), "shape": [*array.shape], "offset": file.tell()})
            file.write(np.ascontiguousarray(array).data)
    return entries
