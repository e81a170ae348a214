"""Times the three operators beside torchvision's CPU kernels, in one process and on the same OpenMP threads."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torchvision
import tvm
from torch import Tensor

from tvm_mrcnn import schedules, torch_ops
from tvm_mrcnn.benchmarks.timing import summary
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.reference.deformable import pool_moved_bins
from tvm_mrcnn.schedules.llvm.choice import direct_knobs
from tvm_mrcnn.torch_ops import _devices, _kernels, _layout

Run = Callable[[], Any]
_TOLERANCE = 1e-3  # of a result's largest value. It catches a wrong kernel; the tests hold the finer line


@dataclass(frozen=True)
class Sizes:
    """R50-FPN's, on a picture of 800x1088."""

    pooled_map: tuple[int, int, int] = (256, 100, 136)  # at stride 8
    rois: int = 1000
    stages: tuple[tuple[int, int, int], ...] = ((128, 100, 136), (256, 50, 68), (512, 25, 34))


@dataclass(frozen=True)
class _Case:
    name: str
    runs: dict[str, Run]  # by column: "kernel", "torch_ops", "torchvision" and "plain", where there is one
    same_answers: bool


def run(threads: int, runs: int, warmup: int, progress: Callable[[str], None], sizes: Sizes | None = None) -> dict:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    sizes, rows = sizes or Sizes(), []
    for cases in (_pooling(sizes), *map(_convolution, sizes.stages)):
        for case in cases:
            progress(f"timing {case.name}")
            rows.append({"name": case.name, "same_answers": case.same_answers, **_timed(case.runs, runs, warmup)})
    versions = {"torch": str(torch.__version__), "torchvision": torchvision.__version__, "tvm": tvm.__version__}
    return {"threads": threads, "runs": runs, "warmup": warmup, "versions": versions, "operators": rows}


def text(results: Mapping[str, Any]) -> str:
    def cells(row: Mapping[str, Any]) -> list[str]:
        median = {name: row[name]["median"] for name in ("kernel", "torch_ops", "torchvision", "plain") if name in row}

        def ratio(above: str, below: str) -> str:
            known = above in median and below in median and row["same_answers"]
            return f"{median[above] / median[below]:.2f}x" if known else "-"

        times = [f"{1e3 * median[n]:.1f}" if n in median else "-" for n in ("kernel", "torch_ops", "torchvision")]
        ratios = [ratio("torchvision", "kernel"), ratio("torchvision", "torch_ops"), ratio("kernel", "plain")]
        return [row["name"], *times, *ratios, "yes" if row["same_answers"] else "NO"]

    header = [
        "",
        "kernel",
        "torch_ops",
        "torchvision",
        "kernel's gain",
        "torch_ops' gain",
        "over plain",
        "same answers",
    ]
    table = [header, *map(cells, results["operators"])]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in table]
    return "\n".join([f"Median milliseconds of {results['runs']} runs. Threads: {results['threads']}", "", *lines])


