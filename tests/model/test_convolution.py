"""The convolution templates against PyTorch, at sizes on both sides of their tiles' edges."""

import dataclasses
import re

import numpy as np
import pytest
import torch
import torchvision
from kernels import CPU, HOST, WIDTHS, run

from tvm_mrcnn import targets
from tvm_mrcnn.ops import winograd
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.schedules import compile_kernel
from tvm_mrcnn.schedules.llvm.choice import direct_knobs
from tvm_mrcnn.schedules.llvm.dot import instruction_for
from tvm_mrcnn.schedules.llvm.tiles import default_tile
from tvm_mrcnn.schedules.llvm.winograd import WinogradKnobs

SAME = Window.square(3)


def in_patches(m, tiles=3, **others):
    """Winograd's knobs around a target's own register tile."""
    return lambda op, target: WinogradKnobs(m, *default_tile(target, op.stored_outputs), tiles, m % 4 > 0, **others)


def direct(**changes):
    return lambda op, target: dataclasses.replace(direct_knobs(op, 10000, target), **changes)


CASES = {
    "1x1": (Conv(24, 128, activation="relu", residual="same"), direct()),
    "1x1, stride 2": (Conv(64, 40, Window.square(1, 2)), direct()),
    "1x1 plus a coarser map": (Conv(32, 64, residual="upsampled"), direct()),
    "stem": (Conv(3, 64, Window((7, 7), (2, 2)), activation="relu", dense_channels=True), direct()),
    "3x3, stride 2": (Conv(20, 48, Window.square(3, 2), activation="sigmoid"), direct()),
    "3x3 in passes": (
        Conv(128, 64, Window.square(3, 2), residual="same"),
        direct(vectors=1, tiles=3, panels=2, depth=64),
    ),
    "uneven window": (Conv(16, 16, Window((2, 5), (1, 3), (2, 0), (3, 1))), direct()),
    "groups of 4": (Conv(64, 64, SAME, groups=16), direct()),
    "groups across panels": (Conv(30, 42, SAME, groups=6), direct()),
    "dense": (Conv(80, 64, Window((7, 7)), fixed_size=(7, 7)), direct()),
    **{f"winograd {m}": (Conv(24, 32, SAME, 1, "relu", "same"), in_patches(m)) for m in winograd.PATCH_SIZES},
    **{f"winograd {m}, compact": (Conv(24, 40, SAME), in_patches(m, compact=True)) for m in winograd.PATCH_SIZES},
    "winograd over RoIs": (Conv(32, 16, SAME, fixed_size=(14, 14)), in_patches(5, 4)),
}

INT16_CASES = {
    "1x1 in stretches": (Conv(530, 40, activation="relu", residual="same"), direct(int16=True)),
    "1x1 with lists": (Conv(128, 128, Window.square(1, 2), residual="upsampled"), direct(int16=True, sparse=True)),
    "3x3, stride 2": (Conv(40, 48, Window.square(3, 2)), direct()),
    "dense in passes": (Conv(128, 64, Window((3, 3)), fixed_size=(3, 3)), direct(tiles=3, depth=64, sparse=True)),
    "deformable": (Conv(64, 32, SAME, deformation=Deformation(2, "factor")), direct()),
    "winograd 2": (Conv(24, 32, SAME, 1, "relu", "same"), in_patches(2, int16=True)),
    "winograd 4 in stretches": (Conv(384, 40, SAME), in_patches(4, int16=True)),
    "winograd 5, compact": (Conv(40, 32, SAME), in_patches(5, int16=True, compact=True)),
}
WITH_LISTS = {
    "1x1": (Conv(64, 40, activation="relu", residual="same"), direct(sparse=True)),
    "1x1, stride 2, not unrolled": (Conv(32, 64, Window.square(1, 2)), direct(sparse=True, unroll=1, panels=1)),
    "3x3, stride 2": (Conv(48, 64, Window.square(3, 2)), direct(sparse=True, tiles=3)),
    "in passes": (Conv(128, 64, SAME), direct(sparse=True, tiles=3, depth=64)),
}


def as_rows(maps, channels):
    rows = maps.permute(0, 2, 3, 1).flatten(0, 2).numpy()
    return np.pad(rows, ((0, 0), (0, channels - rows.shape[1])))


def with_zeros(x):
    """Runs of pixels in which any share of the channels is zero, from none to all."""
    images, channels, height, width = x.shape
    runs = images * height * width // 13 + 1
    kept = torch.rand(runs, channels) < torch.rand(runs, 1) * 1.4 - 0.2
    return x * kept.repeat_interleave(13, 0)[: images * height * width].view(images, height, width, channels).movedim(
        3, 1
    )


