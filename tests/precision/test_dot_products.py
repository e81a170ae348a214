"""Each instruction set's int16, int8 and bf16 kernels against exact arithmetic, at the extremes of their ranges."""

import dataclasses
import json
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm_ffi
from kernels import CPU, HOST, run

from tvm_mrcnn import targets
from tvm_mrcnn.ops.coding import BFLOAT16, Coding
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.schedules import compile_kernel
from tvm_mrcnn.schedules.llvm import conv, winograd
from tvm_mrcnn.schedules.llvm.choice import direct_knobs
from tvm_mrcnn.schedules.llvm.dot import instruction_of
from tvm_mrcnn.schedules.llvm.winograd import WinogradKnobs


def cpu(name, triple="x86_64-linux-gnu"):
    return targets.resolve(json.dumps({"kind": "llvm", "mtriple": triple, "mcpu": name}))


# name: target, the instruction in its assembly, and what a CPU needs to run that code
INT8 = {
    "avx512-vnni": (cpu("cascadelake"), r"vpdpbusd.*%zmm", "avx512_vnni"),
    "avx-vnni": (cpu("alderlake"), r"vpdpbusd.*%ymm", "avx_vnni"),
    "avx2": (cpu("x86-64-v3"), r"vpmaddwd.*%ymm", "avx2"),
    "arm": (targets.resolve("rpi5"), r"sdot\s+v", "asimddp"),
}
INT16 = {
    "avx512-vnni": (cpu("cascadelake"), r"vpdpwssd.*%zmm", "avx512_vnni"),
    "avx-vnni": (cpu("alderlake"), r"\{vex\}\s+vpdpwssd.*%ymm", "avx_vnni"),
    "avx2": INT8["avx2"],
}
BF16 = {
    "avx512-bf16": (cpu("cooperlake"), r"vdpbf16ps.*%zmm", "avx512_bf16"),
    "arm": (cpu("neoverse-v1", "aarch64-linux-gnu"), r"bfdot\s+v", "bf16"),
}
SHAPES = {"1x1": (512, Window()), "3x3": (48, Window.square(3, 2)), "in passes": (2048, Window.square(3))}


def emulated(built, arguments, output, folder):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("needs qemu-user and g++-aarch64-linux-gnu")
    built.write_to_file(str(folder / "kernel.o"))
    include = [f"-I{tvm_ffi.libinfo.find_include_path()}", f"-I{tvm_ffi.libinfo.find_dlpack_include_path()}"]
    sources = [Path(__file__).with_name("run_kernel.c"), folder / "kernel.o"]
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", *include, *sources, "-o", folder / "run"], check=True)
    words = []
    for index, value in enumerate([*arguments, np.zeros(*output)]):
        if isinstance(value, np.ndarray):
            value.tofile(folder / f"{index}.bin")
            value = (
                f"{index}.bin:{'iuf'.index(value.dtype.kind)}:{8 * value.itemsize}:{','.join(map(str, value.shape))}"
            )
        words.append(str(value))
    subprocess.run(["qemu-aarch64", "-cpu", "max", "run", *words], check=True, cwd=folder)
    return np.fromfile(folder / f"{len(arguments)}.bin", output[1]).reshape(output[0])


def convolved(op, machine, inputs, weight, bias, size, folder, knobs=None):
    target, mnemonic, needs = machine
    kernel = CPU.build(op, knobs or direct_knobs(op, 5000, target), target)
    built = compile_kernel(kernel.func, target)
    assert mnemonic is None or re.search(mnemonic, built.inspect_source("asm"))
    arguments = [*inputs, *kernel.pack(weight, bias), 1, *size]
    output = ((int(np.prod(op.window.output_size(*size))), op.stored_outputs), op.output_dtype)
    if needs == "avx_vnni" and not op.int16 and "avx512_vnni" in HOST.cpu_features:
        needs = "avx512_vnni"  # the same instruction on the same 256 bits, in its other encoding
    if needs in HOST.cpu_features:
        return run(compile_kernel(kernel.func, HOST), arguments, [output])[0]
    if target.machine == "aarch64" and platform.machine() != "aarch64":
        return emulated(built, arguments, output, folder)
    pytest.skip(f"hardware: compiled, but this CPU lacks {needs}")


def exact(x, weight, bias, op, size):
    maps = torch.tensor(x.astype(np.float64)).T.reshape(1, -1, *size)
    parameters = (torch.tensor(array.astype(np.float64)) for array in (weight, bias))
    return torch.conv2d(maps, *parameters, op.window.stride, op.window.padding, 1, op.groups)[0].flatten(1).T.numpy()


