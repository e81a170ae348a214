"""torchvision's own Mask R-CNN, rebuilt from weights and settings: what an artifact is compared with.

model = source_model(source_spec(manifest))
report = agreement.compare(module(picture), detect(model, picture, mask_threshold))
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchvision.models import resnet
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from tvm_mrcnn import checkpoints
from tvm_mrcnn.agreement import Answers
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.checkpoints import published
from tvm_mrcnn.checkpoints.families import torchvision
from tvm_mrcnn.checkpoints.formats import containers
from tvm_mrcnn.checkpoints.formats.state import find_checkpoint
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.reference.deformable import make_deformable
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.backbones.resnet import ResNet
from tvm_mrcnn.spec.heads.masks import MaskHead
from tvm_mrcnn.spec.layer import Layer, Shapes, indices
from tvm_mrcnn.spec.necks.fpn import Fpn

State = Mapping[str, torch.Tensor]

# Settings for which torchvision has no argument. Its behaviour is that of ModelConfig's defaults.
_FIXED_SETTINGS = (
    "resize_rule interpolation channel_order pixel_range stride_in_1x1 anchor_step rpn_level_post_nms_top_n "
    "rpn_min_size_strict inclusive_boxes clamp_shrinking box_pool_aligned mask_pool_aligned box_min_size keep_ties "
    "clip_output first_class_id mask_paste average_shortcuts stage_strides stage_dilations class_agnostic_nms soft_nms"
)


def source_spec(manifest: Manifest, weights: str | None = None) -> ModelSpec:
    """The checkpoint that an artifact was compiled from, or `weights` in its place, with the artifact's settings."""
    _check_settings(ModelConfig().replace(manifest.config))
    weights = weights or manifest.source.get("weights")
    if not weights:
        raise CheckpointError("The artifact was not compiled from a file. Save its weights, and give --weights.")
    if weights.lower().endswith(".onnx"):
        raise CheckpointError(
            "torchvision's model cannot be rebuilt from an ONNX file. Give its checkpoint: --weights."
        )
    if weights not in ("demo", *published.COCO) and not Path(weights).exists():
        raise CheckpointError(f"The checkpoint {weights} does not exist. Give its path with --weights.")
    return checkpoints.load(weights, overrides=manifest.config, weights_key=manifest.source.get("weights_key"))


def source_model(spec: ModelSpec) -> FasterRCNN:
    """From the checkpoint's own tensors where it is torchvision's, so that a fault in reading them shows."""
    weights = spec.source.get("weights")
    if weights is None or spec.source["family"] != torchvision.FAMILY.name:
        return from_spec(spec)
    with containers.opened(published.located(weights)) as container:
        state = find_checkpoint(container.content, weights, spec.source.get("weights_key")).state
    return from_state({key: torch.tensor(array) for key, array in state.items()}, spec.config)


@torch.inference_mode()
def detect(model: FasterRCNN, picture: np.ndarray, mask_threshold: float = 0.5) -> Answers:
    """What the model finds in a uint8 picture (H, W, channels), with masks of the picture's size."""
    (found,) = model([torch.tensor(np.ascontiguousarray(picture)).permute(2, 0, 1) / 255])
    masks = (found["masks"][:, 0] > mask_threshold).numpy() if "masks" in found else None
    return Answers(found["boxes"].numpy(), found["scores"].numpy(), found["labels"].numpy(), masks)


def from_state(state: State, config: ModelConfig) -> FasterRCNN:
    """The model, in eval mode, that holds the tensors of a torchvision state dict. None of our arithmetic enters it."""
    _check_settings(config)
    state = {_current_name(key): tensor for key, tensor in state.items() if not key.endswith("num_batches_tracked")}
    with torch.device("meta"):
        model = _skeleton(state, config)
    _fit_layers(model, state, config.bn_eps)
    with torch.device("meta"):
        make_deformable(model, state, config)
    model.load_state_dict({key: tensor.float() for key, tensor in state.items()}, assign=True)
    levels = len(model.backbone.fpn.inner_blocks) + 1
    model.rpn.anchor_generator = AnchorGenerator(config.anchor_sizes, (config.aspect_ratios,) * levels)
    model.rpn.min_size = config.rpn_min_size
    model.rpn.box_coder.weights = config.rpn_delta_weights
    return model.eval()


