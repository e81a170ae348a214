"""Each CUDA template on the stand-in, against PyTorch or NumPy, at sizes on both sides of its tiles' edges."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
import torchvision
from operator_cases import random_rois

from tvm_mrcnn import targets
from tvm_mrcnn.ops.compute import round_up
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.schedules import cuda
from tvm_mrcnn.schedules.cuda.conv import ConvKnobs

TARGET, SAME = targets.resolve("cuda:sm_75"), Window.square(3)
FEW, MANY = 100, 10**6  # pixels for which the default tile is the smallest, and the largest
CONVS = {
    "1x1": (Conv(24, 128, activation="relu", residual="same"), MANY),
    "1x1, stride 2": (Conv(64, 40, Window.square(1, 2), float32_output=True), FEW),
    "1x1 plus a coarser map": (Conv(32, 64, residual="upsampled"), MANY),
    "stem": (Conv(3, 64, Window((7, 7), (2, 2)), activation="relu", dense_channels=True), MANY),
    "stem of 4 channels": (Conv(4, 16, Window((7, 7), (2, 2)), dense_channels=True), FEW),
    "3x3, stride 2": (Conv(40, 32, Window.square(3, 2), activation="sigmoid"), MANY),
    "uneven window": (Conv(16, 16, Window((2, 5), (1, 3), (2, 0), (3, 1))), MANY),
    "groups of 4": (Conv(64, 64, SAME, groups=16), FEW),
    "groups across panels": (Conv(30, 42, SAME, groups=6), FEW),
    "dense": (Conv(16, 64, Window((7, 7)), fixed_size=(7, 7)), FEW),
    "DCNv2": (Conv(64, 128, Window.square(3, 2), deformation=Deformation()), MANY),
    "DCNv1 in groups": (
        Conv(24, 16, Window((3, 3), (1, 1), (2, 2), (2, 2)), 2, deformation=Deformation(3, "none")),
        FEW,
    ),
}


def default(op, pixels=FEW):
    return cuda.build(op, cuda.default_knobs(op, pixels, TARGET), TARGET)


def as_rows(maps, channels, dtype="float32"):
    rows = maps.permute(0, 2, 3, 1).flatten(0, 2).numpy()
    return np.pad(rows, ((0, 0), (0, channels - rows.shape[1]))).astype(dtype)


def unwritten(shape, dtype="float32"):
    return np.full(shape, np.nan if dtype.startswith("float") else 77, dtype)


def conv_calls(op, knobs):
    """Calls of a convolution's kernel, each with PyTorch's result."""
    kernel, window = cuda.build(op, knobs, TARGET), op.window

    def random(*shape):
        return torch.randn(shape).to(getattr(torch, op.dtype)).float()

    weight, bias = random(op.outputs, op.channels // op.groups, *window.kernel) / 8, torch.randn(op.outputs)
    geometry, packed = (window.stride, window.padding, window.dilation), kernel.pack(weight.numpy(), bias.numpy())
    least = [max(d * (k - 1) + 1 - 2 * p, 1) for k, p, d in zip(window.kernel, *geometry[1:], strict=True)]
    shapes = [(count, *least) for count in (0, 1, knobs.rows, knobs.rows + 1)] + [(2, least[0] + 6, least[1] + 12)]
    for images, *sides in shapes:
        x = random(images, op.channels, *(op.fixed_size or sides))
        want = torch.conv2d(x, weight, bias, *geometry, op.groups)
        inputs = [as_rows(x, op.stored_channels, "float32" if op.dense_channels else op.dtype)]
        if op.deformation:
            learned = 2 * torch.randn(images, op.deformation.channels(window), *want.shape[2:])
            offset, mask = learned.tensor_split([2 * op.deformation.groups * window.taps], 1)
            mask = mask.sigmoid() if op.deformation.mask == "logit" else None
            want = torchvision.ops.deform_conv2d(x, offset, weight, bias, *geometry, mask) if images else want
            inputs.append(as_rows(learned, round_up(learned.shape[1], 16)))
        if op.residual != "none":
            residual = random(
                images, op.outputs, *(s if op.residual == "same" else (s + 1) // 2 for s in want.shape[2:])
            )
            want += torch.nn.functional.interpolate(residual, want.shape[2:])
            inputs.append(as_rows(residual, op.stored_outputs, op.dtype))
        want = as_rows(want if op.activation == "none" else getattr(torch, op.activation)(want), op.outputs)
        output = unwritten((len(want), op.stored_outputs), op.output_dtype)
        yield kernel.func, [*inputs, *packed, images, *x.shape[2:], output], want


def check_convs(driver, variants):
    torch.manual_seed(0)
    calls = [(op, knobs, *call) for op, knobs in variants for call in conv_calls(op, knobs)]
    for (op, knobs, _, _, want), (*_, got) in zip(calls, driver.run([call[2:4] for call in calls]), strict=True):
        # The operands are exact in float16, so what is left is the rounding of the output, and of a DCN's samples.
        rounds = op.output_dtype == "float16" or (op.dtype == "float16" and op.deformation)
        tolerance = (1e-3 if rounds else 1e-5) * np.abs(want).max(initial=1)
        np.testing.assert_allclose(got[:, : op.outputs], want, rtol=0, atol=tolerance, err_msg=f"{op} {knobs}")
        assert np.isfinite(got).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_convolutions(driver, dtype):
    ops = [(dataclasses.replace(op, dtype=dtype), pixels) for op, pixels in CONVS.values()]
    check_convs(driver, [(op, cuda.default_knobs(op, pixels, TARGET)) for op, pixels in ops])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("count", [3, pytest.param(30, marks=pytest.mark.full)])
def test_candidate_knobs_work_or_are_refused(driver, dtype, count):
    op = Conv(48, 64, SAME, deformation=Deformation(), residual="same", dtype=dtype)
    choices = ConvKnobs.candidates(op, TARGET)
    combinations, working = [*itertools.product(*choices.values())], []
    for index in np.random.default_rng(0).permutation(len(combinations)):
        knobs = ConvKnobs(**dict(zip(choices, combinations[index], strict=True)))
        try:
            cuda.build(op, knobs, TARGET)
        except ValueError:
            continue
        if len(working := [*working, (op, knobs)]) == count:
            break
    assert len(working) == count
    check_convs(driver, working)


@pytest.mark.parametrize(
    ("knobs", "cause"),
    [
        (ConvKnobs(64, 48, 16, 4, 4), "panels"),
        (ConvKnobs(256, 64, 16, 1, 4), "threads"),
        (ConvKnobs(256, 64, 64, 8, 8), "shared memory"),
        (ConvKnobs(64, 64, 16, 3, 4), "evenly"),
        (ConvKnobs(256, 64, 16, 32, 8), "registers"),
    ],
)
def test_knobs_that_cannot_work(knobs, cause):
    with pytest.raises(ValueError, match=cause):
        cuda.build(Conv(64, 64), knobs, TARGET)


@pytest.mark.full
def test_default_knobs_fit_every_layer():
    widths, sizes = (8, 24, 48, 64, 96, 256, 2048), (1, 3000, 10000, 30000, MANY)
    layers = [Conv(64, outputs, SAME, groups) for outputs in widths for groups in (1, 8)]
    layers += [
        Conv(channels, outputs, Window((7, 7)), dense_channels=True) for channels in (1, 3, 6) for outputs in widths
    ]
    layers += [Conv(c, outputs, SAME, deformation=Deformation(g)) for c, g in ((64, 1), (6, 2)) for outputs in widths]
    ops = [dataclasses.replace(op, dtype=dtype) for op in layers for dtype in ("float32", "float16")]
    for op, knobs in {(op, cuda.default_knobs(op, pixels, TARGET)) for op in ops for pixels in sizes}:
        assert cuda.build(op, knobs, TARGET).flops_per_row > 0


def test_roi_align(driver):
    torch.manual_seed(0)
    calls, wanted = [], []
    for channels, ratio, aligned, dtype in [
        (130, 2, False, "float32"),
        (128, 0, True, "float32"),
        (256, 0, False, "float16"),
    ]:
        op = RoiPool(channels, (3, 2), (0.5,), ratio, aligned, dtype=dtype)
        func, x = default(op).func, torch.randn(2, channels, 9, 13).half().float()
        for rois in (random_rois(count, x.shape, 0.5) for count in (0, 1, 23)):
            output = unwritten((len(rois) * op.bins, op.stored_channels), dtype)
            calls.append((func, [as_rows(x, op.stored_channels, dtype), rois.numpy(), 2, 9, 13, output]))
            wanted.append(as_rows(torchvision.ops.roi_align(x, rois, op.size, 0.5, ratio, aligned), op.stored_channels))
    for (*_, got), want in zip(driver.run(calls), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3 if got.dtype == np.float16 else 0, atol=2e-5)
