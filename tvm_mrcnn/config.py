"""The settings of a Mask R-CNN: everything that changes its result and that its weights' shapes cannot tell."""

import dataclasses
import json
import reprlib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tvm_mrcnn.errors import InputError, nearest_names


@dataclass(frozen=True)
class ModelConfig:
    """Plain settings, each of which `--set KEY=VALUE` can override. docs/settings.md lists them."""

    # --- The image ---
    min_size: int = 800
    max_size: int = 1333
    scale: float = 0.0  # a fixed factor in place of min_size, max_size and resize_rule; 0 uses those
    # round: a side becomes floor(side * scale + 0.5).  round_then_fit, floor_then_fit: the sides, rounded so,
    # take the place of min_size and max_size in resize_rule.
    scale_rule: Literal["round", "round_then_fit", "floor_then_fit"] = "round"
    pixel_type: Literal["uint8", "uint16", "float32"] = "uint8"
    # How files are decoded: as OpenCV does with that flag, or (auto) by the model's channel count.
    color_type: Literal["auto", "color", "grayscale", "unchanged"] = "auto"
    exif_orientation: bool = True  # a file is turned upright as its EXIF tag says
    # With s = min(min_size / short, max_size / long), a side becomes
    #   floor: floor(side * s)      round: floor(side * s + 0.5)
    #   short_side: the short side is min_size, or the rounded size at which the long one is max_size; long is floored
    #   two_step: scaled to min_size, then again if the long side exceeds max_size; floor(side + 0.5)
    resize_rule: Literal["floor", "round", "short_side", "two_step"] = "floor"
    # float: bilinear in float32.  antialiased: Pillow's bilinear on uint8.  fixed_point: OpenCV's on uint8.
    interpolation: Literal["float", "antialiased", "fixed_point"] = "float"
    # The network reads (pixel / pixel_range - pixel_mean) / pixel_std, all in its own channel order.
    channel_order: Literal["rgb", "bgr"] = "rgb"
    pixel_range: float = 255.0
    pixel_mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    pixel_std: tuple[float, ...] = (0.229, 0.224, 0.225)
    size_divisor: int = 32
    square_input: bool = False  # the model reads one square of size_divisor, so no resized image may be larger

    # --- The backbone ---
    bn_eps: float = 1e-5
    stride_in_1x1: bool = False
    deform_modulated: bool = True  # DCNv2 rather than v1, wherever a convolution has an offset branch
    stage_strides: tuple[int, ...] = (1, 2, 2, 2)  # of a ResNet's stages
    stage_dilations: tuple[int, ...] = (1, 1, 1, 1)
    average_shortcuts: bool = False  # a shortcut averages over its stride before its convolution, as in ResNet-D
    layer_norm_eps: float = 1e-6  # within a Swin, ConvNeXt or ViT
    vit_heads: int = 12
    vit_windows: tuple[int, ...] = ()  # the side of each block's windows; 0 attends to the whole map

    # --- Norms that cannot be folded, wherever one follows a convolution ---
    norm: Literal["group", "layer"] = "group"  # layer: over the channels of one pixel
    norm_groups: int = 32
    norm_eps: float = 1e-5

    # --- Proposals ---
    anchor_sizes: tuple[tuple[float, ...], ...] = ((32.0,), (64.0,), (128.0,), (256.0,), (512.0,))  # per level
    aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)  # height over width
    # fixed: the level's stride.  fitted: padded size // grid size, per axis, which is not always a power of two.
    anchor_step: Literal["fixed", "fitted"] = "fitted"
    rpn_pre_nms_top_n: int = 1000  # per level
    rpn_level_post_nms_top_n: int = 0  # per level; 0 sets no limit
    rpn_post_nms_top_n: int = 1000  # over all levels
    rpn_nms_threshold: float = 0.7
    rpn_score_threshold: float = 0.0  # proposals whose objectness probability reaches this stay
    rpn_min_size: float = 1e-3
    rpn_min_size_strict: bool = False  # a side must exceed rpn_min_size, not only reach it
    rpn_delta_weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)  # dx, dy, dw and dh are divided by these

    # --- Box conventions ---
    # x2 and y2 name the last pixel inside, so a width is x2 - x1 + 1, and NMS also suppresses at IoU == threshold.
    inclusive_boxes: bool = False
    clamp_shrinking: bool = False  # dw and dh are clamped from below as well as from above

    # --- RoI pooling ---
    roi_level_bounds: tuple[float, ...] = (112.0, 224.0, 448.0)  # sqrt(area) from which an RoI reads P3, P4, P5
    box_pool_size: int = 7
    box_sampling_ratio: int = 2  # samples per bin and axis; 0 takes ceil(bin size)
    box_pool_aligned: bool = False
    box_pool_gamma: float = 0.1  # scales the offsets of deformable pooling
    mask_pool_size: int = 14
    mask_sampling_ratio: int = 2
    mask_pool_aligned: bool = False
    mask_pool_gamma: float = 0.1

    # --- Detections ---
    box_delta_weights: tuple[float, ...] = (10.0, 10.0, 5.0, 5.0)
    cascade_delta_weights: tuple[tuple[float, ...], ...] = ()  # the same for each later stage of a cascade
    cascade_scores: Literal["logits", "probabilities"] = "logits"  # what is averaged over its stages
    box_min_size: float = 1e-2  # a box with a shorter side is dropped before NMS; 0 drops none
    score_threshold: float = 0.05
    nms_threshold: float = 0.5
    class_agnostic_nms: bool = False  # boxes suppress those of other classes too
    # Soft-NMS multiplies a score by 0 (naive) or 1 - IoU (linear) from nms_threshold on, or by exp(-IoU^2 / sigma).
    soft_nms: Literal["off", "naive", "linear", "gaussian"] = "off"
    soft_nms_sigma: float = 0.5
    soft_nms_min_score: float = 1e-3  # a box whose score falls below this is dropped
    max_detections: int = 100
    keep_ties: bool = False  # detections that equal the last kept score stay, beyond max_detections
    clip_output: bool = False  # boxes are clipped again in the original picture, and empty ones dropped
    first_class_id: int = 1  # the label of the first class that is not background

    # --- Masks ---
    # padded: the map gets a ring of zeros, is resized to the whole-pixel box, and kept where > mask_threshold.
    # sampled: each pixel centre samples the map at the exact box, and is kept where >= mask_threshold.
    mask_paste: Literal["padded", "sampled"] = "padded"
    mask_threshold: float = 0.5
    cascade_masks: Literal["mean", "last"] = "mean"  # of the probabilities, where each stage has a mask head
    point_steps: int = 5  # how often PointRend doubles its coarse mask
    point_count: int = 784  # and how many cells it recomputes each time

    # --- Keypoints ---
    keypoint_pool_size: int = 14
    keypoint_sampling_ratio: int = 2
    keypoint_pool_aligned: bool = False
    keypoint_score: Literal["logit", "probability"] = "logit"  # the heatmap's peak, or its softmax over the heatmap

    def __post_init__(self) -> None:
        for name, kind in _KINDS.items():
            object.__setattr__(self, name, _converted(name, getattr(self, name), kind))
        for names, holds, wanted in _RULES:
            for name in names.split():
                if not holds(getattr(self, name)):
                    raise InputError(f"{name} must be {wanted}, not {json.dumps(getattr(self, name))[:200]}.")

    def replace(self, overrides: Mapping[str, Any]) -> "ModelConfig":
        """A copy with some fields set from JSON values."""
        known = [field.name for field in dataclasses.fields(self)]
        for name in overrides:
            if name not in known:
                raise InputError(f"There is no setting {name!r}. {nearest_names(name, known)}")
        values = dict(overrides)
        sizes = values.get("anchor_sizes")
        if isinstance(sizes, list | tuple):  # [32, 64] is short for [[32], [64]]
            values["anchor_sizes"] = [size if isinstance(size, list | tuple) else [size] for size in sizes]
        return dataclasses.replace(self, **values)


