"""mmcv's RoIAlign, deformable pooling and deformable convolutions, on our kernels. See docs/torch-ops.md."""

import importlib.util

from tvm_mrcnn.system import optional

if not importlib.util.find_spec("torch"):
    raise ModuleNotFoundError(f"tvm_mrcnn.torch_ops needs torch. {optional.advice('torch')}", name="torch")

from tvm_mrcnn.torch_ops._conv_modules import (
    DeformConv2d,
    DeformConv2dPack,
    ModulatedDeformConv2d,
    ModulatedDeformConv2dPack,
)
from tvm_mrcnn.torch_ops._functions import deform_conv2d, deform_roi_pool, modulated_deform_conv2d, roi_align
from tvm_mrcnn.torch_ops._pool_modules import DeformRoIPool, DeformRoIPoolPack, ModulatedDeformRoIPoolPack, RoIAlign

__all__ = [
    "DeformConv2d",
    "DeformConv2dPack",
    "DeformRoIPool",
    "DeformRoIPoolPack",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dPack",
    "ModulatedDeformRoIPoolPack",
    "RoIAlign",
    "deform_conv2d",
    "deform_roi_pool",
    "modulated_deform_conv2d",
    "roi_align",
]
