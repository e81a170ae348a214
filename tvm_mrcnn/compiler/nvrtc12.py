"""NVRTC 12, for a device whose driver cannot load CUDA 13's machine code.

It is kept in a cache and run in a process of its own: installed or loaded beside CUDA 13's, torch and the CUDA
bindings could take it for theirs.
"""

import os
import platform
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tvm_mrcnn.errors import Error
from tvm_mrcnn.system import downloads

_RELEASE = "12.2.140"  # JetPack 6.0's, so that every JetPack 6 has a driver at least as new
_HEADERS = {"nvidia-cuda-runtime-cu12": "cuda_runtime", "nvidia-cuda-nvcc-cu12": "cuda_nvcc"}  # for float16


class Nvrtc12:
    name, version, adds_ptx = "NVRTC", (12, 2), False

    def __init__(self) -> None:
        self.architectures = [70, 72, 75, 80, 86, 87, 89, 90]

    def check(self, architectures: Sequence[int], precision: str) -> None:
        _folders(half=precision == "fp16")

    def image(self, source: str, architectures: Sequence[int]) -> bytes:
        (architecture,) = architectures
        libraries, *includes = _folders(half="#include <cuda_fp16.h>" in source)
        script = Path(__file__).with_name("nvrtc_process.py")
        options = [f"-arch=sm_{architecture}", "-w", *(f"-I{folder}" for folder in includes)]
        done = subprocess.run(
            [sys.executable, "-I", script, libraries / "libnvrtc.so.12", *options],
            input=source.encode(),
            capture_output=True,
            env={**os.environ, "LD_LIBRARY_PATH": f"{libraries}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")},
        )
        if done.returncode:
            log = done.stderr.decode(errors="replace")[-2000:]
            raise Error(f"NVRTC 12 failed. Put an nvcc of CUDA 12 on PATH to build with that.\n{log}")
        return done.stdout


def _folders(half: bool) -> list[Path]:
    """The libraries' folder, and then those of the headers."""
    includes = [_unpacked(package) / name / "include" for package, name in _HEADERS.items() if half]
    return [_unpacked("nvidia-cuda-nvrtc-cu12") / "cuda_nvrtc" / "lib", *includes]


def _unpacked(package: str) -> Path:
    path = downloads.cached_wheel(package, _RELEASE, platform.machine())
    if not (folder := path.with_suffix("")).is_dir():
        with tempfile.TemporaryDirectory(dir=path.parent) as staging, zipfile.ZipFile(path) as wheel:
            wheel.extractall(staging)
            try:
                Path(staging, "nvidia").rename(folder)
            except OSError:
                if not folder.is_dir():  # or else another process was quicker
                    raise
    return folder
