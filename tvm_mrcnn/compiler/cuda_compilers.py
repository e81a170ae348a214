"""From CUDA source to machine code, with nvcc or NVRTC. Neither gets fast-math, and neither needs a GPU."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from tvm_mrcnn.compiler.nvrtc12 import Nvrtc12
from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.schedules.cuda import instructions
from tvm_mrcnn.system import cuda_driver
from tvm_mrcnn.targets import Target, jetpacks

_INSTALL = "pip install 'cuda-toolkit[nvrtc,nvfatbin,cudart,crt]==13.0.*' 'cuda-bindings>=13.2'"
_TENSOR_CORES = 70  # the first architecture with them

# In place of TVM's preamble, which needs headers that NVRTC's wheels lack.
_PREAMBLE = """\
#ifdef __CUDACC_RTC__
typedef long long int64_t;
typedef unsigned long long uint64_t;
#else
#include <cstdint>
#endif
#define uint unsigned int
#define uchar unsigned char
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
"""
_HALF_PREAMBLE = """\
#include <cuda_fp16.h>
struct __align__(8) half4 { half x, y, z, w; };
static __device__ half max(half a, half b) { return __hgt(a, b) ? a : b; }
"""


class Compiler(Protocol):
    name: str
    version: tuple[int, int]
    architectures: list[int]
    adds_ptx: bool

    def image(self, source: str, architectures: Sequence[int]) -> bytes:
        """Machine code for each architecture, each from its own PTX. If it `adds_ptx`, also that of `with_ptx`."""

    def check(self, architectures: Sequence[int], precision: str) -> None:
        """Raise if a part that such a build needs is not installed."""


def find(target: Target, precision: str = "fp32") -> Compiler:
    """The compiler that the target names, or else the first that is installed and knows its architectures."""
    if precision == "fp16" and target.gpu_architectures[0] < _TENSOR_CORES:
        raise InputError(f"fp16 needs tensor cores, which start with sm_{_TENSOR_CORES}. Use --precision fp32.")
    choice = target.cuda_compiler
    installed = [*(_nvcc(choice) if choice != "nvrtc" else ()), *(_nvrtc() if choice in ("", "nvrtc") else ())]
    if choice == jetpacks.CUDA_12:
        installed = [*(nvcc for nvcc in _nvcc("") if nvcc.version[0] == 12), Nvrtc12()]
    if not installed:
        raise Error(
            f"Building for CUDA needs {choice or 'nvcc or NVRTC'}, which is not installed. "
            f"Install the CUDA toolkit, or: {_INSTALL}"
        )
    for compiler in installed:
        if set(target.gpu_architectures) <= set(compiler.architectures):
            compiler.check(target.gpu_architectures, precision)
            return compiler
    first = installed[0]
    unknown = min(set(target.gpu_architectures) - set(first.architectures))
    raise InputError(
        f"{first.name} {first.version[0]}.{first.version[1]} cannot build for sm_{unknown}. "
        f"It knows {', '.join(f'sm_{known}' for known in first.architectures)}."
    )


def standalone(generated: str) -> str:
    """TVM's kernels, under our preamble."""
    kernels = generated[generated.index('extern "C" __global__') :]
    half = _HALF_PREAMBLE * bool(re.search(r"\bhalf\b", kernels)) + "#include <mma.h>\n" * ("wmma::" in kernels)
    return _PREAMBLE + half + instructions.SOURCE * bool(re.search(r"\bptx_mma\(", kernels)) + kernels


def with_ptx(architectures: Sequence[int]) -> list[int]:
    """The oldest, which any GPU from there on can compile, and the first with the pipeline, which newer ones prefer."""
    pipelined = [architecture for architecture in architectures if architecture >= instructions.ASYNC_COPIES]
    return sorted({architectures[0], *pipelined[:1]})


