"""Runs artifacts. Nothing here imports PyTorch or TVM's compiler."""

from tvm_mrcnn.runtime.detections import Detections
from tvm_mrcnn.runtime.masks import BoxMask
from tvm_mrcnn.runtime.module import Module
from tvm_mrcnn.runtime.pictures import read_picture

__all__ = ["BoxMask", "Detections", "Module", "read_picture"]
