"""MMDetection's backbones: each one's key names, and the reader of its config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.families import mmdet_transformers
from tvm_mrcnn.checkpoints.families.mmdet_sections import Reader, check_keys
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.spec.layer import count

State = Mapping[str, np.ndarray]
Pairs = list[tuple[str, str]]


@dataclass(frozen=True)
class Backbone:
    types: tuple[str, ...]  # as configs name it
    stages: Callable[[State], int]  # how many a checkpoint has; 0 if its backbone is another
    keys: Callable[[State], Pairs]
    read: Callable[[Reader, Section], None]
    prepare: Callable[[Settings, Layers], None] = lambda settings, layers: None  # with a config or without


def block_keys(state: State, source: str, canonical: str) -> Pairs:
    """Of the blocks of a ResNet stage. Where a shortcut averages first, its layers are one place further on."""
    conv = int(has_averaging_shortcuts(state))
    pairs = [
        ("conv{i}", "conv{i}"),
        ("conv{i}.conv_offset", "conv{i}.offset"),
        ("conv{i}_offset", "conv{i}.offset"),  # the older name
        ("bn{i}", "conv{i}.norm"),
        ("gn{i}", "conv{i}.norm"),
        (f"downsample.{conv}", "shortcut"),
        (f"downsample.{conv + 1}", "shortcut.norm"),
    ]
    return [(f"{source}.{{b}}.{theirs}", f"{canonical}.{{b}}.{ours}") for theirs, ours in pairs]


def has_averaging_shortcuts(state: State) -> bool:
    return any(".downsample.2." in key for key in state)


def _resnet_keys(state: State) -> Pairs:
    deep = [(f"backbone.stem.{3 * i + k}", f"stem{i}{tail}") for i in range(3) for k, tail in enumerate(("", ".norm"))]
    stem = [("backbone.conv1", "stem"), ("backbone.bn1", "stem.norm"), ("backbone.gn1", "stem.norm")]
    return [*stem, *deep, *block_keys(state, "backbone.layer{s+1}", "stage{s}")]


def _read_resnet(reader: Reader, backbone: Section) -> None:
    settings, stages = reader.settings, len(reader.settings.detector.backbone.strides)
    shapes = "depth in_channels stem_channels base_channels groups base_width out_indices num_stages strides dilations"
    others = "style dcn stage_with_dcn conv_cfg norm_cfg frozen_stages norm_eval with_cp zero_init_residual"
    check_keys(backbone, f"{shapes} {others} deep_stem avg_down")
    backbone.allow("style", "pytorch", "caffe")
    reader.convolutions(backbone, r"stem\d?|stage\d+\.\d+\.(conv\d|shortcut)", always_normed=True)
    reader.agree("stride_in_1x1", lambda: backbone.get("style") == "caffe", backbone, "style")
    settings.copy_from(backbone, stage_strides="strides", stage_dilations="dilations")

    dcn, claims, v1d = backbone.section("dcn"), Claims(backbone, reader.layers), backbone.kind() == "ResNetV1d"
    kind = dcn.allow_kind("DCN", "DCNv2", "DeformConv2dPack", "ModulatedDeformConv2dPack")
    check_keys(dcn, "deform_groups deformable_groups fallback_on_stride im2col_step")
    settings.read("deform_modulated", lambda: kind in ("DCNv2", "ModulatedDeformConv2dPack"))
    claims.depth("depth", backbone.get("depth"))
    deep = v1d or bool(backbone.get("deep_stem"))
    claims.exactly("deep_stem", deep, r"stem\d?", ["stem0", "stem1", "stem2"] if deep else ["stem"])
    if (v1d or bool(backbone.get("avg_down"))) != settings.config.average_shortcuts and not settings.is_stated(
        "average_shortcuts"
    ):
        raise claims.contradiction(
            "avg_down", not settings.config.average_shortcuts, "the checkpoint's shortcuts differ"
        )
    if backbone.get("num_stages", stages) < stages:
        raise claims.contradiction("num_stages", backbone.get("num_stages"), f"the checkpoint has {stages}")
    flags = backbone.get("stage_with_dcn", ()) if dcn else ()
    claims.deformable("stage_with_dcn", flags, first_block_optional=bool(dcn.get("fallback_on_stride")))


BACKBONES = [
    Backbone(
        ("ResNet", "ResNeXt", "ResNetV1d"),
        lambda state: max(count(state, r"backbone\.layer(\d+)\.") - 1, 0),
        _resnet_keys,
        _read_resnet,
    ),
    Backbone(
        ("SwinTransformer",),
        mmdet_transformers.swin_stages,
        mmdet_transformers.swin_keys,
        mmdet_transformers.read_swin,
        mmdet_transformers.prepare_swin,
    ),
    Backbone(
        ("ConvNeXt",),
        mmdet_transformers.convnext_stages,
        mmdet_transformers.convnext_keys,
        mmdet_transformers.read_convnext,
        mmdet_transformers.prepare_convnext,
    ),
]


def of_state(state: State) -> Backbone:
    return max(BACKBONES, key=lambda backbone: backbone.stages(state))


def read(reader: Reader, section: Section) -> None:
    kinds = {kind: backbone for backbone in BACKBONES for kind in backbone.types}
    kinds[section.allow_kind(*kinds)].read(reader, section)
