"""Between PyTorch's (N, C, H, W) and the kernels' float32 matrices, which have a row per pixel and padded channels."""

import torch
from torch import Tensor

from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, round_up


def empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=like.device)


def to_rows(*parts: Tensor) -> Tensor:
    """The parts' channels side by side. One float32 part that is channels-last already is not copied."""
    images, _, height, width = parts[0].shape
    channels = [part.shape[1] for part in parts]
    stored, first = round_up(sum(channels), CHANNEL_MULTIPLE), parts[0].permute(0, 2, 3, 1)
    if channels == [stored] and first.dtype == torch.float32 and first.is_contiguous():
        return first.view(-1, stored)
    rows = empty(first, images, height, width, stored)
    *places, padding = rows.permute(0, 3, 1, 2).split([*channels, stored - sum(channels)], dim=1)
    for place, part in zip(places, parts, strict=True):
        place.copy_(part)
    padding.zero_()
    return rows.view(-1, stored)


def as_maps(rows: Tensor, shape: tuple[int, ...], first: int = 0) -> Tensor:
    """A view of the channels from `first` on."""
    images, channels, height, width = shape
    return rows.view(images, height, width, rows.shape[1])[..., first : first + channels].permute(0, 3, 1, 2)


def empty_maps(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """Channels-last if `like` is, as with `nn.Conv2d`."""
    last = like.is_contiguous(memory_format=torch.channels_last) and not like.is_contiguous()
    layout = torch.channels_last if last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)


def from_rows(rows: Tensor, like: Tensor, first: int = 0) -> Tensor:
    """A gradient, with the shape, type and layout of the tensor that it belongs to."""
    return empty_maps(like, like.shape).copy_(as_maps(rows, like.shape, first))