def check(op, knobs, target=HOST, tolerance=5e-5):
    torch.manual_seed(0)
    kernel = CPU.build(op, knobs, target)
    built = compile_kernel(kernel.func, target)
    weight, bias = torch.randn(op.outputs, op.channels // op.groups, *op.window.kernel), torch.randn(op.outputs)
    packed, window = kernel.pack(weight.numpy(), bias.numpy()), op.window
    block = knobs.rows * knobs.tiles
    for count in (0, 1, knobs.rows - 1, knobs.rows, knobs.rows + 1, block + 1, 2 * block + 3):
        # Once as that many images, and once as a single map.
        least = [
            max(d * (k - 1) + 1 - 2 * p, 1)
            for k, p, d in zip(window.kernel, window.padding, window.dilation, strict=True)
        ]
        for images, height, width in [(count, *least), (1, least[0] + count % 23, least[1] + count)]:
            height, width = op.fixed_size or (height, width)
            x = torch.randn(images, op.channels, height, width)
            x = with_zeros(x) if getattr(knobs, "sparse", False) else x
            want = torch.conv2d(x, weight, bias, window.stride, window.padding, window.dilation, op.groups)
            inputs = [as_rows(x, op.stored_channels)]
            if op.deformation:
                learned = torch.randn(images, op.deformation.channels(window), height, width)
                offsets, mask = learned.split(2 * learned.shape[1] // 3, 1)
                want = torchvision.ops.deform_conv2d(x, offsets, weight, bias, padding=window.padding, mask=mask)
                inputs.append(as_rows(learned, 64))
            if op.residual != "none":
                sides = [side if op.residual == "same" else (side + 1) // 2 for side in want.shape[2:]]
                residual = torch.randn(images, op.outputs, *sides)
                want += torch.nn.functional.interpolate(residual, want.shape[2:])
                inputs.append(as_rows(residual, op.stored_outputs))
            scale = float(want.abs().max()) if images else 1
            want = as_rows(want if op.activation == "none" else getattr(torch, op.activation)(want), op.outputs)
            (got,) = run(
                built, [*inputs, *packed, images, height, width], [((len(want), op.stored_outputs), "float32")]
            )
            np.testing.assert_allclose(got[:, : op.outputs], want, rtol=0, atol=tolerance * scale)
            assert np.isfinite(got).all()


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(name, lanes):
    op, knobs = CASES[name]
    check(op, knobs(op, WIDTHS[lanes]), WIDTHS[lanes])


@pytest.mark.parametrize("lanes", [lanes for lanes in WIDTHS if instruction_for("int16", WIDTHS[lanes])])
@pytest.mark.parametrize("name", INT16_CASES)
def test_int16_against_pytorch(name, lanes):
    """A code is within 1 / 65,400 of its stretch's length, and Winograd's transforms amplify that some tenfold."""
    op = dataclasses.replace(INT16_CASES[name][0], int16=True)
    knobs = INT16_CASES[name][1](op, WIDTHS[lanes])
    assert knobs.int16
    check(op, knobs, WIDTHS[lanes], 4e-3 if isinstance(knobs, WinogradKnobs) else 4e-4)


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("name", WITH_LISTS)
def test_skipping_zeros_changes_no_bit(name, lanes):
    (op, knobs), target, size = WITH_LISTS[name], WIDTHS[lanes], (2, 17, 23)
    torch.manual_seed(0)
    x = as_rows(with_zeros(torch.randn(size[0], op.channels, *size[1:])), op.channels)
    x[-1, 3] = np.nan
    shape = (size[0] * int(np.prod(op.window.output_size(*size[1:]))), op.stored_outputs)
    inputs = [x, *[torch.randn(shape).numpy()] * (op.residual == "same")]
    layer = torch.randn(op.outputs, op.channels, *op.window.kernel).numpy(), torch.randn(op.outputs).numpy()
    results = []
    for sparse in (True, False):
        kernel = CPU.build(op, dataclasses.replace(knobs(op, target), sparse=sparse), target)
        results += run(
            compile_kernel(kernel.func, target), [*inputs, *kernel.pack(*layer), *size], [(shape, "float32")]
        )
    np.testing.assert_array_equal(*results)
    assert np.isfinite(results[0]).mean() > 0.9


@pytest.mark.parametrize("name", CASES)
def test_the_cases_fit_the_widest_vectors_too(name):
    op, knobs = CASES[name]
    target = targets.resolve("x86-64-v4")
    assert CPU.build(op, knobs(op, target), target).flops_per_row > 0


@pytest.mark.parametrize("lanes", WIDTHS)
def test_the_default_for_a_3x3_layer(lanes):
    op = Conv(64, 64, SAME)
    check(op, CPU.default_knobs(op, 10000, WIDTHS[lanes]), WIDTHS[lanes])


def test_knobs_that_do_not_fit_are_refused():
    op = Conv(64, 64)
    knobs = direct_knobs(op, 10000, HOST)
    for change in (
        {"rows": 40},
        {"vectors": 3},
        {"panels": 3},
        {"depth": 48},
        {"int16": True},
        {"sparse": True, "unroll": 3},
    ):
        with pytest.raises(ValueError, match=r"fit|divide"):
            CPU.build(op, dataclasses.replace(knobs, **change), HOST)


@pytest.mark.parametrize(("name", "register"), [("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")])
@pytest.mark.parametrize(
    "op", [Conv(256, 256), Conv(256, 256, SAME), Conv(256, 256, Window.square(3, 2))], ids=["1x1", "winograd", "passes"]
)
@pytest.mark.slow
def test_the_inner_loop_keeps_its_sums_in_full_width_registers(name, register, op):
    target = targets.resolve(name)
    knobs = CPU.default_knobs(op, 50000, target)
    assembly = compile_kernel(CPU.build(op, knobs, target).func, target).inspect_source("asm")
    loop = max(
        (
            block
            for block in re.split(r"^\.LBB", assembly, flags=re.M)
            if block.count("vbroadcastss\t") >= knobs.rows * knobs.unroll and "vsubps" not in block
        ),
        key=lambda b: b.count("vfmadd231ps"),
    )
    loop = loop[: re.search(r"^\tj\w+\t", loop, re.M).start()]
    assert len(re.findall(rf"vfmadd\d+ps.*%{register}", loop)) >= knobs.rows * knobs.vectors * knobs.unroll
    assert not re.search(rf"vmov[au]ps\t%{register}\d+, .*\(", loop)