@pytest.mark.parametrize("shape", ["1x1", "3x3", pytest.param("in passes", marks=pytest.mark.full)])
@pytest.mark.parametrize(("dtype", "low", "high"), [("uint8", 0, 255), ("int8", -127, 127)])
@pytest.mark.parametrize("name", INT8)
def test_integer_sums_are_exact(name, dtype, low, high, shape, tmp_path):
    (channels, window), size, rng = SHAPES[shape], (4, 5), np.random.default_rng(0)
    op = Conv(channels, 64, window, dtype=dtype, coding=Coding("float32"))
    x = rng.choice([low, high, 1], (20, channels)).astype(dtype)
    weight = rng.choice([-127, 127, 1], (64, channels, *window.kernel)).astype(np.float32)
    x[:10], x[-1], weight[0], weight[1] = high, low, 127, -127
    got = convolved(op, INT8[name], [x], weight, np.zeros(64, np.float32), size, tmp_path)
    want = exact(x, weight, np.zeros(64), op, size)
    # The sums are whole numbers. Only beyond 2^24 does their conversion to float32 round them.
    np.testing.assert_allclose(got, want, rtol=0, atol=0 if window.taps * channels * 255 * 127 < 2**24 else 128)


@pytest.mark.parametrize(("output", "activation"), [("uint8", "relu"), ("int8", "none")])
@pytest.mark.parametrize("name", INT8)
def test_outputs_are_rounded_and_saturate(name, output, activation, tmp_path):
    op = Conv(32, 32, Window.square(3), 4, activation, "same", dtype="uint8", coding=Coding(output, "int8"))
    rng, size = np.random.default_rng(1), (5, 7)
    x, residual = rng.integers(0, 256, (35, 32), np.uint8), rng.integers(-127, 128, (35, 32), np.int8)
    weight, bias = rng.integers(-127, 128, (32, 8, 3, 3)).astype(np.float32), rng.normal(0, 9, 32).astype(np.float32)
    weight[:, 0, 0, 0], factor = 127, rng.uniform(0.2, 2, 32).astype(np.float32)
    got = convolved(op, INT8[name], [x, residual, factor], weight / 512, bias, size, tmp_path)
    want = (exact(x, weight / 512, bias, op, size) + residual * factor).clip(
        *((0, 255) if output == "uint8" else (-127, 127))
    )
    assert np.abs(got - want).max() <= 0.501
    assert {want.min(), want.max()} <= {0, 255, -127, 127}


def bits(values):
    return torch.tensor(values).bfloat16().view(torch.uint16).numpy()


@pytest.mark.parametrize(("dtype", "target"), [("int8", INT8["avx2"][0]), (BFLOAT16, BF16["avx512-bf16"][0])])
@pytest.mark.parametrize(("int16", "tolerance"), [(False, 5e-5), (True, 4e-3)])
def test_winograd_from_narrow_weights(dtype, target, int16, tolerance, tmp_path, monkeypatch):
    """With ordinary arithmetic in place of int16's instruction, so that any CPU runs it."""
    monkeypatch.setattr(winograd, "use", lambda *arguments: None)
    op, size = Conv(32, 32, Window.square(3), dtype=dtype, coding=Coding("float32")), (7, 11)
    rng, knobs = np.random.default_rng(3), WinogradKnobs(5, 4, 2, 3, shared=True, compact=True, int16=int16)
    x, weight = rng.integers(-127, 128, (77, 32)).astype("f4"), rng.integers(-127, 128, (32, 32, 3, 3)).astype("f4")
    weight[:, 0, 0, 0], bias = 127, rng.normal(0, 99, 32).astype("f4")
    weight *= 2.0 ** rng.integers(-6, -3, (32, 1, 1, 1))
    assert CPU.build(op, knobs, target).pack(weight, bias)[0].nbytes == weight.size * np.dtype(dtype).itemsize
    stored = bits(x) if dtype == BFLOAT16 else x.astype(dtype)
    got = convolved(op, (target, None, HOST.cpu_features[0]), [stored], weight, bias, size, tmp_path, knobs)
    want = exact(x, weight, bias, op, size)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


