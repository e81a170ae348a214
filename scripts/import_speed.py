"""Compare imported models with torchvision's answers, and time them against ONNX Runtime and the checkpoint path.

The three backbones are torchvision's at full size, with seeded weights. What takes long is kept in the work folder,
so a second run only times.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

import tvm_mrcnn
from tvm_mrcnn import agreement, checkpoints, reference
from tvm_mrcnn.benchmarks.peers import graph, onnx_runtime

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import imported_models

# The layers of `features` that feed the pyramid.
BACKBONES = {"mobilenet_v3_large": [3, 6, 12, 16], "efficientnet_b0": [2, 3, 5, 7], "convnext_tiny": [1, 3, 5, 7]}
SHAPES = [(320, 427), (480, 320)]
SIZES: dict[str, Any] = {"min_size": 320, "max_size": 512}
LARGEST_LOGIT = 6
Detect = Callable[[np.ndarray], object]


def photo(shape: tuple[int, int]) -> np.ndarray:
    with Image.open(Path(tvm_mrcnn.__file__).parent / "demo" / "sample.jpg") as image:
        return np.array(image.convert("RGB").resize(shape[::-1]))


def seeded_model(name: str) -> MaskRCNN:
    torch.manual_seed(0)
    options = {"layer_scale": 0.3} if name.startswith("convnext") else {}
    backbone = imported_models.with_fpn(torchvision.models.get_model(name, **options).features, BACKBONES[name], 256)
    anchors = AnchorGenerator([(16 << level,) for level in range(5)], [imported_models.RATIOS] * 5)
    model = MaskRCNN(backbone, 4, rpn_anchor_generator=anchors, box_detections_per_img=20, **SIZES)
    imported_models.calibrated(model, photo(SHAPES[0]))
    temper(model, photo(SHAPES[1]))
    return model


@torch.no_grad()
def temper(model: MaskRCNN, picture: np.ndarray) -> None:
    """A deep random network can be far louder on another picture. Scores of exactly 1 would tie, in any order."""
    layers = (model.rpn.head.cls_logits, model.roi_heads.box_predictor.cls_score)
    loudest: dict[torch.nn.Module, float] = {}

    def listen(layer: torch.nn.Module, _inputs: object, logits: torch.Tensor) -> None:
        loudest[layer] = max(loudest.get(layer, 0), logits.abs().max().item())

    hooks = [layer.register_forward_hook(listen) for layer in layers]
    model([imported_models.as_tensor(picture)])
    for layer, hook in zip(layers, hooks, strict=True):
        hook.remove()
        layer.weight.mul_(min(1, LARGEST_LOGIT / loudest[layer]))


def note_agreement(folder: Path, model: MaskRCNN) -> None:
    """Written last, so that it marks a folder as complete."""
    pictures = [photo(shape) for shape in SHAPES]
    with tvm_mrcnn.Module.load(folder / "imported") as module:
        report = agreement.compare(module(pictures), [reference.detect(model, picture) for picture in pictures])
    (folder / "agreement.txt").write_text(str(report))


def prepare_backbone(name: str, folder: Path) -> None:
    model = seeded_model(name)
    tvm_mrcnn.compile_model(model, out=folder / "imported")
    for height, width in SHAPES:
        graph.export_onnx(model, photo((height, width)), folder / f"{height}x{width}.onnx")
    note_agreement(folder, model)


def prepare_checkpoint(weights: str, folder: Path) -> None:
    model = reference.source_model(checkpoints.load(weights, overrides=SIZES))
    imported_models.export_onnx(model, folder / "model.onnx", photo((300, 300)), opset_version=17)
    tvm_mrcnn.compile_model(folder / "model.onnx", out=folder / "imported")
    tvm_mrcnn.compile_model(weights, out=folder / "checkpoint", **SIZES)
    note_agreement(folder, model)


def race(label: str, ours: Detect, other: Detect, picture: np.ndarray, rounds: int) -> None:
    seconds: list[list[float]] = [[], []]
    for turn in range(rounds + 1):
        for index in (turn % 2, 1 - turn % 2):
            started = time.perf_counter()
            (ours, other)[index](picture)
            seconds[index].append(time.perf_counter() - started)
    first, second = (statistics.median(each[1:]) * 1000 for each in seconds)
    size = "x".join(map(str, picture.shape[:2]))
    print(f"  {size}: imported {first:.0f} ms, {label} {second:.0f} ms, ratio {second / first:.2f}", flush=True)


def time_model(folder: Path, threads: int, rounds: int) -> None:
    other: Detect
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(tvm_mrcnn.Module.load(folder / "imported", threads))
        for shape in SHAPES:
            if (folder / "checkpoint").is_dir():
                label, other = "checkpoint", stack.enter_context(tvm_mrcnn.Module.load(folder / "checkpoint", threads))
            else:
                optimised = onnx_runtime.convert(folder / f"{shape[0]}x{shape[1]}.onnx", threads, None)
                label, other = "ONNX Runtime", onnx_runtime.OnnxRuntime(optimised, threads, 0.5, shape).detect
            race(label, ours, other, photo(shape), rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the exports and artifacts")
    parser.add_argument("--weights", default="coco", help="a torchvision R50-FPN checkpoint (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=[*BACKBONES, "r50"], default=[*BACKBONES, "r50"])
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5, help="0 only prepares (default: %(default)s)")
    args = parser.parse_args()
    steps = {name: functools.partial(prepare_backbone, name) for name in BACKBONES}
    steps["r50"] = functools.partial(prepare_checkpoint, args.weights)
    for name in args.only:
        folder = args.work / name
        if not (folder / "agreement.txt").exists():
            folder.mkdir(parents=True, exist_ok=True)
            steps[name](folder)
        print(f"{name}: {(folder / 'agreement.txt').read_text()}", flush=True)
        if args.rounds:
            time_model(folder, args.threads, args.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
