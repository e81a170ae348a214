"""Training on one CPU core: the frozen stages run once per view, and their outputs are kept in memory."""

import collections
import random
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.image_list import ImageList

from training.data import HEIGHT, WIDTH

Target = dict[str, torch.Tensor]
_STAGES = ("layer1", "layer2", "layer3", "layer4")


@dataclass(frozen=True)
class Sample:
    features: list[torch.Tensor]  # of each frozen stage, in float16
    target: Target


@torch.no_grad()
def cache_features(model: MaskRCNN, views: Iterable[tuple[torch.Tensor, Target]], frozen_stages: int) -> list[Sample]:
    """About 2 MB a view. The stages after the first `frozen_stages` run in every step, and so can learn."""
    body, samples = model.backbone.body, []
    for picture, target in views:
        x = model.transform.normalize(picture)[None].contiguous(memory_format=torch.channels_last)
        x, features = body.maxpool(body.relu(body.conv1(x))), []
        for stage in _STAGES[:frozen_stages]:
            x = body[stage](x)
            features.append(x.half())
        samples.append(Sample(features, target))
    return samples


def fit(model: MaskRCNN, samples: list[Sample], groups: list[dict[str, Any]], steps: int) -> None:
    """Train the parameter groups, each with its peak "lr", on one sample a step. All else stays frozen."""
    parameters = [parameter for group in groups for parameter in group["params"]]
    model.requires_grad_(False)
    for parameter in parameters:
        parameter.requires_grad_(True)
    _sample_sparingly(model)
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 100, 1) * (1 - step / steps))
    recent: dict[str, float] = collections.defaultdict(float)
    model.train()
    for step, sample in zip(range(1, steps + 1), _shuffled(samples), strict=False):
        losses = _losses(model, sample)
        optimiser.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 3.0)
        optimiser.step()
        schedule.step()
        for name, loss in losses.items():
            recent[name] += loss.item() / 100
        if step % 100 == 0:
            means = "  ".join(f"{name.removeprefix('loss_')} {mean:.3f}" for name, mean in recent.items())
            print(f"step {step}  {time.process_time():.0f} s  {means}", flush=True)
            recent.clear()
    model.eval()


def _sample_sparingly(model: MaskRCNN) -> None:
    """torchvision's defaults, 2000 proposals and 512 RoIs a picture, suit a GPU."""
    model.rpn._pre_nms_top_n["training"] = model.rpn._post_nms_top_n["training"] = 150
    model.rpn.fg_bg_sampler.batch_size_per_image = 128
    model.roi_heads.fg_bg_sampler.batch_size_per_image = 48


def _shuffled(samples: list[Sample]) -> Iterator[Sample]:
    while True:
        yield from random.sample(samples, len(samples))


def stage_outputs(model: MaskRCNN, sample: Sample) -> list[torch.Tensor]:
    outputs = [feature.float() for feature in sample.features]
    for stage in _STAGES[len(outputs) :]:
        outputs.append(model.backbone.body[stage](outputs[-1]))
    return outputs


def _losses(model: MaskRCNN, sample: Sample) -> dict[str, torch.Tensor]:
    pyramid = model.backbone.fpn({str(level): x for level, x in enumerate(stage_outputs(model, sample))})
    images = ImageList(torch.empty(1, 0, HEIGHT, WIDTH), [(HEIGHT, WIDTH)])  # only its size is read
    proposals, rpn_losses = model.rpn(images, pyramid, [sample.target])
    _, head_losses = model.roi_heads(pyramid, proposals, images.image_sizes, [sample.target])
    return rpn_losses | head_losses
