"""Loads shared libraries: TVM's runtime, once per process, and the models."""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import itertools
import os
import sys
import threading
from pathlib import Path
from typing import Any

from tvm_mrcnn.errors import ArtifactError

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
        ffi = _import_ffi()
        if ffi.get_global_func("runtime.config_threadpool", allow_missing=True) is None:
            ctypes.CDLL(str(runtime_home()[0] / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
        return ffi


def _import_ffi() -> Any:
    if "torch" in sys.modules or "tvm_ffi" in sys.modules:
        return importlib.import_module("tvm_ffi")
    # tvm_ffi imports torch whenever it can, which costs seconds and hundreds of MB, and it has no switch for that.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("tvm_ffi")
    finally:
        del sys.modules["torch"]


def load_model(path: Path) -> Any:
    """The library that is at `path` now. It is unloaded with the last reference to it."""
    # dlopen answers a name that it knows with the library it loaded then, even if the file has been replaced. So each
    # load spells the path in a new way: its serial number in binary, written with separators that change nothing.
    spelling = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
    try:
        return load_runtime().load_module(f"{path.parent}/{spelling}{path.name}", keep_module_alive=False)
    except (RuntimeError, UnicodeError) as error:
        cause = str(error).strip().rpartition(f"{path.name}: ")[2]
        raise ArtifactError(f"Cannot load {path} ({cause}). Compile the model for this machine.") from None
