"""Time a Cascade Mask R-CNN and a Keypoint R-CNN beside eager PyTorch, in turns.

Both are made from a checkpoint of torchvision's R50-FPN Mask R-CNN, with seeded weights for the parts that it lacks.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.models import detection

import tvm_mrcnn
from tvm_mrcnn import agreement

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

_REST = 0.3  # seconds, in which the other runtime's threads stop spinning


def cascade(model: Any) -> Any:
    """Changes `model`, and returns what to compile."""
    import family_models

    return family_models.make_cascade(model, {})


def keypoints(model: Any) -> Any:
    donor = detection.keypointrcnn_resnet50_fpn(weights_backbone=None).roi_heads
    for part in ("roi_pool", "head", "predictor"):
        setattr(model.roi_heads, f"keypoint_{part}", getattr(donor, f"keypoint_{part}"))
        setattr(model.roi_heads, f"mask_{part}", None)
    return model


def medians(runs: list[Callable[[], Any]], rounds: int) -> list[float]:
    seconds: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, times in zip(runs, seconds, strict=True):
            time.sleep(_REST)
            started = time.perf_counter()
            run()
            times.append(time.perf_counter() - started)
    return [statistics.median(times) for times in seconds]


@torch.no_grad()
def race(model: Any, source: Any, image: np.ndarray, threads: int, rounds: int) -> str:
    tensor = torch.from_numpy(image).permute(2, 0, 1) / 255
    with tempfile.TemporaryDirectory() as folder:
        module = tvm_mrcnn.Module.load(tvm_mrcnn.compile_model(source, out=Path(folder, "out")), threads=threads)
        report = agreement.compare(module(image), model([tensor])[0])
        ours, eager = medians([lambda: module(image), lambda: model([tensor])], rounds)
    return f"{ours * 1000:.0f} ms, eager {eager * 1000:.0f} ms, {eager / ours:.2f}x\n  {report}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="a state dict with 91 classes")
    parser.add_argument("image", type=Path)
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    plain = detection.maskrcnn_resnet50_fpn(weights_backbone=None)
    plain.load_state_dict(torch.load(args.weights, weights_only=True))
    image = np.array(Image.open(args.image).convert("RGB"))
    for change in (cascade, keypoints):
        source = change(model := copy.deepcopy(plain))
        print(f"{change.__name__}: {race(model.eval(), source, image, args.threads, args.rounds)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
