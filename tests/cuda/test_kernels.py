"""Each CUDA template on the stand-in, against PyTorch or NumPy, at sizes on both sides of its tiles' edges."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
import torch
import torchvision
from operator_cases import random_rois
from tvm import te

from tvm_mrcnn import targets
from tvm_mrcnn.ops import fused
from tvm_mrcnn.ops.compute import Compute, f32, round_up, size
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.schedules import backend_for, compile_kernel
from tvm_mrcnn.schedules.cuda.conv import ConvKnobs

TARGET, SAME = targets.resolve("cuda:sm_75"), Window.square(3)
AMPERE, BOTH, cuda = targets.resolve("cuda:sm_86"), targets.resolve("cuda:sm_75,sm_86"), backend_for(TARGET)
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


def random(*shape, dtype="float16"):
    return torch.randn(shape).to(getattr(torch, dtype)).float()


def conv_calls(op, knobs, target):
    """Calls of a convolution's kernel, each with PyTorch's result."""
    kernel, window = cuda.build(op, knobs, target), op.window
    weight = random(op.outputs, op.channels // op.groups, *window.kernel, dtype=op.dtype) / 8
    bias = torch.randn(op.outputs)
    geometry, packed = (window.stride, window.padding, window.dilation), kernel.pack(weight.numpy(), bias.numpy())
    least = [max(d * (k - 1) + 1 - 2 * p, 1) for k, p, d in zip(window.kernel, *geometry[1:], strict=True)]
    shapes = [(count, *least) for count in (0, 1, knobs.rows, knobs.rows + 1)] + [(2, least[0] + 6, least[1] + 12)]
    for images, *sides in shapes:
        x = random(images, op.channels, *(op.fixed_size or sides), dtype=op.dtype)
        want = torch.conv2d(x, weight, bias, *geometry, op.groups)
        inputs = [as_rows(x, op.stored_channels, "float32" if op.dense_channels else op.dtype)]
        if op.deformation:
            learned = 2 * torch.randn(images, op.deformation.channels(window), *want.shape[2:])
            offset, mask = learned.tensor_split([2 * op.deformation.groups * window.taps], 1)
            mask = mask.sigmoid() if op.deformation.mask == "logit" else None
            want = torchvision.ops.deform_conv2d(x, offset, weight, bias, *geometry, mask) if images else want
            inputs.append(as_rows(learned, round_up(learned.shape[1], 16)))
        if op.residual != "none":
            sides = (side if op.residual == "same" else (side + 1) // 2 for side in want.shape[2:])
            residual = random(images, op.outputs, *sides, dtype=op.dtype)
            want += torch.nn.functional.interpolate(residual, want.shape[2:])
            inputs.append(as_rows(residual, op.stored_outputs, op.dtype))
        want = as_rows(want if op.activation == "none" else getattr(torch, op.activation)(want), op.outputs)
        output = unwritten((len(want), op.stored_outputs), op.output_dtype)
        yield kernel.func, [*inputs, *packed, images, *x.shape[2:], output], want


def outputs_on(driver, target, calls):
    """Each call's number and output on each of the target's GPUs. Both orders of threads must give the same."""
    names = {func: f"kernel{index}" for index, (func, _) in enumerate(calls)}
    library = driver.library({name: func for func, name in names.items()})
    named = [(names[func], arguments) for func, arguments in calls]
    for gpu in target.gpu_architectures:
        outputs, again = (
            [arrays[-1] for arrays in driver.call("kernels", library, named, gpus=gpu, **order)]
            for order in ({}, {"reverse": 1})
        )
        np.testing.assert_equal(again, outputs)
        yield from enumerate(outputs)


def check_convs(driver, variants, target=TARGET):
    torch.manual_seed(0)
    calls = [(op, knobs, *call) for op, knobs in variants for call in conv_calls(op, knobs, target)]
    for index, got in outputs_on(driver, target, [call[2:4] for call in calls]):
        op, knobs, _, _, want = calls[index]
        # The operands are exact in float16, so what is left is the rounding of the output, and of a DCN's samples.
        rounds = op.output_dtype == "float16" or (op.dtype == "float16" and op.deformation)
        tolerance = (1e-3 if rounds else 1e-5) * np.abs(want).max(initial=1)
        np.testing.assert_allclose(got[:, : op.outputs], want, rtol=0, atol=tolerance, err_msg=f"{op} {knobs}")
        assert np.isfinite(got).all()


def typed(dtype):
    return [(dataclasses.replace(op, dtype=dtype), pixels) for op, pixels in CONVS.values()]


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        ("float32", TARGET),
        ("float16", TARGET),
        ("float16", AMPERE),
        pytest.param("float16", BOTH, marks=pytest.mark.full),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_convolutions(driver, dtype, target):
    check_convs(driver, [(op, cuda.default_knobs(op, pixels, target)) for op, pixels in typed(dtype)], target)


@pytest.mark.slow
def test_a_sum_shared_by_warps_and_blocks_in_a_build_for_old_and_new(driver):
    """The splits start in the middle of a tap, and the last is shorter."""
    plain = Conv(48, 32, SAME, residual="same", dtype="float16")
    deformable = Conv(80, 16, Window((1, 2)), deformation=Deformation(), dtype="float16")
    variants = [
        (plain, ConvKnobs(32, 32, 64, 16, 32, stages=4, slices=2, splits=4)),
        (deformable, ConvKnobs(16, 16, 32, 16, 16, stages=3, splits=2)),
        (Conv(24, 16, SAME), ConvKnobs(16, 16, 16, 1, 4, splits=4)),
    ]
    check_convs(driver, variants, BOTH)


@pytest.mark.parametrize(
    ("dtype", "target", "deformation", "count"),
    [
        ("float32", TARGET, Deformation(), 3),
        ("float16", TARGET, Deformation(), 3),
        *(
            pytest.param(dtype, target, deformation, 15, marks=pytest.mark.full)
            for dtype, target in (("float32", TARGET), ("float16", TARGET), ("float16", AMPERE), ("float16", BOTH))
            for deformation in (None, Deformation())
        ),
    ],
    ids=lambda value: getattr(value, "name", None),
)
@pytest.mark.slow
def test_candidate_knobs_work_or_are_refused(driver, dtype, target, deformation, count):
    op = Conv(48, 64, SAME, deformation=deformation, residual="same", dtype=dtype)
    choices = ConvKnobs.candidates(op, target)
    combinations, working = [*itertools.product(*choices.values())], []
    for index in np.random.default_rng(0).permutation(len(combinations)):
        knobs = ConvKnobs(**dict(zip(choices, combinations[index], strict=True)))
        try:
            cuda.build(op, knobs, target)
        except ValueError:
            continue
        if len(working := [*working, (op, knobs)]) == count:
            break
    assert len(working) == count
    check_convs(driver, working, target)


def half(*arguments, **options):
    return Conv(*arguments, **options, dtype="float16")


def stem(channels, outputs, side):
    return fused.PooledStem(half(channels, outputs, Window((side, side), (2, 2)), 1, "relu", dense_channels=True))


def fused_calls(op, pixels, target):
    """Calls of a fused kernel, each with PyTorch's result."""
    kernel, first = cuda.build(op, cuda.default_knobs(op, pixels, target), target), op.conv
    convs = [conv for conv in (first, getattr(op, "shortcut", None), getattr(op, "predictor", None)) if conv]
    weights = [(random(c.outputs, c.channels, *c.window.kernel) / 8, torch.randn(c.outputs)) for c in convs]
    arrays = [(weight.numpy(), bias.numpy()) for weight, bias in weights]
    packed, is_stem = kernel.pack(*functools.reduce(fused.joined, arrays)), isinstance(op, fused.PooledStem)

    def convolved(index, x):
        return torch.conv2d(x, *weights[index], convs[index].window.stride, convs[index].window.padding)

    for images, *sides in [(0, 8, 8), (1, 7, 7), (2, 39, 42)] if is_stem else [(0, 2, 2), (1, 1, 1), (2, 5, 13)]:
        maps = [random(images, first.channels, *sides)]
        want = convolved(0, maps[0])
        if isinstance(op, fused.ShortcutConv):
            sides = ((side - 1) * stride + 1 for side, stride in zip(sides, op.shortcut.window.stride, strict=True))
            maps.append(random(images, op.shortcut.channels, *sides))
            want += convolved(1, maps[1])
        want = want.relu()
        if isinstance(op, fused.PredictingConv):
            want = convolved(1, want.half().float())
        want = as_rows(want := torch.max_pool2d(want, 3, 2, 1) if is_stem else want, want.shape[1])
        stored = zip(maps, convs, strict=False)
        inputs = [as_rows(x, conv.stored_channels, "float32" if is_stem else "float16") for x, conv in stored]
        sizes = [side for x in maps for side in (images, *x.shape[2:])]
        output = unwritten((len(want), convs[-1].stored_outputs), convs[-1].output_dtype)
        yield kernel.func, [*inputs, *packed, *sizes, output], want


