"""Swin and ConvNeXt, as MMDetection and MMPreTrain have them, and as their authors' forks of MMDetection 2 do."""

from collections.abc import Mapping

import numpy as np

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.families.mmdet_sections import Reader, check_keys
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.spec.layer import count

State = Mapping[str, np.ndarray]
_TRAINING = "drop_rate attn_drop_rate drop_path_rate frozen_stages with_cp use_checkpoint"


def swin_stages(state: State) -> int:
    return count(state, r"backbone\.(?:stages|layers)\.(\d+)\.blocks\.\d+\.attn\.")


def swin_keys(state: State) -> list[tuple[str, str]]:
    original = any(key.startswith("backbone.layers.") for key in state)
    embed, stage, attention, fc1, fc2 = (
        ("proj", "layers.{s}", "attn", "mlp.fc1", "mlp.fc2")
        if original
        else ("projection", "stages.{s}", "attn.w_msa", "ffn.layers.0.0", "ffn.layers.1")
    )
    block = {"norm1": "norm1", "norm2": "norm2", fc1: "fc1", fc2: "fc2"}
    block |= {f"{attention}.qkv": "qkv", f"{attention}.proj": "proj"}
    block[f"{attention}.relative_position_bias_table"] = "offsets.array"
    pairs = [
        (f"patch_embed.{embed}", "swin.embed"),
        ("patch_embed.norm", "swin.embed_norm"),
        *((f"{stage}.blocks.{{b}}.{theirs}", f"swin{{s}}.{{b}}.{ours}") for theirs, ours in block.items()),
        (f"{stage}.downsample.norm", "swin{s}.merge_norm"),
        (f"{stage}.downsample.reduction", "swin{s}.merge"),
        ("norm{s}", "swin{s}.out_norm"),
    ]
    return [(f"backbone.{theirs}", ours) for theirs, ours in pairs]


def prepare_swin(settings: Settings, layers: Layers) -> None:
    """A merge reads (channel, row, column) in MMDetection, and (column, row, channel) in the original."""
    original = layers.origin("swin.embed").endswith(".proj")

    def reordered(array: np.ndarray) -> np.ndarray:
        if not array.size or not array.ndim or array.shape[-1] % 4:  # reported later, by name
            return array
        split = array.reshape(-1, *((2, 2, array.shape[-1] // 4) if original else (array.shape[-1] // 4, 2, 2)))
        return split.transpose((0, 2, 1, 3) if original else (0, 2, 3, 1)).reshape(array.shape)

    layers.change(r"swin\d+\.merge(_norm)?", reordered)
    layers.change(r"swin\d+\.merge_norm", reordered, "bias")
    settings.assume(layer_norm_eps=1e-5)


def read_swin(reader: Reader, backbone: Section) -> None:
    shapes = "in_channels in_chans embed_dims embed_dim patch_size mlp_ratio depths num_heads window_size qkv_bias"
    others = "out_indices strides patch_norm pretrain_img_size convert_weights act_cfg norm_cfg"
    check_keys(backbone, f"{shapes} {others} {_TRAINING}", qk_scale=None, use_abs_pos_embed=False, ape=False)
    _check_depths(reader, backbone, "depths", backbone.get("depths", (2, 2, 6, 2)), "swin")
    patch, *later = reader.settings.detector.backbone.strides
    backbone.allow("strides", (patch, *[2] * len(later)), (patch, 2, 2, 2))
    _read_layers(reader, backbone, 1e-5)


def convnext_stages(state: State) -> int:
    return count(state, r"backbone\.stages\.(\d+)\.\d+\.(?:depthwise_conv|dwconv)\.")


def convnext_keys(state: State) -> list[tuple[str, str]]:
    original = any(".dwconv." in key for key in state)
    depthwise, pointwise = ("dwconv", "pwconv") if original else ("depthwise_conv", "pointwise_conv")
    block = {depthwise: "depthwise", "norm": "norm2", pointwise + "{i}": "fc{i}", "gamma": "gamma.array"}
    pairs = [
        ("downsample_layers.0.0", "convnext0.down"),
        ("downsample_layers.0.1", "convnext0.down_norm"),
        ("downsample_layers.{s}.0", "convnext{s}.down_norm"),
        ("downsample_layers.{s}.1", "convnext{s}.down"),
        *((f"stages.{{s}}.{{b}}.{theirs}", f"convnext{{s}}.{{b}}.{ours}") for theirs, ours in block.items()),
        ("norm{s}", "convnext{s}.out_norm"),
    ]
    return [(f"backbone.{theirs}", ours) for theirs, ours in pairs]


def prepare_convnext(settings: Settings, layers: Layers) -> None:
    """Without `linear_pw_conv`, the linear layers are 1x1 convolutions."""
    layers.change(r"convnext.*\.fc\d", lambda weight: weight[:, :, 0, 0] if weight.shape[2:] == (1, 1) else weight)


def read_convnext(reader: Reader, backbone: Section) -> None:
    shapes = "arch in_channels in_chans depths dims stem_patch_size linear_pw_conv layer_scale_init_value"
    check_keys(backbone, f"{shapes} out_indices gap_before_final_norm act_cfg norm_cfg {_TRAINING}", use_grn=False)
    original = reader.layers.origin("convnext0.0.depthwise").endswith(".dwconv")
    backbone.allow("gap_before_final_norm", False, default=not original)
    key = "arch.depths" if isinstance(backbone.get("arch"), dict) else "depths"
    if (depths := backbone.get(key)) is not None:
        _check_depths(reader, backbone, key, depths, "convnext")
    elif not reader.layers.shapes.has("convnext"):
        raise Claims(backbone, reader.layers).contradiction("type", "ConvNeXt", "the checkpoint's backbone is another")
    _read_layers(reader, backbone, 1e-6)


def _check_depths(reader: Reader, backbone: Section, key: str, depths: object, name: str) -> None:
    if not isinstance(depths, list | tuple) or not all(isinstance(depth, int) and depth < 1000 for depth in depths):
        raise backbone.refusal(key, f"it must give each stage's number of blocks, not {depths!r}")
    blocks = (f"{name}{stage}.{block}.fc1" for stage, depth in enumerate(depths) for block in range(depth))
    Claims(backbone, reader.layers).exactly(key, depths, rf"{name}\d+\.\d+\.fc1", blocks)


def _read_layers(reader: Reader, backbone: Section, eps: float) -> None:
    """`eps` is that of the default `norm_cfg`. One that is given without it has PyTorch's."""
    activation, norm = backbone.section("act_cfg"), backbone.section("norm_cfg")
    activation.allow_kind("GELU")
    check_keys(activation, "", approximate="none")
    norm.allow_kind("LN", "LN2d", "LayerNorm", "LayerNorm2d")
    check_keys(norm, "eps requires_grad")
    reader.settings.read("layer_norm_eps", lambda: norm.get("eps", 1e-5) if norm else eps)