@pytest.mark.parametrize("shape", ["1x1", "3x3"])
@pytest.mark.parametrize("name", [*BF16, "plain"])
def test_bfloat16_is_summed_in_float32(name, shape, tmp_path, monkeypatch):
    """`plain` is the AVX-512 kernel with ordinary arithmetic in place of its instruction, which any CPU can run."""
    (channels, window), size, rng = SHAPES[shape], (4, 5), np.random.default_rng(2)
    op = Conv(channels, 64, window, dtype=BFLOAT16, coding=Coding("float32"))
    x = rng.choice([-255, 255, 1], (20, channels)).astype(np.float32)  # the largest whole numbers that it holds
    weight = rng.choice([-127, 127, 1], (64, channels, *window.kernel)).astype(np.float32)
    x[:10], weight[0] = 255, 127
    if name == "plain":
        monkeypatch.setattr(conv, "use", lambda *arguments: None)
    machine = BF16.get(name, (BF16["avx512-bf16"][0], None, HOST.cpu_features[0]))
    knobs = dataclasses.replace(direct_knobs(op, 5000, machine[0]), int16=False)
    layer = weight * 2.0**-100, np.zeros(64, np.float32)
    got = convolved(op, machine, [bits(x * 2.0**100)], *layer, size, tmp_path, knobs)
    np.testing.assert_array_equal(got, exact(x, weight, np.zeros(64), op, size))


@pytest.mark.parametrize("window", [Window(), Window.square(3)], ids=["1x1", "3x3"])
@pytest.mark.parametrize("name", ["cooperlake", "sapphirerapids", "znver4"])
def test_bfloat16_maps_take_no_product_that_is_slow_on_intel(name, window):
    op = Conv(256, 256, window, dtype=BFLOAT16, coding=Coding(BFLOAT16))
    assert CPU.default_knobs(op, 5000, cpu(name)).int16
    assert instruction_of(dataclasses.replace(op, groups=32), cpu(name)) is None


@pytest.mark.parametrize("name", [*INT16, "plain"])
def test_int16_sums_cannot_overflow(name, tmp_path, monkeypatch):
    """The worst rows: equal to a weight column or opposite to it, and one value among zeros, huge or tiny."""
    channels, rng = 512, np.random.default_rng(4)
    weight = rng.standard_normal((64, channels)).astype(np.float32)
    weight[0], weight[1], weight[2], weight[3:6] = 1, np.sign(weight[1]), np.abs(weight[2]), 0
    weight[3, 7], weight[4, :4] = -3e4, 1  # the largest codes: alone, and side by side
    x = np.concatenate([weight, -weight, weight[:6] * 1e12, weight[:6] * 1e-9, np.full((1, channels), 1e-30, "f4")])
    op, size = Conv(channels, 64, int16=True), (1, len(x))
    if name == "plain":  # the AVX-512 kernel, on any CPU
        monkeypatch.setattr(conv, "use", lambda *arguments: None)
    machine = INT16.get(name, (INT16["avx512-vnni"][0], None, HOST.cpu_features[0]))
    got = convolved(op, machine, [x], weight[..., None, None], np.zeros(64, np.float32), size, tmp_path)
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    # Each side is off by at most half a code in each of a stretch's 256 places.
    limit = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1)) * 8 * (1 / 32700 + 1 / 32766)
    assert (np.abs(got - x @ weight.T) <= limit + 1e-20).all()


def test_int16_winograd_cannot_overflow(tmp_path):
    """Every pixel and every tap is a multiple of one vector, so at each frequency a row is parallel to a column."""
    rng, size = np.random.default_rng(5), (10, 10)
    op, target = Conv(256, 32, Window.square(3), int16=True), INT16["avx2"][0]
    vectors = np.stack([np.ones(256), rng.standard_normal(256), np.eye(256)[9], np.zeros(256)])
    weight = (vectors[np.arange(32) % 4, :, None, None] * rng.standard_normal((32, 1, 3, 3))).astype(np.float32)
    knobs = WinogradKnobs(5, 6, 2, 2, shared=False, compact=True, int16=True)
    x = (vectors[np.arange(100) // 34] * rng.standard_normal((100, 1)) * 1e10).astype(np.float32)
    got = convolved(op, (target, *INT16["avx2"][1:]), [x], weight, np.zeros(32, np.float32), size, tmp_path, knobs)
    want = exact(x, weight, np.zeros(32), op, size)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-2 * np.abs(want).max())


@pytest.mark.parametrize(
    "op", [Conv(512, 256, int16=True, rectified=True), Conv(256, 256, Window.square(3), int16=True)], ids=["1x1", "3x3"]
)
@pytest.mark.parametrize("name", INT16)
def test_int16_sums_stay_in_registers(name, op):
    target, mnemonic, _ = INT16[name]
    knobs = CPU.default_knobs(op, 50000, target)
    assembly = compile_kernel(CPU.build(op, knobs, target).func, target).inspect_source("asm")
    loops = [block for block in re.split(r"^\tj\w+\t.*$|^\.LBB", assembly, flags=re.M) if re.search(mnemonic, block)]
    assert len(loops) >= 1 + op.rectified
    for loop in loops:
        assert len(re.findall(mnemonic, loop)) >= knobs.rows * knobs.vectors * knobs.unroll
        assert not re.search(r"vmov\w+\t%[yz]mm\d+, .*\(", loop)