FUSED = [
    (fused.ShortcutConv(half(40, 64, activation="relu"), half(48, 64, Window.square(1, 2))), FEW),
    (fused.PredictingConv(half(16, 64, SAME, activation="relu"), 25), MANY),
    (stem(3, 64, 7), MANY),
]
MORE_FUSED = [
    (fused.ShortcutConv(half(64, 128, SAME, activation="relu"), half(16, 128)), pixels) for pixels in (FEW, MANY)
]
MORE_FUSED += [
    (fused.PredictingConv(half(32, width, SAME, activation="relu"), outputs), pixels)
    for width, outputs, pixels in [(256, 15, MANY), (256, 75, 7000), (256, 15, FEW), (128, 5, FEW), (12, 15, FEW)]
]
MORE_FUSED += [(stem(1, 40, 5), FEW), (stem(4, 96, 7), FEW)]


@pytest.mark.parametrize(
    ("cases", "target"),
    [
        (FUSED, BOTH),
        *(pytest.param(FUSED + MORE_FUSED, target, marks=pytest.mark.full) for target in (TARGET, AMPERE, BOTH)),
    ],
    ids=lambda value: getattr(value, "name", None),
)
@pytest.mark.slow
def test_fused_convolutions(driver, cases, target):
    torch.manual_seed(0)
    assert all(op.fits for op, _ in cases)
    calls = [(op, *call) for op, pixels in cases for call in fused_calls(op, pixels, target)]
    for index, got in outputs_on(driver, target, [call[1:3] for call in calls]):
        op, *_, want = calls[index]
        tolerance = 1e-3 * np.abs(want).max(initial=1)  # one rounding to float16
        np.testing.assert_allclose(got[:, : want.shape[1]], want, rtol=0, atol=tolerance, err_msg=str(op))
        assert not got[:, want.shape[1] :].any()


