"""RoIAlign, deformable pooling and DCNv2 at fp32, beside torchvision's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torchvision

from gpu_kit.bench import Bench, Row
from gpu_kit.models import allow_tf32, as_rows, waiter
from tvm_mrcnn import artifact
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.cuda import Cuda

_GAIN = 1.5


def answers_and_speed(bench: Bench) -> Iterator[Row]:
    device = Cuda(artifact.Manifest.read(bench.kit / "demo-fp32").target, 0)
    library = libraries.load_model(bench.kit / "operators.so")
    for case in bench.content["operators"]:
        torch.manual_seed(0)
        arguments, theirs = (_pooling if "rois" in case else _convolution)(case, bench.place)
        allow_tf32(False)
        want = _rows(theirs())
        allow_tf32(True)
        arguments = [*arguments, np.full_like(want, np.nan)]
        values = [device.upload(a) if isinstance(a, np.ndarray) else a for a in arguments]
        library[case["name"]](*values)
        error = float(np.max(np.abs(device.download(values[-1]) - want) / (1 + np.abs(want))))
        yield {"name": f"{case['name']} answers", "text": f"largest error {error:.1e}", "ok": error <= 1e-4}
        if bench.timed:
            ours = bench.milliseconds(functools.partial(library[case["name"]], *values), device.synchronize)
            peer = bench.milliseconds(theirs, waiter(bench.place))
            text = f"{ours:.3f} ms, {peer / ours:.2f} times torchvision's speed"
            speed = {"ms": ours, "torchvision_ms": peer, "ok": peer / ours >= _GAIN}
            yield {"name": f"{case['name']} speed", "text": text, **speed}


def _rows(maps: torch.Tensor) -> np.ndarray:
    """As our kernels hold maps: a row per pixel, with the channels padded."""
    rows = as_rows(maps)
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 16)))


def _pooling(case: dict[str, Any], place: str) -> tuple[list[Any], Callable[[], torch.Tensor]]:
    """torchvision has no deformable pooling. With offsets of 0 that is RoIAlign, which then has less to do."""
    x, count = torch.randn(1, *case["shape"], device=place), case["rois"]
    corners = torch.rand(count, 2) * torch.tensor(case["shape"][:0:-1]) * 3.5
    corners, sides = (corners * 8).round() / 8, 7 * torch.randint(2, 17, (count, 2))  # so that positions are exact
    rois = torch.cat([torch.zeros(count, 1), corners, corners + sides], 1)
    offsets = [np.zeros((count, 112), np.float32)] * (case["name"] == "deform_roi_pool")
    theirs = functools.partial(torchvision.ops.roi_align, x, rois.to(place), 7, 0.25, 2, True)
    return [_rows(x), rois.numpy(), *offsets, 1, *case["shape"][1:]], theirs


def _convolution(case: dict[str, Any], place: str) -> tuple[list[Any], Callable[[], torch.Tensor]]:
    channels, *extent = case["shape"]
    x, offset, mask = (torch.randn(1, count, *extent, device=place) for count in (channels, 18, 9))
    weight, bias = torch.randn(channels, channels, 3, 3) / (3 * channels**0.5), torch.randn(channels)
    packed = weight.reshape(-1, case["panel"], channels, 3, 3).permute(0, 3, 4, 2, 1).numpy()
    tensors = x, offset, weight.to(place), bias.to(place)
    theirs = functools.partial(torchvision.ops.deform_conv2d, *tensors, padding=1, mask=mask.sigmoid())
    return [_rows(x), _rows(torch.cat([offset, mask.sigmoid()], 1)), packed, bias.numpy(), 1, *extent], theirs
