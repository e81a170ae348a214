"""Deformable layers for torchvision's Mask R-CNN, made of torchvision's operators alone. Names follow mmcv's."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.ops import MultiScaleRoIAlign, deform_conv2d, poolers, roi_align

from tvm_mrcnn.config import ModelConfig


class DeformableConv(nn.Module):
    def __init__(self, plain: nn.Conv2d, predicted: int, modulated: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.modulated = plain.weight, plain.bias, modulated
        kernel = plain.weight.shape[-1]
        self.conv_offset = nn.Conv2d(plain.in_channels, predicted, kernel, plain.stride[0], kernel // 2)

    def forward(self, x: Tensor) -> Tensor:
        layer, offset, mask = self.conv_offset, self.conv_offset(x), None
        if self.modulated:
            count = layer.out_channels // 3 * 2
            offset, mask = offset[:, :count], offset[:, count:].sigmoid()
        return deform_conv2d(x, offset, self.weight, self.bias, layer.stride, layer.padding, mask=mask)


class DeformablePool(nn.Module):
    """One offset branch, and one for the modulation if any, for all the levels of the pyramid."""

    def __init__(self, plain: MultiScaleRoIAlign, gamma: float, offset_fc: nn.Module, mask_fc: nn.Module | None):
        super().__init__()
        self.plain, self.gamma, self.offset_fc, self.mask_fc = plain, gamma, offset_fc, mask_fc

    def forward(self, maps: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]) -> Tensor:
        first = self.plain(maps, boxes, image_shapes)
        offsets = self.offset_fc(first.flatten(1)).reshape(-1, 2, *self.plain.output_size)
        rois, levels, pooled = poolers._convert_to_roi_format(boxes), self.plain.map_levels(boxes), []
        members = [torch.where(levels == level)[0] for level in range(len(self.plain.scales))]
        for name, scale, own in zip(self.plain.featmap_names, self.plain.scales, members, strict=True):
            # The plain pooling is unaligned and widens an RoI to one cell. These give an aligned one the same bins.
            start = rois[own, 1:3] * scale + 0.5
            end = torch.maximum(rois[own, 3:] * scale + 0.5, start + 1)
            pooled.append(self.moved(maps[name], torch.cat([rois[own, :1], start, end], dim=1), offsets[own]))
        result = torch.cat(pooled)[torch.cat(members).argsort()]
        if self.mask_fc is None:
            return result
        return result * self.mask_fc(first.flatten(1)).sigmoid().reshape(-1, 1, *self.plain.output_size)

    def moved(self, x: Tensor, rois: Tensor, offsets: Tensor) -> Tensor:
        return pool_moved_bins(x, rois, self.gamma * offsets, self.plain.sampling_ratio)


def pool_moved_bins(x: Tensor, rois: Tensor, moves: Tensor, sampling_ratio: int) -> Tensor:
    """Aligned deformable pooling at scale 1, with each bin as an RoI of its own. `moves` are in RoI sizes."""
    height, width = moves.shape[2:]
    cells = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), dim=-1)
    corner, size = rois[:, None, None, 1:3], (rois[:, 3:] - rois[:, 1:3])[:, None, None]
    step = size / torch.tensor([width, height])
    start = corner + cells * step + size * moves.permute(0, 2, 3, 1)
    bins = torch.cat([rois[:, None, None, :1].expand(-1, height, width, 1), start, start + step], dim=-1)
    pooled = roi_align(x, bins.reshape(-1, 5), 1, 1.0, sampling_ratio, aligned=True)
    return pooled.reshape(-1, height, width, x.shape[1]).permute(0, 3, 1, 2)


def make_deformable(model: FasterRCNN, state: Mapping[str, Tensor], config: ModelConfig) -> None:
    """Replace the layers for which `state` holds an offset branch."""
    for key in [key for key in state if key.endswith(".conv_offset.weight")]:
        name = key.removesuffix(".conv_offset.weight")
        plain = model.get_submodule(name)
        model.set_submodule(name, DeformableConv(plain, len(state[key]), config.deform_modulated))
    for head, gamma in (("box", config.box_pool_gamma), ("mask", config.mask_pool_gamma)):
        name = f"roi_heads.{head}_roi_pool"
        if offset_fc := _branch(state, f"{name}.offset_fc"):
            mask_fc = _branch(state, f"{name}.mask_fc") or None
            model.set_submodule(name, DeformablePool(model.get_submodule(name), gamma, offset_fc, mask_fc))


def _branch(state: Mapping[str, Tensor], name: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    while (weight := state.get(f"{name}.{len(layers)}.weight")) is not None:
        layers += [nn.Linear(weight.shape[1], weight.shape[0]), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
