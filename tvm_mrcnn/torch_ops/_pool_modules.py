"""mmcv's RoI pooling layers."""

import itertools

from torch import Tensor, nn

from tvm_mrcnn.ops.arguments import Pair, pair
from tvm_mrcnn.torch_ops._functions import Rois, deform_roi_pool, require, roi_align, roi_table
from tvm_mrcnn.torch_ops._renaming import formerly


class _Pool(nn.Module):
    def __init__(self, output_size: Pair, spatial_scale: float, sampling_ratio: int) -> None:
        super().__init__()
        self.output_size = pair(output_size)
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), int(sampling_ratio)

    def _listed(self, *more: str) -> str:
        names = ("output_size", "spatial_scale", "sampling_ratio", *more)
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class RoIAlign(_Pool):
    """`roi_align` as a layer. `use_torchvision` hands the work to torchvision, which always averages."""

    @formerly(out_size="output_size", sample_num="sampling_ratio")
    def __init__(
        self,
        output_size: Pair,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        pool_mode: str = "avg",
        aligned: bool = True,
        use_torchvision: bool = False,
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio)
        self.pool_mode, self.aligned, self.use_torchvision = pool_mode, aligned, use_torchvision

    def forward(self, input: Tensor, rois: Rois) -> Tensor:
        settings = self.output_size, self.spatial_scale, self.sampling_ratio
        if self.use_torchvision:
            import torchvision

            return torchvision.ops.roi_align(input, rois, *settings, self.aligned)
        return roi_align(input, rois, *settings, self.pool_mode, self.aligned)

    def extra_repr(self) -> str:
        return self._listed("pool_mode", "aligned", "use_torchvision")


class DeformRoIPool(_Pool):
    """`deform_roi_pool` as a layer."""

    def __init__(
        self, output_size: Pair, spatial_scale: float = 1.0, sampling_ratio: int = 0, gamma: float = 0.1
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio)
        self.gamma = float(gamma)

    def forward(self, input: Tensor, rois: Rois, offset: Tensor | None = None) -> Tensor:
        return self._pooled(input, rois, offset)

    def _pooled(self, input: Tensor, rois: Rois, offset: Tensor | None) -> Tensor:
        settings = self.output_size, self.spatial_scale, self.sampling_ratio, self.gamma
        return deform_roi_pool(input, rois, offset, *settings)

    def extra_repr(self) -> str:
        return self._listed("gamma")


class _LearnedPool(DeformRoIPool):
    def __init__(
        self,
        output_size: Pair,
        output_channels: int,
        deform_fc_channels: int = 1024,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, gamma)
        self.output_channels, self.deform_fc_channels = output_channels, deform_fc_channels
        self._add_branches()

    def _add_branches(self) -> None:
        self.offset_fc = self._branch(hidden_layers=2, planes=2)

    def _branch(self, hidden_layers: int, planes: int) -> nn.Sequential:
        """From a pooled RoI to `planes` values per bin, which start as zeros."""
        bins = self.output_size[0] * self.output_size[1]
        widths = [bins * self.output_channels] + [self.deform_fc_channels] * hidden_layers
        hidden = [layer for shape in itertools.pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU(inplace=True))]
        last = nn.Linear(widths[-1], bins * planes)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        return nn.Sequential(*hidden, last)

    def _pooled_twice(self, input: Tensor, rois: Rois) -> tuple[Tensor, Tensor]:
        """What the branches read, and the result of the offsets that they predict."""
        rois = roi_table(input, rois)
        require(input.shape[1] == self.output_channels, f"The input must have {self.output_channels} channels.")
        features = self._pooled(input, rois, None).flatten(1)
        return features, self._pooled(input, rois, self.offset_fc(features).reshape(-1, 2, *self.output_size))


class DeformRoIPoolPack(_LearnedPool):
    """Deformable pooling that predicts its offsets, with `offset_fc`, from a first pooling without any."""

    def forward(self, input: Tensor, rois: Rois) -> Tensor:  # type: ignore[override]
        return self._pooled_twice(input, rois)[1]


class ModulatedDeformRoIPoolPack(_LearnedPool):
    """`DeformRoIPoolPack` with each bin scaled by a factor, which `mask_fc` predicts from that first pooling too."""

    def _add_branches(self) -> None:
        super()._add_branches()
        self.mask_fc = self._branch(hidden_layers=1, planes=1).append(nn.Sigmoid())

    def forward(self, input: Tensor, rois: Rois) -> Tensor:  # type: ignore[override]
        features, pooled = self._pooled_twice(input, rois)
        return pooled * self.mask_fc(features).reshape(-1, 1, *self.output_size)
