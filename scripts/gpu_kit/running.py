"""Running the kit. It needs torch and torchvision, and nothing of TVM but what the kit holds."""

import functools
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

from gpu_kit import models
from tvm_mrcnn import Module, agreement, artifact, checkpoints, reference
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.cuda import Cuda
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.system import cuda_driver

Row = dict[str, Any]  # `name` and `text`; `ok` if there is a target to meet
_FRAME_RATE_GAIN, _OPERATOR_GAIN = 3.0, 1.5
_BURST = 20  # launches between two waits for the GPU


def run(kit: Path, torch_device: str, seconds: float, path: Path | None) -> int:
    """1 if answers differ or a speed target is missed."""
    content, gpu = json.loads((kit / "kit.json").read_text()), cuda_driver.gpus()[0]
    bench = _Bench(kit, torch_device, seconds)
    about = {"gpu": gpu.name, "torch": torch.__version__, "torchvision": torchvision.__version__, "on": torch_device}
    print(json.dumps(about))
    rows = []
    for row in bench.rows(content):
        rows.append(row)
        verdict = {True: "met", False: "MISSED", None: ""}[row.get("ok")]
        print(f"{verdict:7}{row['name']:26}{row['text']}", flush=True)
        if path:
            path.write_text(json.dumps({**about, "rows": rows}, indent=1))
    return int(not all(row.get("ok", True) for row in rows))


class _Bench:
    def __init__(self, kit: Path, torch_device: str, seconds: float) -> None:
        self._kit, self._place, self._seconds = kit.resolve(), torch_device, seconds

    def rows(self, content: dict[str, Any]) -> Iterator[Row]:
        yield from self._operators(content["operators"])
        demo = checkpoints.load("demo", overrides=content["settings"]["demo"])
        yield from self._model("demo", reference.source_model(demo), demo, trained=True)
        yield from self._model("r50", *models.r50(content["settings"]["r50"], content["scales"]), trained=False)

    def _model(self, name: str, source: torch.nn.Module, spec: ModelSpec, trained: bool) -> Iterator[Row]:
        """Random weights leave many near-ties, so fp16's answers are judged on the trained model, and speed on R50."""
        pictures, source = models.pictures(), source.to(self._place)

        @torch.inference_mode()
        def theirs(picture: np.ndarray) -> dict[str, torch.Tensor]:
            return source([models.as_tensor(picture, self._place)])[0]

        _allow_tf32(False)
        wanted = [theirs(picture) for picture in pictures]
        _allow_tf32(True)
        eager = self._milliseconds(lambda: theirs(pictures[0])["scores"].cpu())
        with torch.autocast(torch.device(self._place).type, torch.float16, enabled=self._place != "cpu"):
            autocast = self._milliseconds(lambda: theirs(pictures[0])["scores"].cpu())
        text = f"{eager:.2f} ms eager, {autocast:.2f} ms under autocast, {len(wanted[0]['scores'])} detections"
        yield {"name": f"{name} torchvision", "text": text, "eager_ms": eager, "autocast_ms": autocast}

        for precision in models.PRECISIONS:
            with tempfile.TemporaryDirectory() as scratch:
                folder = shutil.copytree(self._kit / f"{name}-{precision}", Path(scratch, "artifact"))
                models.write_weights(folder, spec, artifact.Manifest.read(folder), folder / artifact.WEIGHTS)
                module = Module.load(folder)
                found = module(pictures)
                report = agreement.compare(found, wanted, precision)
                judged = {"ok": report.ok and report.expected > 0} if trained or precision == "fp32" else {}
                yield {"name": f"{name} {precision} answers", "text": str(report), **judged}
                ours, wanted = self._milliseconds(functools.partial(module, pictures[0])), found
                module.close()
                judged = {"ok": eager / ours >= _FRAME_RATE_GAIN} if not trained and precision == "fp16" else {}
                text = f"{ours:.2f} ms, {eager / ours:.2f} times eager torchvision's frame rate"
                calls = _profile(folder, pictures[0])
                yield {"name": f"{name} {precision} speed", "text": text, "ms": ours, "calls": calls, **judged}

    def _operators(self, cases: list[dict[str, Any]]) -> Iterator[Row]:
        device = Cuda(artifact.Manifest.read(self._kit / "demo-fp32").target, 0)
        library = libraries.load_model(self._kit / "operators.so")
        for case in cases:
            torch.manual_seed(0)
            arguments, theirs = (_pooling if "rois" in case else _convolution)(case, self._place)
            _allow_tf32(False)
            want = _rows(theirs())
            _allow_tf32(True)
            arguments = [*arguments, np.full_like(want, np.nan)]
            values = [device.upload(a) if isinstance(a, np.ndarray) else a for a in arguments]
            ours = self._milliseconds(functools.partial(library[case["name"]], *values), device.synchronize)
            error = float(np.max(np.abs(device.download(values[-1]) - want) / (1 + np.abs(want))))
            yield {"name": f"{case['name']} answers", "text": f"largest error {error:.1e}", "ok": error <= 1e-4}
            peer = self._milliseconds(theirs, torch.cuda.synchronize if self._place != "cpu" else lambda: None)
            text = f"{ours:.3f} ms, {peer / ours:.2f} times torchvision's speed"
            speed = {"ms": ours, "torchvision_ms": peer, "ok": peer / ours >= _OPERATOR_GAIN}
            yield {"name": f"{case['name']} speed", "text": text, **speed}

    def _milliseconds(self, job: Callable[[], object], wait: Callable[[], object] | None = None) -> float:
        """The median, without the first fifth of the rounds. A job that only launches comes with a way to `wait`."""
        times: list[float] = []
        end, burst = time.perf_counter() + self._seconds, _BURST if wait else 1
        while len(times) < (5 if self._seconds else 1) or time.perf_counter() < end:
            started = time.perf_counter()
            for _ in range(burst):
                job()
            if wait:
                wait()
            times.append((time.perf_counter() - started) / burst)
        return 1000 * statistics.median(times[len(times) // 5 :])


def _allow_tf32(allowed: bool) -> None:
    """For cuDNN's convolutions, where torch has it on by default. For matrix products it is off by default."""
    torch.backends.cudnn.allow_tf32 = allowed


def _profile(folder: Path, picture: np.ndarray) -> list[tuple[str, str, float]]:
    engine = Engine(folder)
    engine.run(picture)  # a kernel is loaded when it is first launched
    times = zip(engine.manifest.calls, engine.profile(picture), strict=True)
    engine.close()
    return [(call["layer"], call["kernel"], round(1000 * time.seconds, 4)) for call, time in times]


def _rows(maps: torch.Tensor) -> np.ndarray:
    """As our kernels hold maps: a row per pixel, with the channels padded."""
    rows = maps.permute(0, 2, 3, 1).flatten(0, 2).cpu().numpy()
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
