"""Gives a trained model DCNv2 layers and modulated deformable pooling, and fine-tunes it through `torch_ops`."""

import argparse
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN

from training import data, loop, model
from tvm_mrcnn import torch_ops
from tvm_mrcnn.reference.deformable import DeformableConv, DeformablePool
from tvm_mrcnn.spec import ModelSpec

_CONVS = [f"stage{stage}.{block}.conv2" for stage in (2, 3) for block in (0, 1)]
_BRANCH_WIDTH = 128
_HEAD_RATE, _BRANCH_RATE, _OFFSET_RATE = 3e-4, 1e-3, 1.5e-4


class _Pool(DeformablePool):
    def moved(self, x: Tensor, rois: Tensor, offsets: Tensor) -> Tensor:
        plain = self.plain
        return torch_ops.deform_roi_pool(x, rois, offsets, plain.output_size, 1.0, plain.sampling_ratio, self.gamma)


def with_branches(trained: model.Weights) -> ModelSpec:
    """The same function as before: offsets start at 0, and what a mask of 0.5 halves is doubled."""
    weights = dict(trained)
    for name in _CONVS:
        weights[f"{name}.weight"] = 2 * trained[f"{name}.weight"]
        weights[f"{name}.offset.weight"] = np.zeros((27, *trained[f"{name}.weight"].shape[1:]), np.float32)
        weights[f"{name}.offset.bias"] = np.zeros(27, np.float32)
    weights["box.fc0.weight"] = 2 * trained["box.fc0.weight"]
    pack = torch_ops.ModulatedDeformRoIPoolPack(model.CONFIG.box_pool_size, model.WIDTH, _BRANCH_WIDTH)
    for key, tensor in pack.state_dict().items():
        branch, index, part = key.split(".")
        weights[f"box.pool.{branch.removesuffix('_fc')}{int(index) // 2}.{part}"] = tensor.numpy()
    return model.to_spec(weights)


def on_our_operators(net: MaskRCNN) -> MaskRCNN:
    """The model with its deformable layers run by `torch_ops`. Its parameters keep their names."""
    for name, layer in list(net.named_modules()):
        if isinstance(layer, DeformableConv):
            outputs, channels, *_ = layer.weight.shape
            pack = torch_ops.ModulatedDeformConv2dPack(channels, outputs, 3, layer.conv_offset.stride, 1)
            pack.load_state_dict(layer.state_dict())
            net.set_submodule(name, pack)
        elif isinstance(layer, DeformablePool):
            net.set_submodule(name, _Pool(layer.plain, layer.gamma, layer.offset_fc, layer.mask_fc))
    return net


@torch.no_grad()
def _groups(net: MaskRCNN, samples: list[loop.Sample]) -> list[dict[str, Any]]:
    """The backbone's own weights stay frozen. What reads its maps learns in proportion to their scale."""
    packs = [layer for layer in net.modules() if isinstance(layer, torch_ops.ModulatedDeformConv2dPack)]
    rates: dict[Any, float] = {pack.conv_offset: _OFFSET_RATE for pack in packs}
    rates |= {lateral[0]: _HEAD_RATE for lateral in net.backbone.fpn.inner_blocks}
    squares: dict[nn.Module, list[float]] = {layer: [] for layer in rates}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, inputs: squares[layer].append(inputs[0].square().mean().item()))
        for layer in rates
    ]
    for sample in samples[:16]:
        net.backbone.fpn({str(level): x for level, x in enumerate(loop.stage_outputs(net, sample))})
    for hook in hooks:
        hook.remove()
    groups = [{"params": [layer.weight], "lr": rate / np.mean(squares[layer]) ** 0.5} for layer, rate in rates.items()]
    branches = [*net.roi_heads.box_roi_pool.parameters(), *(pack.conv_offset.bias for pack in packs)]
    taken = {*branches, *(layer.weight for layer in rates)}
    heads = [p for part in (net.backbone.fpn, net.rpn, net.roi_heads) for p in part.parameters() if p not in taken]
    return [*groups, {"params": branches, "lr": _BRANCH_RATE}, {"params": heads, "lr": _HEAD_RATE}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds pennfudan/ and coco/, each with train/ and train.json")
    parser.add_argument("trained", type=Path, help="what `training.train` wrote")
    parser.add_argument("out", type=Path)
    parser.add_argument("--views", type=int, default=800)
    parser.add_argument("--steps", type=int, default=1100)
    args = parser.parse_args()
    random.seed(1)
    torch.manual_seed(1)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    spec = with_branches(load_file(args.trained))
    net = on_our_operators(model.to_torch(spec))
    photos = [data.read_photos(args.data / name, "train") for name in ("pennfudan", "coco")]
    samples = loop.cache_features(net, (data.random_view(*photos) for _ in range(args.views)), frozen_stages=2)
    loop.fit(net, samples, _groups(net, samples), args.steps)
    save_file(model.from_torch(net, spec), args.out)


if __name__ == "__main__":
    main()
