"""Our artifacts on the GPU: their answers and their times."""

import collections
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.models.detection import MaskRCNN

from gpu_kit import models
from gpu_kit.bench import Bench, Row, image, images, speed
from tvm_mrcnn import Detections, Module, agreement
from tvm_mrcnn.runtime.engine import Engine

_FRAME_RATE_GAIN = 3.0
_STAGE_ERROR = 0.01  # root mean square, over that of the values: some 20 roundings to float16
_TRACED_CALLS = 10


def answers_and_speed(bench: Bench, name: str, precision: str) -> Iterator[Row]:
    (source, spec), pixels, label = models.source(bench, name), images(), f"{name} {precision}"

    @torch.inference_mode()
    def theirs(own: np.ndarray) -> dict[str, torch.Tensor]:
        return dict(source([models.as_tensor(own, bench.place)])[0])

    with models.unpacked(bench, name, precision, spec) as folder, Module.load(folder) as module:
        models.allow_tf32(False)
        found = [module(own) for own in pixels]
        report = agreement.compare(found, [*map(theirs, pixels)], precision)
        row: Row = {"name": f"{label} answers", "text": str(report), "ok": report.ok and report.expected > 0}
        if label == "r50 fp16":
            errors = _stage_errors(folder, source, pixels[0], found[0], bench.place)
            listed = ", ".join(f"{stage} {error:.1e}" for stage, error in errors.items())
            sound = len(found[0]) > 0 and all(error <= _STAGE_ERROR for error in errors.values())
            row |= {"text": f"errors (at most {_STAGE_ERROR}): {listed}. With near-ties, {report}", "ok": sound}
        yield row
        if not bench.timed:
            return
        models.allow_tf32(True)
        ours = bench.milliseconds(functools.partial(module, pixels[0]))
        eager = bench.milliseconds(lambda: theirs(pixels[0])["scores"].cpu())
        text = f"{ours:.2f} ms, {eager / ours:.2f} times eager torchvision's frame rate"
        fast = eager / ours >= _FRAME_RATE_GAIN if label == "r50 fp16" else None
        calls = _profile(folder, pixels[0])
        yield speed(f"{label} speed", text, len(found[0]), fast, ms=ours, eager_ms=eager, calls=calls)


def large(bench: Bench) -> Iterator[Row]:
    """TensorRT's case. CUPTI comes last, since it slows the launches of a process for good."""
    pixels, name = image(bench.side, bench.side), f"r50 fp16 at {bench.side}"
    with models.unpacked(bench, "r50", "fp16", models.source(bench, "r50")[1]) as folder, Module.load(folder) as module:
        count = len(module(pixels, scale=1))
        whole = bench.milliseconds(lambda: module(pixels, scale=1))
        yield speed(f"{name}, call", f"{whole:.2f} ms from host to host", count, ms=whole)
        resident = pixels if bench.place == "cpu" else torch.from_numpy(pixels).to(bench.place)
        there = bench.milliseconds(lambda: module(resident, scale=1))
        yield speed(f"{name}, no upload", f"{there:.2f} ms, with the results' download", count, ms=there)
        kernels: dict[str, float] = collections.defaultdict(float)
        calls = _TRACED_CALLS if bench.seconds else 1
        with torch.profiler.profile() as trace:
            for _ in range(calls):
                module(resident, scale=1)
    for event in trace.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.name.startswith(("Memcpy", "Memset")):
            kernels[event.name] += event.time_range.elapsed_us() / 1000 / calls
    total = sum(kernels.values())
    if kernels:
        yield speed(f"{name}, GPU", f"{total:.2f} ms in kernels, without transfers", count, ms=total, kernels=kernels)
    else:
        yield {"name": f"{name}, GPU", "text": "not measured: torch's profiler saw no kernel"}


@torch.inference_mode()
def _stage_errors(
    folder: Path, source: MaskRCNN, pixels: np.ndarray, found: Detections, place: str
) -> dict[str, float]:
    """Random weights leave near-ties, which rounding decides. So each head's reference starts from our own RoIs."""
    engine, seen = Engine(folder), collections.defaultdict(list)

    def note(call: dict[str, Any], output: np.ndarray) -> None:
        seen["rpn" if call["stage"] == "rpn" else call["layer"]].append(output.astype(np.float32))

    engine.observe(pixels, note, *(engine.manifest.config[key] for key in ("score_threshold", "max_detections")))
    engine.close()

    def pooled(head: str, side: int) -> torch.Tensor:
        rows = torch.from_numpy(seen[f"{head}.pool"][0]).to(place)
        return rows.reshape(-1, side, side, rows.shape[1]).permute(0, 3, 1, 2)

    levels = [*source.backbone(source.transform([models.as_tensor(pixels, place)])[0].tensors).values()]
    heads, rpn = source.roi_heads, [torch.cat(pair, 1) for pair in zip(*source.rpn.head(levels), strict=True)]
    scores, deltas = heads.box_predictor(heads.box_head(pooled("box", 7)))
    boxes = torch.cat([scores, deltas[:, 4:]], 1).cpu().numpy()  # we leave out the background's box
    masks = heads.mask_predictor(heads.mask_head(pooled("mask", 14))).sigmoid().cpu().numpy()
    pairs = {
        "pyramid": [(seen[f"fpn.output{index}"][0], models.as_rows(level)) for index, level in enumerate(levels[:4])],
        "RPN": [*zip(seen["rpn"], map(models.as_rows, rpn), strict=True)],
        "box head": [(seen["box.predictor"][0], boxes)],
        "mask head": [(seen["mask.logits"][0], masks[np.arange(len(found)), found.class_id])],
    }
    return {
        stage: float(
            np.max([np.linalg.norm(got[:, : want.shape[1]] - want) / np.linalg.norm(want) for got, want in own])
        )
        for stage, own in pairs.items()
    }


def _profile(folder: Path, pixels: np.ndarray) -> list[Row]:
    engine = Engine(folder)
    engine.run(pixels)  # a kernel is loaded when it is first launched
    times = zip(engine.manifest.calls, engine.profile(pixels), strict=True)
    engine.close()
    return [
        {"layer": call["layer"], "kernel": call["kernel"], "rows": time.rows, "ms": round(1000 * time.seconds, 4)}
        for call, time in times
    ]
