"""Loads shared libraries: TVM's runtime, once per process, and the models."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import itertools
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tvm_mrcnn.errors import ArtifactError
from tvm_mrcnn.system import cuda_driver
from tvm_mrcnn.system.torchless import import_without_torch

# A runtime-only installation keeps TVM's libraries here, beside a file VERSION that names their release.
BUNDLED = Path(__file__).with_name("lib")

_lock = threading.Lock()
_loads = itertools.count()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def runtime_home() -> tuple[Path, str]:
    """The folder and the version of TVM's runtime libraries."""
    # An installed TVM comes first: importing it later would load its own copy, and a second copy aborts the process.
    spec = importlib.util.find_spec("tvm")
    if spec and spec.origin and (folder := Path(spec.origin).with_name("lib")).is_dir():
        return folder, importlib.metadata.version("apache-tvm")
    if BUNDLED.is_dir():
        return BUNDLED, (BUNDLED / "VERSION").read_text(encoding="ascii").strip()
    raise ArtifactError("TVM's runtime library is not installed. Reinstall tvm-mrcnn with its dependencies.")


def load_runtime() -> Any:
    """The `tvm_ffi` package, with TVM's runtime loaded."""
    with _lock:
        ffi = import_without_torch("tvm_ffi")
        if ffi.get_global_func("runtime.config_threadpool", allow_missing=True) is None:
            ctypes.CDLL(str(runtime_home()[0] / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
        return ffi


def load_cuda_runtime() -> Any:
    """`load_runtime`, and TVM's CUDA runtime too. The driver must be there."""
    ffi = load_runtime()
    with _lock:
        if ffi.get_global_func("device_api.cuda", allow_missing=True) is None:
            _load_cudart()
            try:
                ctypes.CDLL(str(runtime_home()[0] / "libtvm_runtime_cuda.so"))
            except OSError as error:
                raise ArtifactError(f"Cannot load TVM's CUDA runtime ({error}). Reinstall tvm-mrcnn.") from None
    return ffi


def cuda_major() -> int:
    """Of the CUDA runtime library that TVM's links. `pack` relinks it for a device with CUDA 12."""
    library = runtime_home()[0] / "libtvm_runtime_cuda.so"
    if not library.is_file():
        raise ArtifactError(
            "This installation was packed for a CPU. Install the wheel that `pack` writes for this artifact."
        )
    linked = re.search(rb"libcudart\.so\.(\d+)", library.read_bytes())
    return int(linked[1]) if linked else cuda_driver.RUNTIME_MAJOR


def _load_cudart() -> None:
    """The loader finds a library that is loaded already by its name, wherever it came from."""
    name = f"libcudart.so.{cuda_major()}"
    folders = [root / lib for root in cuda_driver.toolkit_roots() for lib in ("lib", "lib64")]
    folders += [root.with_name("cuda_runtime") / "lib" for root in cuda_driver.toolkit_roots() if root.name == "cu13"]
    for path in [name, *(str(folder / name) for folder in folders)]:
        with contextlib.suppress(OSError):
            ctypes.CDLL(path)
            return
    if name.endswith("12"):
        raise ArtifactError(f"{name} is not installed. Install CUDA 12; on a Jetson: sudo apt install nvidia-jetpack")
    raise ArtifactError(
        f"CUDA's runtime library {name} is not installed. "
        f"Install it with: pip install 'nvidia-cuda-runtime=={cuda_driver.RUNTIME_MAJOR}.*'"
    )


@contextlib.contextmanager
def _named_in_utf8(folder: Path) -> Iterator[str]:
    """TVM takes no other path."""
    if os.fsencode(folder) == str(folder).encode(errors="replace"):
        yield str(folder)
        return
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def load_model(path: Path) -> Any:
    """The library that is at `path` now. It is unloaded with the last reference to it."""
    # dlopen answers a name that it knows with the library it loaded then, even if the file has been replaced. So each
    # load spells the path in a new way: its serial number in binary, written with separators that change nothing.
    spelling = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
    try:
        with _named_in_utf8(path.parent) as folder:
            return load_runtime().load_module(f"{folder}/{spelling}{path.name}", keep_module_alive=False)
    except (RuntimeError, UnicodeError) as error:
        cause = str(error).strip().rpartition(f"{path.name}: ")[2]
        raise ArtifactError(f"Cannot load {path} ({cause}). Compile the model for this machine.") from None
