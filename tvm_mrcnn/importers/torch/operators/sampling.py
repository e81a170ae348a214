"""RoI pooling and deformable convolution, torchvision's and our own."""

from typing import Any

from tvm_mrcnn.importers.torch.operators.registry import rule
from tvm_mrcnn.importers.torch.writer import Writer


@rule("torchvision::roi_align")
def _roi_align(w: Writer, x: Any, rois: Any, scale: float, height: int, width: int, ratio: int, aligned: bool) -> str:
    return w("RoiPool", x, rois, size=(height, width), scale=scale, ratio=ratio, aligned=aligned)


@rule("tvm_mrcnn::roi_pool")
def _roi_pool(w: Writer, x: Any, rois: Any, offsets: Any, *settings: Any) -> str:
    names = ("size", "scale", "ratio", "mode", "aligned", "gamma")
    return w("RoiPool", x, rois, offsets, **dict(zip(names, settings, strict=True)))


@rule("torchvision::deform_conv2d")
def _deform_conv(w: Writer, x: Any, weight: Any, offsets: Any, mask: Any, bias: Any, *settings: Any) -> str:
    stride, padding, dilation, (groups, offset_groups, has_mask) = (
        *(settings[n : n + 2] for n in (0, 2, 4)),
        settings[6:],
    )
    mask = mask if has_mask else None
    return _own_deform_conv(w, x, offsets, mask, weight, bias, stride, padding, dilation, groups, offset_groups)


@rule("tvm_mrcnn::deform_conv2d")
def _own_deform_conv(w: Writer, x: Any, offsets: Any, mask: Any, weight: Any, bias: Any, *settings: Any) -> str:
    names = ("stride", "padding", "dilation", "groups", "deform_groups")
    return w(
        "mmcv::MMCVModulatedDeformConv2d", x, offsets, mask, weight, bias, **dict(zip(names, settings, strict=True))
    )
