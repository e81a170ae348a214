"""mmcv's deformable convolution layers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tvm_mrcnn.ops.arguments import Pair, check_maps, pair
from tvm_mrcnn.torch_ops._functions import deform_conv2d, modulated_deform_conv2d, require
from tvm_mrcnn.torch_ops._renaming import formerly


class _Conv(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, window: tuple, groups: int, deform_groups: int) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.padding, self.dilation = map(pair, window)
        self.groups, self.deform_groups = groups, deform_groups
        self.transposed, self.output_padding = False, (0,)  # for code that takes the layer for an nn.Conv2d
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))

    def _settings(self) -> tuple[Pair, Pair, Pair, int, int]:
        return self.stride, self.padding, self.dilation, self.groups, self.deform_groups

    def _offset_layer(self, values_per_tap: int) -> nn.Conv2d:
        channels = values_per_tap * self.deform_groups * math.prod(self.kernel_size)
        return nn.Conv2d(self.in_channels, channels, self.kernel_size, self.stride, self.padding, self.dilation)

    def extra_repr(self) -> str:
        names = "in_channels out_channels kernel_size stride padding dilation groups deform_groups"
        listed = ", ".join(f"{name}={getattr(self, name)}" for name in names.split())
        return f"{listed}, bias={getattr(self, 'bias', None) is not None}"


class _Pack(nn.Module):
    """Before version 2, the offset branch of a layer `conv2` was its sibling `conv2_offset`."""

    _version = 2
    conv_offset: nn.Conv2d

    def _zero_offsets(self) -> None:
        for parameter in self.conv_offset.parameters():
            nn.init.zeros_(parameter)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kw: Any) -> None:
        if (local_metadata.get("version") or 1) < 2:
            _rename_offsets(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kw)


def _rename_offsets(state_dict: dict[str, Tensor], prefix: str) -> None:
    for part in ("weight", "bias"):
        old, new = f"{prefix[:-1]}_offset.{part}", f"{prefix}conv_offset.{part}"
        if old in state_dict and new not in state_dict:
            state_dict[new] = state_dict.pop(old)


def _rename_for_children(parent: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, child in parent.named_children():
        if isinstance(child, _Pack) and not hasattr(parent, f"{name}_offset"):
            _rename_offsets(state_dict, f"{prefix}{name}.")


def _enlist_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """mmengine's loader shows a layer every key. PyTorch's hides its siblings', so there the parent has to rename."""
    if isinstance(child, _Pack):
        parent.register_load_state_dict_pre_hook(_rename_for_children)


nn.modules.module.register_module_module_registration_hook(_enlist_parent)


class DeformConv2d(_Conv):
    """`deform_conv2d` as a layer."""

    @formerly(deformable_groups="deform_groups")
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
    ) -> None:
        require(not bias, f"bias={bias} is not supported in DeformConv2d.")
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            require(channels % groups == 0, f"{name} {channels} cannot be divisible by groups {groups}")
        super().__init__(in_channels, out_channels, (kernel_size, stride, padding, dilation), groups, deform_groups)
        self.im2col_step = im2col_step
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return deform_conv2d(x, offset, self.weight, *self._settings(), False, self.im2col_step)


class DeformConv2dPack(_Pack, DeformConv2d):
    """DCNv1 that predicts its offsets with `conv_offset`, and so can stand in for an `nn.Conv2d`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._offset_layer(values_per_tap=2)
        self.init_offset()

    def init_offset(self) -> None:
        self._zero_offsets()

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        check_maps(x.shape)
        return super().forward(x, self.conv_offset(x))


class ModulatedDeformConv2d(_Conv):
    """`modulated_deform_conv2d` as a layer."""

    @formerly(deformable_groups="deform_groups")
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool | str = True,
    ) -> None:
        super().__init__(in_channels, out_channels, (kernel_size, stride, padding, dilation), groups, deform_groups)
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.init_weights()

    bias: nn.Parameter | None

    def init_weights(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return modulated_deform_conv2d(x, offset, mask, self.weight, self.bias, *self._settings())


class ModulatedDeformConv2dPack(_Pack, ModulatedDeformConv2d):
    """DCNv2 that can stand in for an `nn.Conv2d`. `conv_offset` predicts the offsets, and then the mask's logits."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._offset_layer(values_per_tap=3)
        self.init_weights()

    def init_weights(self) -> None:
        super().init_weights()
        if "conv_offset" in self._modules:  # the base's constructor calls this too
            self._zero_offsets()

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        check_maps(x.shape)
        predicted, count = self.conv_offset(x), self.conv_offset.out_channels // 3 * 2
        return super().forward(x, predicted[:, :count], predicted[:, count:].sigmoid())
