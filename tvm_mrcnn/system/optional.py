"""Imports of the packages that only some features need, and that a device or a light install may lack."""

import importlib
import shlex
import sys
from typing import Any

from tvm_mrcnn.errors import Error

# What to install for a module, where that is not its own name. Whatever needs torch here needs torchvision too.
_PACKAGES = {"torch": "torch torchvision", "yaml": "pyyaml", "PIL": "pillow", "cv2": "opencv-python-headless"}
_PACKAGES |= {"tvm": "apache-tvm", "tvm_ffi": "apache-tvm-ffi", "google": "protobuf"}


def advice(module: str) -> str:
    """The command names this Python, since its environment need not be the active one."""
    name = module.partition(".")[0]
    return f"Install it with `{shlex.quote(sys.executable)} -m pip install {_PACKAGES.get(name, name)}`."


def missing_package(error: ModuleNotFoundError) -> str | None:
    """None if the package is there, so that the fault is not the user's."""
    name = error.name or "."
    return None if "." in name or name in sys.stdlib_module_names else name


def require(module: str, purpose: str) -> Any:
    """Import `module`, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"{purpose} needs {module.partition('.')[0]} ({error}). {advice(module)}") from None