def from_spec(spec: ModelSpec) -> FasterRCNN:
    """The model with the canonical weights, so with BatchNorm folded into the convolutions."""
    _check_settings(spec.config)
    classes = len(spec.class_names)
    state = {}
    for layer, module in module_names(spec).items():
        for part in ("weight", "bias"):
            tensor = torch.tensor(spec.weights[f"{layer}.{part}"])
            if rows := {"box.deltas": 4, "mask.logits": 1}.get(layer):
                per_class = torch.cat([tensor] * (classes * rows // len(tensor)))
                tensor = torch.cat([torch.zeros_like(tensor[:rows]), per_class])  # the background's are never read
            state[f"{module}.{part}"] = tensor
    return from_state(state, spec.config)


def module_names(spec: ModelSpec) -> dict[str, str]:
    """For each canonical layer, the name of the module that holds it in the model of `from_spec`."""
    detector = spec.detector
    backbone, neck, rpn, (box, *later), heads = (
        detector.backbone,
        detector.neck,
        detector.rpn,
        detector.stages,
        detector.heads,
    )
    masks = [head for head in heads if isinstance(head, MaskHead)]
    if not (isinstance(backbone, ResNet) and isinstance(neck, Fpn)) or later or len(masks) < len(heads):
        raise CheckpointError(f"torchvision cannot build this {spec.detector.summary}.")
    names = {
        backbone.stem[0]: "backbone.body.conv1",
        rpn.objectness: "rpn.head.cls_logits",
        rpn.deltas: "rpn.head.bbox_pred",
        box.scores: "roi_heads.box_predictor.cls_score",
        box.deltas: "roi_heads.box_predictor.bbox_pred",
    }

    def add(layers: Iterable[Layer | None], pattern: str, first: int = 0, step: int = 1) -> None:
        names.update({layer: pattern.format(first + step * i) for i, layer in enumerate(layers) if layer})

    for stage, blocks in enumerate(backbone.stages, 1):
        for index, block in enumerate(blocks):
            add(block.convs, f"backbone.body.layer{stage}.{index}.conv{{}}", 1)
            add((layer.offsets for layer in block.convs), f"backbone.body.layer{stage}.{index}.conv{{}}.conv_offset", 1)
            add([block.shortcut], f"backbone.body.layer{stage}.{index}.downsample.0")
    add(neck.laterals, "backbone.fpn.inner_blocks.{}.0")
    add(neck.outputs, "backbone.fpn.layer_blocks.{}.0")
    add(rpn.convs, "rpn.head.conv.{}.0")
    add(box.convs, "roi_heads.box_head.{}.0")
    if (len(box.convs), len(box.fcs)) == (0, 2):
        add(box.fcs, "roi_heads.box_head.fc{}", 6)
    else:
        add(box.fcs, "roi_heads.box_head.{}", len(box.convs) + 1, 2)
    for mask in masks:
        add(mask.stages[0].convs, "roi_heads.mask_head.{}.0")
        names |= {
            mask.stages[0].upsample: "roi_heads.mask_predictor.conv5_mask",
            mask.stages[0].logits: "roi_heads.mask_predictor.mask_fcn_logits",
        }
    for pooler in (box.pooler, *(mask.pooler for mask in masks)):
        if pooler.per_level:
            raise CheckpointError(
                "torchvision's Mask R-CNN cannot be given deformable pooling with layers for each level."
            )
        for branches in pooler.branches:
            add(branches.offset, f"roi_heads.{pooler.head}_roi_pool.offset_fc.{{}}", step=2)
            add(branches.mask, f"roi_heads.{pooler.head}_roi_pool.mask_fc.{{}}", step=2)
    found = {layer.name: module for layer, module in names.items()}
    if others := Shapes.of(spec.weights).names - found.keys():
        raise CheckpointError(f"torchvision's Mask R-CNN has no place for {min(others)}.")
    return dict(sorted(found.items()))


def _check_settings(config: ModelConfig) -> None:
    given, usual = dataclasses.asdict(config), dataclasses.asdict(ModelConfig())
    if other := [f"{name}={given[name]}" for name in _FIXED_SETTINGS.split() if given[name] != usual[name]]:
        raise CheckpointError(f"torchvision's Mask R-CNN cannot be set to {', '.join(other)}.")


def _current_name(key: str) -> str:
    """Today's name for a key from before the FPN, the RPN and the mask head gained a level of nesting."""
    key = re.sub(r"(fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2", key)
    key = re.sub(r"(rpn\.head\.conv)\.(weight|bias)$", r"\1.0.0.\2", key)
    return re.sub(r"mask_head\.mask_fcn(\d+)\.", lambda old: f"mask_head.{int(old[1]) - 1}.0.", key)


def _skeleton(state: State, config: ModelConfig) -> FasterRCNN:
    """A model with the right layers, and a norm wherever one can be. `_fit_layers` gives them their widths."""
    backbone = _backbone(state)
    levels = [str(level) for level in range(len(backbone.fpn.inner_blocks))]
    canonical_scale = _canonical_scale(config, backbone)
    arguments = {
        "num_classes": 2,
        "min_size": config.min_size,
        "max_size": config.max_size,
        "size_divisible": config.size_divisor,
        "image_mean": list(config.pixel_mean),
        "image_std": list(config.pixel_std),
        "rpn_head": RPNHead(1, 1, len(indices(state, r"rpn\.head\.conv\.(\d+)"))),
        "rpn_pre_nms_top_n_test": config.rpn_pre_nms_top_n,
        "rpn_post_nms_top_n_test": config.rpn_post_nms_top_n,
        "rpn_nms_thresh": config.rpn_nms_threshold,
        "rpn_score_thresh": config.rpn_score_threshold,
        "box_roi_pool": MultiScaleRoIAlign(
            levels, config.box_pool_size, config.box_sampling_ratio, canonical_scale=canonical_scale
        ),
        "box_head": _box_head(state),
        "box_score_thresh": config.score_threshold,
        "box_nms_thresh": config.nms_threshold,
        "box_detections_per_img": config.max_detections,
        "bbox_reg_weights": config.box_delta_weights,
    }
    if "roi_heads.mask_predictor.mask_fcn_logits.weight" not in state:
        return FasterRCNN(backbone, **arguments)
    pool = MultiScaleRoIAlign(
        levels, config.mask_pool_size, config.mask_sampling_ratio, canonical_scale=canonical_scale
    )
    head = MaskRCNNHeads(1, [1] * len(indices(state, r"roi_heads\.mask_head\.(\d+)")), 1, nn.BatchNorm2d)
    return MaskRCNN(backbone, mask_roi_pool=pool, mask_head=head, **arguments)


def _canonical_scale(config: ModelConfig, backbone: BackboneWithFPN) -> float:
    """The box side from which P4 is read, which is all that torchvision lets one choose of `roi_level_bounds`."""
    bounds = config.roi_level_bounds
    if not bounds:
        return 224
    if not np.allclose(bounds, [bounds[0] * 2**level for level in range(len(bounds))]):
        raise CheckpointError("torchvision's Mask R-CNN needs roi_level_bounds that double from level to level.")
    finest = int(next(iter(backbone.body.return_layers)).removeprefix("layer")) + 1
    return round(bounds[0] * 2 ** (3 - finest), 2)  # our bounds include the epsilon that torchvision adds by itself


def _backbone(state: State) -> BackboneWithFPN:
    depths = [len(indices(state, rf"backbone\.body\.layer{stage}\.(\d+)")) for stage in (1, 2, 3, 4)]
    is_bottleneck = "backbone.body.layer1.0.conv3.weight" in state
    body = resnet.ResNet(Bottleneck if is_bottleneck else BasicBlock, depths)
    for name, block in body.named_modules():
        if isinstance(block, BasicBlock | Bottleneck):
            projects = f"backbone.body.{name}.downsample.0.weight" in state
            block.downsample = nn.Sequential(nn.Conv2d(1, 1, 1, block.stride), nn.BatchNorm2d(1)) if projects else None
    levels = len(indices(state, r"backbone\.fpn\.inner_blocks\.(\d+)"))
    stages = [stage for stage, depth in enumerate(depths, 1) if depth][-levels:]
    returned = {f"layer{stage}": str(level) for level, stage in enumerate(stages)}
    return BackboneWithFPN(body, returned, [1] * levels, 1, norm_layer=nn.BatchNorm2d)


def _box_head(state: State) -> nn.Module:
    if "roi_heads.box_head.fc6.weight" in state:
        return TwoMLPHead(1, 1)
    convs = indices(state, r"roi_heads\.box_head\.(\d+)\.0\.weight")
    linears = indices(state, r"roi_heads\.box_head\.(\d+)\.weight")
    return FastRCNNConvFCHead((1, 1, 1), [1] * len(convs), [1] * len(linears), nn.BatchNorm2d)


def _fit_layers(model: nn.Module, state: State, eps: float) -> None:
    """Replace every layer by one with the shapes that `state` has for it, and drop the norms that it lacks."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            scale = state.get(f"{name}.weight")
            model.set_submodule(name, nn.Identity() if scale is None else FrozenBatchNorm2d(len(scale), eps))
        elif isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            with torch.device("meta"):
                model.set_submodule(name, _fitted(layer, name, state))


def _fitted(layer: nn.Conv2d | nn.ConvTranspose2d | nn.Linear, name: str, state: State) -> nn.Module:
    rows, columns, *kernel = state[f"{name}.weight"].shape
    bias = f"{name}.bias" in state
    if isinstance(layer, nn.Linear):
        return nn.Linear(columns, rows, bias)
    if isinstance(layer, nn.ConvTranspose2d):
        return nn.ConvTranspose2d(rows, columns, 2, 2, bias=bias)
    inputs = len(state[name.replace(".conv2", ".conv1") + ".weight"]) if name.endswith(".conv2") else columns
    return nn.Conv2d(inputs, rows, kernel[0], layer.stride[0], kernel[0] // 2, groups=inputs // columns, bias=bias)
