"""A module of the user's in the place of a checkpoint's backbone and neck."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tvm_mrcnn.errors import CheckpointError, InputError
from tvm_mrcnn.importers.backbone import ImportedBackbone
from tvm_mrcnn.importers.torch import detector, reader
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.parts import Backbone
from tvm_mrcnn.spec.table import Table

_TRIAL_SIDE = 256
_CONTRACT = "It must take a (1, channels, H, W) batch, and return the pyramid's levels, finest first."


@dataclass(frozen=True)
class _Outline:
    """What reading a checkpoint needs to know. The module is traced afterwards, for the sizes that are read."""

    channels: int
    strides: tuple[int, ...]
    summary, border, sections = ImportedBackbone.summary, 0, ()

    def enter(self, table: Table) -> list[int]:
        return [0] * len(self.strides)


def under_heads(module: Any, load: Callable[[Backbone], ModelSpec]) -> ModelSpec:
    """`load` reads the checkpoint, for a backbone that is given."""
    if not isinstance(module, nn.Module):
        raise InputError(f"backbone must be a torch.nn.Module, not a {type(module).__name__}.")
    channels, levels = _tried(reader.private_copy(module))
    strides = tuple(2 ** round(math.log2(_TRIAL_SIDE / max(level.shape[2], 1))) for level in levels)
    if list(strides) != sorted(set(strides)):
        raise CheckpointError(f"The backbone's maps have the strides {list(strides)}. {_CONTRACT}")
    spec = load(_Outline(channels, strides))
    width, widths = spec.detector.rpn.width, [level.shape[1] for level in levels]
    if set(widths) != {width}:
        raise CheckpointError(f"The backbone's maps have {widths} channels, and the RPN reads {width}. Add the neck.")
    network = reader.read(detector.export_backbone(module, spec.config)[0])
    return dataclasses.replace(spec, imported_backbone=ImportedBackbone(network, {}, width, strides))


def _tried(module: nn.Module) -> tuple[int, list[torch.Tensor]]:
    """The image's channels, and the levels of a blank one."""
    first = next((part.in_channels for part in module.modules() if isinstance(part, nn.Conv2d)), 3)
    errors = []
    for channels in dict.fromkeys([3, first]):
        try:
            with torch.no_grad():
                result = module(torch.zeros(1, channels, _TRIAL_SIDE, _TRIAL_SIDE))
        except Exception as error:  # it runs the user's code, which can raise anything
            errors.append(error)
            continue
        levels = (
            result.values() if isinstance(result, Mapping) else result if isinstance(result, Sequence) else [result]
        )
        if not levels or not all(isinstance(level, torch.Tensor) and level.ndim == 4 for level in levels):
            raise CheckpointError(f"The backbone returns something other than maps. {_CONTRACT}")
        return channels, list(levels)
    cause = f"{type(errors[0]).__name__}: {errors[0]}"
    raise CheckpointError(f"The backbone fails on an image of {_TRIAL_SIDE}x{_TRIAL_SIDE} ({cause}). {_CONTRACT}")