_KINDS = typing.get_type_hints(ModelConfig)


def _all_positive(values: tuple[float, ...]) -> bool:
    return len(values) > 0 and min(values) > 0


_RULES: list[tuple[str, typing.Callable[[Any], bool], str]] = [
    ("min_size max_size size_divisor box_pool_size mask_pool_size pixel_range", lambda v: v > 0, "positive"),
    ("min_size size_divisor", lambda v: v <= 2**16, "at most 65536"),
    ("box_pool_size mask_pool_size box_sampling_ratio mask_sampling_ratio scale", lambda v: v <= 256, "at most 256"),
    ("rpn_level_post_nms_top_n first_class_id", lambda v: v < 2**24, "at most 16777215"),
    ("rpn_pre_nms_top_n rpn_post_nms_top_n max_detections", lambda v: 0 < v < 2**24, "from 1 to 16777215"),
    ("scale bn_eps rpn_level_post_nms_top_n box_min_size first_class_id", lambda v: v >= 0, "zero or more"),
    (
        "rpn_nms_threshold rpn_score_threshold score_threshold nms_threshold mask_threshold soft_nms_min_score",
        lambda v: 0 <= v <= 1,
        "from 0 to 1",
    ),
    ("keypoint_pool_size point_count norm_groups norm_eps soft_nms_sigma", lambda v: v > 0, "positive"),
    ("point_steps", lambda v: 0 <= v <= 8, "from 0 to 8"),
    ("stage_strides", lambda v: set(v) <= {1, 2}, "a list of ones and twos"),
    ("stage_dilations", lambda v: all(1 <= each <= 64 for each in v), "a list of numbers from 1 to 64"),
    ("layer_norm_eps vit_heads", lambda v: v > 0, "positive"),
    ("vit_windows", lambda v: all(0 <= each <= 256 for each in v), "a list of numbers from 0 to 256"),
    ("cascade_delta_weights", lambda v: all(len(w) == 4 and min(w) > 0 for w in v), "lists of four positive numbers"),
    ("pixel_std aspect_ratios", _all_positive, "a list of positive numbers"),
    ("rpn_delta_weights box_delta_weights", lambda v: len(v) == 4 and min(v) > 0, "four positive numbers"),
    ("anchor_sizes", lambda v: len(v) > 0 and all(map(_all_positive, v)), "a list of positive sizes per level"),
    ("roi_level_bounds", lambda v: list(v) == sorted(v), "in rising order"),
]


def _converted(name: str, value: Any, kind: Any) -> Any:
    """`value` as the annotated type `kind`, or an error that says what the setting takes."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 3.4e38
    if typing.get_origin(kind) is tuple:
        if isinstance(value, list | tuple):
            return tuple(_converted(name, item, typing.get_args(kind)[0]) for item in value)
        wanted = "a list"
    elif typing.get_origin(kind) is Literal:
        if value in typing.get_args(kind):
            return value
        wanted = f"one of {', '.join(typing.get_args(kind))}"
    elif kind is bool:
        if isinstance(value, bool):
            return value
        wanted = "true or false"
    else:
        if is_number and (kind is float or (int(value) == value and abs(value) < 2**63)):
            return kind(value)
        wanted = "a whole number below 2**63" if kind is int else "a finite number within float32"
    shown = "so large a one" if isinstance(value, int) and abs(value) > 2**128 else reprlib.repr(value)
    raise InputError(f"{name} takes {wanted}, not {shown}.")
