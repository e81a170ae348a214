"""The demo's architecture: a torchvision Mask R-CNN on ResNet-18, with BatchNorm folded in from the start."""

from collections.abc import Mapping

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torchvision.models import resnet18
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from tvm_mrcnn import reference
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec import ModelSpec

BACKBONE = "timm/resnet18.a1_in1k"
CONFIG = ModelConfig(
    min_size=320,
    max_size=512,
    aspect_ratios=(0.75, 1.5, 3.0),
    rpn_pre_nms_top_n=300,
    rpn_post_nms_top_n=200,
    nms_threshold=0.3,
)
STAGE_WIDTHS, WIDTH, BOX_WIDTH, MASK_CONVS = (64, 128, 256, 512), 64, 256, 4
Weights = Mapping[str, np.ndarray]


def stored_dtype(key: str) -> str:
    """The last stage holds three quarters of the backbone's weights, and is the one stored in 8 bits."""
    if not key.endswith(".weight"):
        return "float32"
    return "int8" if key.startswith("stage3.") and ".offset" not in key else "float16"


def to_spec(weights: Weights) -> ModelSpec:
    anchors = AnchorGenerator(CONFIG.anchor_sizes, (CONFIG.aspect_ratios,) * len(CONFIG.anchor_sizes)).cell_anchors
    return ModelSpec(CONFIG, {**weights, "rpn.anchors": torch.stack(anchors).numpy()}, ("person",))


def to_torch(spec: ModelSpec) -> MaskRCNN:
    return reference.from_spec(spec).to(memory_format=torch.channels_last)


def from_torch(model: MaskRCNN, spec: ModelSpec) -> dict[str, np.ndarray]:
    """The canonical weights of a model that `to_torch(spec)` made."""
    weights = {}
    for layer, module in reference.module_names(spec).items():
        background_rows = {"box.deltas": 4, "mask.logits": 1}.get(layer, 0)
        for part, tensor in model.get_submodule(module).named_parameters(recurse=False):
            weights[f"{layer}.{part}"] = tensor.detach()[background_rows:].contiguous().numpy().copy()
    return weights


def untrained() -> ModelSpec:
    """The pretrained backbone under random heads."""
    layers = _backbone_layers() | _head_layers()
    weights = {f"{name}.{part}": p.detach() for name, layer in layers.items() for part, p in layer.named_parameters()}
    return to_spec({key: _as_stored(key, tensor).numpy() for key, tensor in weights.items()})


def _as_stored(key: str, tensor: torch.Tensor) -> torch.Tensor:
    """Rounded as the file will be, so that the heads learn on the backbone that ships."""
    if stored_dtype(key) == "int8":
        step = tensor.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-30) / 127
        return (tensor / step).round() * step
    return tensor.to(getattr(torch, stored_dtype(key))).float()


def _backbone_layers() -> dict[str, nn.Module]:
    net = resnet18().eval()
    net.load_state_dict(load_file(hf_hub_download(BACKBONE, "model.safetensors")))
    pairs = {"stem": (net.conv1, net.bn1)}
    for s, stage in enumerate((net.layer1, net.layer2, net.layer3, net.layer4)):
        for b, block in enumerate(stage):
            pairs[f"stage{s}.{b}.conv1"] = (block.conv1, block.bn1)
            pairs[f"stage{s}.{b}.conv2"] = (block.conv2, block.bn2)
            if block.downsample is not None:
                pairs[f"stage{s}.{b}.shortcut"] = tuple(block.downsample)
    return {name: nn.utils.fuse_conv_bn_eval(*pair) for name, pair in pairs.items()}


def _head_layers() -> dict[str, nn.Module]:
    anchors = len(CONFIG.aspect_ratios)
    pyramid = {f"fpn.lateral{s}": nn.Conv2d(width, WIDTH, 1) for s, width in enumerate(STAGE_WIDTHS)}
    pyramid |= {f"fpn.output{s}": nn.Conv2d(WIDTH, WIDTH, 3) for s in range(len(STAGE_WIDTHS))}
    hidden = {
        "rpn.conv0": nn.Conv2d(WIDTH, WIDTH, 3),
        "box.fc0": nn.Linear(WIDTH * CONFIG.box_pool_size**2, BOX_WIDTH),
        "box.fc1": nn.Linear(BOX_WIDTH, BOX_WIDTH),
        **{f"mask.conv{i}": nn.Conv2d(WIDTH, WIDTH, 3) for i in range(MASK_CONVS)},
        "mask.upsample": nn.ConvTranspose2d(WIDTH, WIDTH, 2),
    }
    outputs = {
        "rpn.objectness": nn.Conv2d(WIDTH, anchors, 1),
        "rpn.deltas": nn.Conv2d(WIDTH, 4 * anchors, 1),
        "box.scores": nn.Linear(BOX_WIDTH, 2),
        "box.deltas": nn.Linear(BOX_WIDTH, 4),
        "mask.logits": nn.Conv2d(WIDTH, 1, 1),
    }
    layers: dict[str, nn.Module] = {}
    for group, gain in ((pyramid, 0.7), (hidden, 2**0.5), (outputs, 0.05)):
        for name, layer in group.items():
            weight, bias = layer.parameters()
            nn.init.normal_(weight, std=gain / weight[0].numel() ** 0.5)
            nn.init.zeros_(bias)
            layers[name] = layer
    return layers