@pytest.mark.parametrize(
    ("knobs", "cause"),
    [
        (ConvKnobs(64, 48, 16, 4, 4), "panels"),
        (ConvKnobs(256, 64, 16, 1, 4), "threads"),
        (ConvKnobs(256, 64, 64, 8, 8), "shared memory"),
        (ConvKnobs(64, 64, 16, 3, 4), "evenly"),
        (ConvKnobs(256, 64, 16, 32, 8), "registers"),
        (ConvKnobs(64, 64, 16, 4, 4, stages=3), "need float16 and sm_80"),
        (ConvKnobs(64, 64, 16, 4, 4, slices=2), "need several stages"),
        (ConvKnobs(64, 64, 16, 4, 4, splits=8), "too short"),
    ],
)
def test_knobs_that_cannot_work(knobs, cause):
    with pytest.raises(ValueError, match=cause):
        cuda.build(Conv(64, 64), knobs, TARGET)


def test_a_build_with_sm_75_keeps_within_its_shared_memory():
    op, knobs = half(64, 256), ConvKnobs(128, 256, 32, 64, 64, stages=3)
    assert cuda.build(op, knobs, AMPERE).name == "conv1x1_64_256"
    with pytest.raises(ValueError, match="73728 bytes of shared memory"):
        cuda.build(op, knobs, BOTH)


@pytest.mark.full
@pytest.mark.parametrize("target", [TARGET, AMPERE, BOTH], ids=lambda target: target.name)
def test_default_knobs_fit_every_layer(target):
    widths, sizes = (8, 24, 48, 64, 96, 256, 2048), (1, 3000, 10000, 30000, MANY)
    layers = [Conv(64, outputs, SAME, groups) for outputs in widths for groups in (1, 8)]
    layers += [
        Conv(channels, outputs, Window((7, 7)), dense_channels=True) for channels in (1, 3, 6) for outputs in widths
    ]
    layers += [Conv(c, outputs, SAME, deformation=Deformation(g)) for c, g in ((64, 1), (6, 2)) for outputs in widths]
    ops = [
        dataclasses.replace(op, dtype=dtype)
        for op in layers
        for dtype in ["float16", *["float32"] * (target is TARGET)]
    ]
    for op, knobs in {(op, cuda.default_knobs(op, pixels, target)) for op in ops for pixels in sizes}:
        assert cuda.build(op, knobs, target).flops_per_row > 0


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


def test_independent_stages_of_a_plain_compute_share_a_launch(driver):
    x, k = te.placeholder((size("rows"), 40), name="x"), te.reduce_axis((0, 40), "k")
    sums = te.compute(x.shape[:1], lambda i: te.sum(x[i, k], k), "sums")
    twice = te.compute(x.shape, lambda i, j: x[i, j] * 2.0, "twice")
    first = te.compute((40,), lambda j: f32(j), "first")
    result = te.compute(x.shape, lambda i, j: twice[i, j] - sums[i] + first[j], "result")
    func = cuda.build_plain(Compute([x], [], result), TARGET)
    assert str(compile_kernel(func, TARGET).imports[0].inspect_source()).count("__global__") == 2 * 2  # with prototypes
    inputs = [np.random.default_rng(0).integers(-9, 9, (rows, 40)).astype("f4") for rows in (0, 1, 8, 33)]
    for values, got in driver.run([(func, [values, unwritten(values.shape)]) for values in inputs]):
        np.testing.assert_array_equal(got, 2 * values - values.sum(1, keepdims=True) + np.arange(40))
