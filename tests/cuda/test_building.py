"""Targets, the two CUDA compilers, and what a built library holds."""

import dataclasses
import json
import re
import shutil
import struct
from pathlib import Path
from unittest import mock

import pytest

from tvm_mrcnn import compile as command
from tvm_mrcnn import schedules, targets
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.compiler import build, cuda_compilers, export
from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.system import cuda_driver

PTX, MACHINE_CODE = 1, 2


def images_in(library):
    """The kind and the architecture of each entry of a library's fatbin."""
    content = library.read_bytes()
    start = content.index(struct.pack("<IHH", 0xBA55ED50, 1, 16)) + 16
    at, end, entries = start, start + struct.unpack_from("<Q", content, start - 8)[0], []
    while at < end:
        kind, _, header, size, architecture = struct.unpack_from("<HHIQ12xI", content, at)
        entries.append((kind, architecture))
        at += header + size
    assert b"__global__" not in content
    return sorted(entries)


def library_for(target, path, op=None):
    """By default a convolution whose loads have four float16 values."""
    op = op or Conv(4, 16, Window((3, 3)), dense_channels=True, dtype="float16")
    cuda = schedules.backend_for(target)
    kernel = cuda.build(op, cuda.default_knobs(op, 1, target), target)
    export.write_library(schedules.compile_kernel(kernel.func, target), path, target)
    return path


def test_cuda_is_the_local_gpus(driver):
    described, assumed = driver.call("describe_target", "cuda", gpus="89,86,89")
    assert described["gpu_architectures"] == [86, 89] and described["cpu_features"] == [] and not assumed


def test_without_a_gpu_cuda_is_portable_and_says_so(driver):
    described, (note,) = driver.call("describe_target", "cuda", gpus="")
    assert described["gpu_architectures"] == [75, 80, 90] and "No GPU" in note and "PTX" in note


@pytest.mark.parametrize(
    ("target", "precision", "cause"),
    [
        ("cuda:87", "fp32", "as in cuda:sm_87"),
        ("cuda:", "fp32", "names no GPU architecture"),
        ("cuda:sm_99", "fp32", "cannot build for sm_99. It knows .*sm_87"),
        ("cuda:sm_61", "fp16", "needs tensor cores"),
        ("cuda:sm_87", "int8", "fp32 or fp16"),
        ('{"kind": "cuda", "arch": "sm_87", "warps": 3}', "fp32", "does not accept"),
        ('{"kind": "cuda"}', "fp32", '"arch"'),
        ('{"kind": "cuda", "arch": "sm_87", "host": "c"}', "fp32", "host"),
    ],
)
def test_a_request_that_cannot_be_met(nvcc, tmp_path, target, precision, cause):
    with pytest.raises(InputError, match=cause):
        build.check_request(target, precision, tmp_path / "out")


def test_with_no_compiler_the_error_says_what_to_install(tmp_path):
    with (
        mock.patch.object(cuda_driver, "toolkit_roots", list),
        mock.patch.dict("os.environ", PATH=str(tmp_path)),
        mock.patch.dict("sys.modules", {"cuda.bindings": None}),
        pytest.raises(Error, match=r"nvcc or NVRTC.*pip install"),
    ):
        build.check_request("cuda:sm_87", "fp32", tmp_path / "out")


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_a_library_holds_machine_code_and_ptx(nvcc, tmp_path, compiler):
    if compiler == "nvrtc" and not (cuda_compilers._nvrtc() and cuda_compilers._nvfatbin()):
        pytest.skip("NVRTC or nvFatbin is not installed")
    target, pipelined = targets.cuda("two", [90, 75], compiler=compiler), Conv(16, 16, dtype="float16")
    library = library_for(target, tmp_path / "kernel.so", pipelined)
    assert images_in(library) == [(PTX, 75), (PTX, 90), (MACHINE_CODE, 75), (MACHINE_CODE, 90)]


def test_nvrtc_alone_builds_for_one_gpu(nvcc, tmp_path):
    if not cuda_compilers._nvrtc():
        pytest.skip("NVRTC is not installed")
    one = targets.cuda("one", [87], compiler="nvrtc")
    with mock.patch.object(cuda_compilers, "_nvfatbin", lambda: None):
        assert library_for(one, tmp_path / "kernel.so").read_bytes().count(b"\x7fELF") == 2
        assert export.describe_target(one)["ptx"] is False
        with pytest.raises(Error, match="Name one"):
            cuda_compilers.find(dataclasses.replace(one, gpu_architectures=(75, 87)))


def test_the_host_can_be_another_processor(nvcc, tmp_path):
    if not shutil.which("aarch64-linux-gnu-g++"):
        pytest.skip("the cross compiler for aarch64 is not installed")
    name = json.dumps({"kind": "cuda", "arch": "sm_87", "host": {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}})
    library = library_for(targets.resolve(name), tmp_path / "kernel.so")
    assert (MACHINE_CODE, 87) in images_in(library) and struct.unpack_from("<H", library.read_bytes(), 18) == (183,)


def test_the_cuda_runtime_is_found_where_pip_put_it():
    def only_pips(path):
        if "site-packages/nvidia/" not in path:
            raise OSError

    if not any("site-packages" in str(root) and root.is_dir() for root in cuda_driver.toolkit_roots()):
        pytest.skip("pip has not installed CUDA's runtime")
    with mock.patch("ctypes.CDLL", side_effect=only_pips) as load:
        libraries._load_cudart()
    assert Path(load.call_args[0][0]).is_file()
    with mock.patch("ctypes.CDLL", side_effect=OSError), pytest.raises(Error, match=r"pip install.*cuda-runtime"):
        libraries._load_cudart()


@pytest.mark.full
def test_the_command_on_a_machine_without_a_gpu(nvcc, tmp_path, capsys):
    if not targets.resolve("cuda").assumed:
        pytest.skip("hardware: this machine has a GPU")
    assert command.main(["--target", "cuda", "-o", str(tmp_path / "model")]) == 0
    printed = capsys.readouterr()
    assert "No GPU was found" in printed.err and re.search(r"sm_75, sm_80, sm_90, and PTX", printed.out)
    assert images_in(tmp_path / "model" / "model.so") == [
        (PTX, 75),
        (PTX, 80),
        *((MACHINE_CODE, n) for n in (75, 80, 90)),
    ]
    assert Manifest.read(tmp_path / "model").target["cuda_version"][0] >= 12
