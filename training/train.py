"""Trains the pyramid and the heads on the frozen backbone, and writes the canonical weights in float32."""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import save_file
from torchvision.models.detection import MaskRCNN

from training import data, loop, model

_RATE = 1e-3


def _prepare_heads(net: MaskRCNN, samples: list[loop.Sample]) -> list[dict[str, Any]]:
    """The parameter groups. The stages differ widely in scale, so each lateral starts and learns in proportion."""
    groups: list[dict[str, Any]] = []
    outputs = zip(*(loop.stage_outputs(net, sample) for sample in samples[:16]), strict=True)
    for lateral, maps in zip(net.backbone.fpn.inner_blocks, outputs, strict=True):
        scale = torch.cat(maps).square().mean().sqrt().item()
        lateral[0].weight.data /= scale
        groups.append({"params": [lateral[0].weight], "lr": _RATE / scale})
    laterals = {group["params"][0] for group in groups}
    heads = [p for part in (net.backbone.fpn, net.rpn, net.roi_heads) for p in part.parameters() if p not in laterals]
    return [*groups, {"params": heads, "lr": _RATE}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds pennfudan/ and coco/, each with train/ and train.json")
    parser.add_argument("out", type=Path)
    parser.add_argument("--views", type=int, default=1800)
    parser.add_argument("--steps", type=int, default=5500)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    spec = model.untrained()
    net = model.to_torch(spec)
    photos = [data.read_photos(args.data / name, "train") for name in ("pennfudan", "coco")]
    samples = loop.cache_features(net, (data.random_view(*photos) for _ in range(args.views)), frozen_stages=4)
    loop.fit(net, samples, _prepare_heads(net, samples), args.steps)
    save_file(model.from_torch(net, spec), args.out)


if __name__ == "__main__":
    main()
