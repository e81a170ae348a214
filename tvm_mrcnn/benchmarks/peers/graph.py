"""What every peer runs: torchvision's model from a decoded picture up to the mask paste."""

import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import poolers

from tvm_mrcnn.reference.deformable import DeformableConv


class Unpasted(nn.Module):
    """For pictures of one size, which lets an exported peer fix every shape up to the proposals."""

    def __init__(self, model: FasterRCNN, shape: tuple[int, ...]) -> None:
        super().__init__()
        height, width, channels = shape
        images, _ = model.transform([torch.zeros(channels, height, width)])
        self.model, self.size = model, images.image_sizes[0]
        self.padding = (0, images.tensors.shape[3] - self.size[1], 0, images.tensors.shape[2] - self.size[0])
        self.resizes = self.size != (height, width)
        self.to_original = torch.tensor([width / self.size[1], height / self.size[0]] * 2)
        self.eval()

    def forward(self, picture: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Boxes, scores, labels and, if the model has masks, their probabilities (n, 1, m, m)."""
        x = self.model.transform.normalize(picture[None].permute(0, 3, 1, 2).float() / 255)
        if self.resizes:
            x = functional.interpolate(x, size=self.size, mode="bilinear")
        x = functional.pad(x, self.padding)
        features = self.model.backbone(x)
        proposals, _ = self.model.rpn(ImageList(x, [self.size]), features)
        (found,), _ = self.model.roi_heads(features, proposals, [self.size])
        masks = [found["masks"]] if "masks" in found else []
        return found["boxes"] * self.to_original, found["scores"], found["labels"], *masks


def export_onnx(model: FasterRCNN, picture: np.ndarray, path: Path) -> None:
    """By tracing, the route that torchvision supports for its detection models."""
    graph = Unpasted(model, picture.shape).requires_grad_(False)
    outputs = ["boxes", "scores", "labels"] + ["probabilities"] * model.roi_heads.has_mask()
    if deformable := any(isinstance(layer, DeformableConv) for layer in model.modules()):
        torch.onnx.register_custom_op_symbolic("torchvision::deform_conv2d", _deform_conv, 19)
    with warnings.catch_warnings(), mock.patch.object(poolers, "_onnx_merge_levels", _merge_levels):
        warnings.simplefilter("ignore")
        torch.onnx.export(
            graph,
            (torch.tensor(picture),),
            path,
            input_names=["picture"],
            output_names=outputs,
            dynamic_axes={name: {0: "detections"} for name in outputs},
            opset_version=19 if deformable else 17,
            dynamo=False,
        )


def _deform_conv(graph: Any, x: Any, weight: Any, offset: Any, mask: Any, bias: Any, *constants: Any) -> Any:
    """ONNX's own node, which torchvision does not export."""
    *pairs, groups, offset_groups, masked = (int(constant.node().t("value")) for constant in constants)
    window = {"strides_i": pairs[:2], "pads_i": pairs[2:4] * 2, "dilations_i": pairs[4:]}
    inputs = [x, weight, offset, bias, *[mask] * masked]
    return graph.op("DeformConv", *inputs, **window, group_i=groups, offset_group_i=offset_groups)


def _merge_levels(levels: torch.Tensor, pooled: list[torch.Tensor]) -> torch.Tensor:
    """One gather of rows. torchvision scatters element by element, which would cost a peer time and memory."""
    order = torch.cat([torch.where(levels == level)[0] for level in range(len(pooled))])
    rows = torch.zeros_like(order).scatter(0, order, torch.arange(order.size(0)))
    return torch.cat(pooled).index_select(0, rows)
