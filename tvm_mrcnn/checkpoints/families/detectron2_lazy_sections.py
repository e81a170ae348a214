"""What the readers of a LazyConfig's parts share. Every argument is read, known to be harmless, or refused."""

import re
from typing import Any

from tvm_mrcnn.checkpoints.configs.values import PARTIAL, TARGET, Section, UnreadableError
from tvm_mrcnn.checkpoints.families.detectron2_heads import BATCH_NORMS
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings

_TRAINING_KEY = re.compile(
    r"\w*(loss|matcher|fraction)\w*|batch_size_per_image|smooth_l1_beta|proposal_append_gt|train_on_pred_boxes"
    r"|anchor_boundary_thresh|vis_period|freeze_at|drop_path_rate|use_act_checkpoint|rel_pos_zero_init"
)
_BATCH_NORM_CLASSES = ("BatchNorm2d", "SyncBatchNorm", "NaiveSyncBatchNorm", "FrozenBatchNorm2d")
_UNFOLDED = {"GN": ("group", 1e-5), "LN": ("layer", 1e-6)}


def call(parent: Section, key: str, kinds: str, free: str, **fixed: Any) -> Section:
    """The call under `key`, of one of `kinds`. Its arguments in `fixed` can have only the value given."""
    section = parent.section(key)
    if not section:
        raise parent.refusal(key, f"it must be {' or '.join(kinds.split())}")
    return checked(section, kinds, free, **fixed)


def checked(section: Section, kinds: str, free: str, **fixed: Any) -> Section:
    section.allow_kind(*kinds.split(), key=TARGET)
    for name, value in fixed.items():
        section.allow(name, value)
    for name in section.names():
        if name not in (TARGET, PARTIAL, *free.split(), *fixed) and not _TRAINING_KEY.fullmatch(name):
            raise section.refusal(name, "its effect on the result is not reproduced")
    return section


def callable_at(parent: Section, key: str) -> tuple[str | None, Section]:
    """The name of a class, or a text that stands for one, and the arguments that come with it."""
    try:
        value = parent.get(key)
    except UnreadableError:  # a class by itself, or else this raises again
        value = parent.kind(key)
    if isinstance(value, dict):
        return parent.section(key).kind(TARGET), parent.section(key)
    return None if value is None else str(value).rpartition(".")[2], Section({}, parent.file)


def transform_weights(parent: Section) -> Any:
    return call(parent, "box2box_transform", "Box2BoxTransform", "weights").get("weights")


def read_norm(settings: Settings, layers: Layers, parent: Section, key: str, pattern: str) -> None:
    """For the norms after the convolutions whose canonical names begin with `pattern`."""
    try:
        kind, arguments = callable_at(parent, key)
    except UnreadableError:  # a saved config has lost its lambdas. A BatchNorm still shows by its statistics
        return
    if kind in _UNFOLDED:
        if (
            settings.is_stated("norm")
            and "norm" not in settings.overrides
            and settings.config.norm != _UNFOLDED[kind][0]
        ):
            raise parent.refusal(key, "GroupNorm and LayerNorm cannot both follow convolutions")
        layers.keep_norms(pattern)
        settings.read("norm", lambda: _UNFOLDED[kind][0])
        settings.read("norm_eps", lambda: _UNFOLDED[kind][1])
    elif kind and kind not in (*BATCH_NORMS, *_BATCH_NORM_CLASSES):
        raise parent.refusal(key, f"it is {kind}, and the norms are BatchNorm, 'GN' and 'LN'")
    elif arguments:
        checked(arguments, " ".join(_BATCH_NORM_CLASSES), "stats_mode momentum", eps=1e-5)