def _timed(entrants: Mapping[str, Run], runs: int, warmup: int) -> dict[str, Any]:
    """In turns, so that a change in the machine's load falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(warmup + runs):
        for name, entrant in entrants.items():
            start = time.perf_counter()
            entrant()
            seconds[name].append(time.perf_counter() - start)
    return {name: {**summary(all_[warmup:]), "seconds": all_[warmup:]} for name, all_ in seconds.items()}


def _pooling(sizes: Sizes) -> Iterator[_Case]:
    (channels, height, width), count = sizes.pooled_map, sizes.rois
    x, extent = torch.randn(1, channels, height, width), 8.0 * torch.tensor([width, height])
    sides = torch.minimum(112 * 2 ** torch.rand(count, 2), extent)  # those that FPN sends to this level
    corners = torch.rand(count, 2) * (extent - sides)
    rois, offset = torch.cat([torch.zeros(count, 1), corners, corners + sides], dim=1), torch.randn(count, 2, 7, 7)
    for ratio, label in ((2, "2x2 samples"), (0, "adaptive")):
        op, name = RoiPool(channels, (7, 7), (1 / 8,), ratio), f"{count}x{channels}x7x7, {label}"
        inputs, rows = [_layout.to_rows(x), rois], torch.empty(count * op.bins, op.stored_channels)
        plain = _kernel(op, inputs, (1, height, width), rows)
        ours = functools.partial(
            torch_ops.roi_align, rois=rois, output_size=7, spatial_scale=1 / 8, sampling_ratio=ratio
        )
        theirs = functools.partial(
            torchvision.ops.roi_align,
            boxes=rois,
            output_size=7,
            spatial_scale=1 / 8,
            sampling_ratio=ratio,
            aligned=True,
        )
        yield from _beside_torchvision(f"RoIAlign {name}", ours, theirs, [x], {"kernel": plain}, rows)

        inputs = [*inputs, _layout.to_rows(offset.flatten(1)[..., None, None])]
        moved = _kernel(dataclasses.replace(op, gamma=0.1), inputs, (1, height, width), rows)
        layer = functools.partial(torch_ops.deform_roi_pool, x, rois, offset, 7, 1 / 8, ratio)
        moved()
        expected = pool_moved_bins(x, rois / 8, 0.1 * offset, ratio)
        same = _same(_layout.as_maps(rows, expected.shape), expected) and _same(layer(), expected)
        yield _Case(f"Deformable pooling {name}", {"kernel": moved, "torch_ops": layer, "plain": plain}, same)


def _convolution(shape: tuple[int, int, int]) -> Iterator[_Case]:
    channels, height, width = shape
    # Offsets of up to 2 pixels that are never whole: there the slope jumps, and rounding would pick its side.
    x, offset = torch.randn(1, *shape), (2 * torch.randint(-64, 64, (1, 18, height, width)) + 1) / 64
    mask, bias = torch.rand(1, 9, height, width), torch.randn(channels)
    weight = torch.randn(channels, channels, 3, 3) / (3 * channels**0.5)
    op = Conv(channels, channels, Window.square(3), deformation=Deformation(1, "factor"))
    direct, rows = dataclasses.replace(op, deformation=None), torch.empty(height * width, op.stored_outputs)
    inputs, sizes, layer = [_layout.to_rows(x), _layout.to_rows(offset, mask)], (1, height, width), (weight, bias)
    kernels = {
        "kernel": _kernel(op, inputs, sizes, rows, layer),
        "plain": _kernel(direct, inputs[:1], sizes, torch.empty_like(rows), layer),
    }
    yield from _beside_torchvision(
        f"DCNv2 {channels}x{height}x{width}",
        functools.partial(torch_ops.modulated_deform_conv2d, padding=1),
        lambda x, offset, mask, *layer: torchvision.ops.deform_conv2d(x, offset, *layer, padding=1, mask=mask),
        [x, offset, mask, weight, bias],
        kernels,
        rows,
    )


def _beside_torchvision(
    name: str, ours: Callable, theirs: Callable, inputs: list[Tensor], kernels: dict[str, Run], rows: Tensor
) -> Iterator[_Case]:
    """Forward, and then backward to every input. `rows` is where the kernel writes."""
    layers, leaves = {"torch_ops": ours, "torchvision": theirs}, [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = {column: layer(*leaves) for column, layer in layers.items()}
    expected = outputs["torchvision"]
    kernels["kernel"]()
    same = _same(outputs["torch_ops"], expected) and _same(_layout.as_maps(rows, expected.shape), expected)
    yield _Case(name, kernels | {column: functools.partial(layer, *inputs) for column, layer in layers.items()}, same)

    upstream = torch.randn_like(expected)
    backward: dict[str, Run] = {
        column: functools.partial(torch.autograd.grad, output, leaves, upstream, retain_graph=True)
        for column, output in outputs.items()
    }
    yield _Case(f"{name}, backward", backward, all(map(_same, backward["torch_ops"](), backward["torchvision"]())))


def _kernel(op: Any, inputs: list[Tensor], sizes: tuple, output: Tensor, layer: tuple[Tensor, ...] = ()) -> Run:
    """As a compiled model calls it: on matrices, with the weights packed and the output allocated beforehand."""
    device = _devices.device(output.device)
    backend, target = schedules.backend_for(device.target), device.target
    # By default the plain convolution would get Winograd's algorithm, which does less arithmetic.
    knobs = (direct_knobs if isinstance(op, Conv) else backend.default_knobs)(op, len(output), target)
    built = backend.build(op, knobs, target)
    arrays = built.pack(*(tensor.numpy() for tensor in layer)) if built.pack else []
    packed = [torch.tensor(np.ascontiguousarray(array)) for array in arrays]
    kernel = _kernels.loaded(_kernels.entry_of(built.func, device), device)
    return functools.partial(kernel, *inputs, *packed, *sizes, output)


def _same(got: Tensor, expected: Tensor) -> bool:
    return bool((got - expected).abs().max() <= _TOLERANCE * expected.abs().max())