class Nvcc:
    name, adds_ptx = "nvcc", True

    def __init__(self, path: str) -> None:
        self.path = path
        release = re.search(r"release (\d+)\.(\d+)", self._run("--version"))
        self.version = (int(release[1]), int(release[2])) if release else (0, 0)
        self.architectures = sorted(map(int, re.findall(r"sm_(\d+)", self._run("--list-gpu-code"))))

    def image(self, source: str, architectures: Sequence[int]) -> bytes:
        options = ["-fatbin", "-w", f"--threads={len(architectures)}"]
        for number in architectures:
            ptx = f",compute_{number}" * (number in with_ptx(architectures))
            options += ["-gencode", f"arch=compute_{number},code=[sm_{number}{ptx}]"]
        with tempfile.TemporaryDirectory() as folder:
            code, image = Path(folder, "kernels.cu"), Path(folder, "kernels.fatbin")
            code.write_text(source, encoding="utf-8")
            self._run(*options, "-o", str(image), str(code))
            return image.read_bytes()

    def check(self, architectures: Sequence[int], precision: str) -> None:
        pass

    def _run(self, *arguments: str) -> str:
        done = subprocess.run([self.path, *arguments], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Error(
                f"{self.path} failed. Repair it, or take it off PATH to build with NVRTC.\n{done.stderr[-2000:]}"
            )
        return done.stdout


class Nvrtc:
    name = "NVRTC"

    def __init__(self, bindings: Any) -> None:
        self._nvrtc, self._packer = bindings, _nvfatbin()
        self.adds_ptx = self._packer is not None
        self.version = tuple(bindings.nvrtcVersion()[1:])
        self.architectures = sorted(bindings.nvrtcGetSupportedArchs()[1])
        self._includes = [root / "include" for root in cuda_driver.toolkit_roots() if (root / "include").is_dir()]

    def image(self, source: str, architectures: Sequence[int]) -> bytes:
        built = [self._compile(source, architecture) for architecture in architectures]
        if self._packer is None:
            return built[0][0]
        packer = self._packer
        handle = packer.create(["-compress=true"], 1)
        try:
            for architecture, (cubin, ptx) in zip(architectures, built, strict=True):
                packer.add_cubin(handle, cubin, len(cubin), str(architecture), "kernels")
                if architecture in with_ptx(architectures):
                    packer.add_ptx(handle, ptx, len(ptx), str(architecture), "kernels", "")
            image = bytearray(packer.size(handle))
            packer.get(handle, image)
            return bytes(image)
        finally:
            packer.destroy(handle)

    def check(self, architectures: Sequence[int], precision: str) -> None:
        if len(architectures) > 1 and self._packer is None:
            raise Error(
                f"NVRTC needs nvFatbin to build for several GPUs. Name one, as in --target cuda:sm_87, or: {_INSTALL}"
            )
        for header in ("cuda_fp16.h", "mma.h", "crt/mma.h") if precision == "fp16" else ():
            if not any((folder / header).is_file() for folder in self._includes):
                raise Error(f"Building fp16 with NVRTC needs CUDA's header {header}. Install it with: {_INSTALL}")

    def _compile(self, source: str, architecture: int) -> tuple[bytes, bytes]:
        nvrtc = self._nvrtc
        options = [f"-arch=sm_{architecture}".encode(), b"-w", *(b"-I" + bytes(folder) for folder in self._includes)]
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

        def output(kind: str) -> bytes:
            room = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
            getattr(nvrtc, f"nvrtcGet{kind}")(program, room)
            return bytes(room)

        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = output("ProgramLog").decode(errors="replace").rstrip("\0")
                raise Error(f"NVRTC failed. Install the CUDA toolkit to build with nvcc.\n{log[-2000:]}")
            return output("CUBIN"), output("PTX")
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def _nvfatbin() -> Any:
    """The bindings of the library that packs several images into one, or None."""
    try:
        from cuda.bindings import nvfatbin

        nvfatbin.version()
    except (ImportError, RuntimeError):
        return None
    return nvfatbin


def _nvcc(choice: str) -> list[Compiler]:
    places = ["nvcc", *(str(root / "bin" / "nvcc") for root in cuda_driver.toolkit_roots())]
    path = next(filter(None, map(shutil.which, places if choice in ("", "nvcc") else [choice])), None)
    return [Nvcc(path)] if path else []


def _nvrtc() -> list[Compiler]:
    try:
        from cuda.bindings import nvrtc

        return [Nvrtc(nvrtc)]
    except (ImportError, RuntimeError):  # the bindings, or the library behind them
        return []
