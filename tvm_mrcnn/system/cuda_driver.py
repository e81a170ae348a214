"""What NVIDIA's driver says about this machine's GPUs, and where CUDA's files may be."""

import ctypes
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from tvm_mrcnn.errors import ArtifactError

RUNTIME_MAJOR = 13  # of the CUDA runtime library that TVM's wheel links

_LIBRARY = "libcuda.so.1"
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # error codes
_MAJOR, _MINOR = 75, 76  # device attributes


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: int  # 87 is sm_87
    memory: int  # bytes
    driver: tuple[int, int]  # the newest CUDA that its driver runs


def library() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


def error_name(status: int) -> str:
    name = ctypes.c_char_p()
    library().cuGetErrorName(status, ctypes.byref(name))
    return f"{(name.value or b'CUDA error').decode()}, {status}"


def gpus() -> list[Gpu]:
    """At least one, or an ArtifactError that says what is missing."""
    try:
        driver = library()
        status = driver.cuInit(0)
    except OSError:
        status = _STUB_LIBRARY
    if status == _STUB_LIBRARY:
        raise ArtifactError(
            f"This machine has no NVIDIA driver ({_LIBRARY} cannot be loaded). Install one, start a container with "
            "--gpus all, or compile for the CPU with --target cpu."
        )
    count, version = ctypes.c_int(), ctypes.c_int()
    status = status or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        raise ArtifactError(
            f"The NVIDIA driver cannot start ({error_name(status)}). See what nvidia-smi "
            "says. A process that was forked from one that used the GPU cannot use it: start it with spawn."
        )
    if not count.value:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        advice = "See what nvidia-smi says" if hidden is None else f"CUDA_VISIBLE_DEVICES is {hidden!r}: unset it"
        raise ArtifactError(f"The NVIDIA driver finds no GPU. {advice}, or compile for the CPU with --target cpu.")
    driver.cuDriverGetVersion(ctypes.byref(version))
    return [
        _described(driver, index, (version.value // 1000, version.value % 1000 // 10)) for index in range(count.value)
    ]


def toolkit_roots() -> list[Path]:
    """Folders that may hold CUDA's `bin`, `include` and `lib`: the one that the user names, pip's, the usual one."""
    named = [Path(os.environ[name]) for name in ("CUDA_PATH", "CUDA_HOME") if os.environ.get(name)]
    spec = importlib.util.find_spec("nvidia")
    pips = [Path(folder, f"cu{RUNTIME_MAJOR}") for folder in (spec and spec.submodule_search_locations) or ()]
    return [*named, *pips, Path("/usr/local/cuda")]


def _described(driver: ctypes.CDLL, index: int, version: tuple[int, int]) -> Gpu:
    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    return Gpu(name.value.decode(errors="replace"), 10 * major.value + minor.value, memory.value, version)
