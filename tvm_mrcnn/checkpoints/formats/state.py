"""Finds the one set of weights among all that a training script saves, and takes its wrappers off."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.formats import name_lists
from tvm_mrcnn.checkpoints.formats.pickles import Inert, Stored
from tvm_mrcnn.checkpoints.messages import listed
from tvm_mrcnn.errors import CheckpointError

# What DataParallel, torch.compile, FSDP and activation checkpointing put into a key, at any depth.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])|(?<=[a-z])(EMA|Ema)")
_DEEPEST_NESTING = 4
_MOST_SETS = 64
# A profiler's counters, at any depth, and what a training script keeps beside the detector's own parts.
_NOT_FOR_DETECTING = re.compile(
    r"(.*\.)?(total_ops|total_params|__flops__|__params__)"
    r"|(\w*_)?(criterion|criteria|loss|losses|metrics?|class_weights?|pos_weight)(_\w*)?(\..*)?"
)
# Where training scripts keep their arguments.
_ARGUMENTS = ("hyper_parameters", "hparams", "datamodule_hyper_parameters", "meta", "metadata", "args", "config", "cfg")


@dataclass(frozen=True)
class Checkpoint:
    """A model's weights under its family's own names, with what else the file says of it."""

    state: Mapping[str, np.ndarray]
    meta: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # which set was taken, and what was left out
    warnings: tuple[str, ...] = ()
    class_names: Mapping[str, Any] = field(default_factory=dict)  # what may be names, by where it is


@dataclass(frozen=True)
class _Set:
    weights: dict[str, Any]
    beside: list[str]  # the keys of the same state dict that belong to no detector


def find_checkpoint(
    content: Any, label: str, key: str | None = None, metadata: Mapping[str, str] | None = None
) -> Checkpoint:
    """The weights in a container's content. `label` names the file in errors, and `key` chooses among several sets."""
    sets = dict(_weight_sets(content, (), set()))
    if not sets and any(map(_is_module, [content, *(value for _, value in _items(content))])):
        raise CheckpointError(
            f"{label} holds a whole pickled model, whose layers are code. If you trust the file, compile it in Python, "
            "where its classes can be imported: model = torch.load(FILE, map_location='cpu', weights_only=False)"
            f"{_way_to_module(content)}; tvm_mrcnn.compile_model(model.eval()). That keeps its anchors and sizes, "
            "which model.state_dict() does not record."
        )
    if not sets:
        raise CheckpointError(f"{label} holds no Mask R-CNN: no weight's name contains 'backbone.'.{_sample(content)}")
    top = content if isinstance(content, Mapping) else {}
    if key is not None and key in top:  # one state dict can be saved under two names, and was found under the first
        sets |= _weight_sets(top[key], (key,), set())
    chosen, notes = _choose(sets, _raw_copies(top), label) if key is None else (_named(sets, key, label), ())
    weights = sets[chosen].weights
    if any(name.startswith("ema_backbone_") for name in weights):  # mmcv's copies, under flattened names
        notes = ("Took the weights under their plain names, which the framework evaluates, not the ema_* buffers.",)
    # What averaging keeps beside the model, such as its counters, is no part of it.
    state = {name: _array(value) for name, value in weights.items() if not (_is_idle(name) or _is_average(name))}
    beside = [name for name in sets[chosen].beside if not _is_average(name)]
    doubtful = {name for name in beside if not (_is_idle(name) or name[name.find("backbone.") :] in weights)}
    idle = [*filter(_is_idle, weights), *(name for name in beside if name not in doubtful)]
    notes += (f"Left out what detecting does not use: {listed(idle, most=4)}.",) * bool(idle)
    doubt = (
        f"Left out the weights outside the detector {chosen!r}: {listed(doubtful, most=4)}. If they change the image "
        "or the detections, the artifact's results will differ."
    )
    meta = top.get("meta")
    names = _class_names(content, metadata or {})
    return Checkpoint(state, meta if isinstance(meta, Mapping) else {}, notes, (doubt,) * bool(doubtful), names)


def _items(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return list(node.items())
    return list(enumerate(node[:_MOST_SETS])) if isinstance(node, list | tuple) else []


def _weight_sets(node: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, _Set]]:
    """Every set of a detector's weights under `node`, named by where it is."""
    if not isinstance(node, Mapping | list | tuple) or id(node) in seen or len(path) > _DEEPEST_NESTING:
        return
    seen.add(id(node))
    items = [(key, value) for key, value in _items(node) if isinstance(key, str | int)]
    arrays = _unwrapped({key: value for key, value in items if isinstance(key, str) and _is_array(value)})
    prefixes = sorted({f".{key}".partition(".backbone.")[0] for key in arrays if ".backbone." in f".{key}"})
    prefixes = [f"{prefix}."[1:] for prefix in prefixes[:_MOST_SETS]]
    prefixes = prefixes or [""] * any(map(_is_head, arrays))  # heads alone, for a backbone that is given
    own = {prefix: _own(arrays, prefix, prefixes) for prefix in prefixes}
    # A wrapper can hold the backbone a second time, which is no model.
    whole = [prefix for prefix in prefixes if any(map(_is_head, own[prefix]))] or prefixes
    taken = {prefix + key for prefix in whole for key in own[prefix]}
    beside = [key for key in arrays if key not in taken]
    for prefix in whole:
        yield ".".join((*path, prefix)).strip("."), _Set(own[prefix], beside)
    for key, value in items:
        if not str(key).startswith("optim"):  # an optimiser can keep its moments under the weights' names
            yield from _weight_sets(value, (*path, str(key)), seen)


def _own(arrays: dict[str, Any], prefix: str, prefixes: list[str]) -> dict[str, Any]:
    others = tuple(other for other in prefixes if not prefix.startswith(other))
    own = (key for key in arrays if key.startswith(prefix) and not key.startswith(others))
    return {key.removeprefix(prefix): arrays[key] for key in own}


def _is_head(key: str) -> bool:
    return key.startswith(("rpn", "roi_head", "proposal_generator"))


def _is_average(key: str) -> bool:
    return bool(_AVERAGED.search(key.partition(".")[0]))


def _is_idle(key: str) -> bool:
    return bool(_NOT_FOR_DETECTING.fullmatch(key[:300]))


def _class_names(content: Any, metadata: Mapping[str, str]) -> dict[str, Any]:
    holders = {"": content} if isinstance(content, Mapping) else {f"{i}.": item for i, item in _items(content)}
    for path, holder in list(holders.items()):
        holders |= {f"{path}{key}.": _attributes(holder).get(key) for key in _ARGUMENTS}
    found = {}
    for key in name_lists.KEYS:
        for path, holder in holders.items():
            value = _attributes(holder).get(key)
            value = value.read().tolist() if isinstance(value, Stored) else value
            if value is not None:
                found[f"the checkpoint's {path}{key}"] = value
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            found[f"the file's metadata {key}"] = json.loads(metadata[key])
    return found


def _attributes(value: Any) -> Mapping[Any, Any]:
    """Of a dict, or of an object such as argparse's Namespace."""
    if isinstance(value, Inert) and not value and isinstance(value.state, dict):
        return value.state
    return value if isinstance(value, Mapping) else {}


def _unwrapped(arrays: dict[str, Any]) -> dict[str, Any]:
    origins: dict[str, str] = {}
    for key in arrays:
        bare = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
        if origins.setdefault(bare, key) != key:
            raise CheckpointError(f"{origins[bare]} and {key} name the same weight. Save one set of weights alone.")
    return {bare: arrays[key] for bare, key in origins.items()}


def _raw_copies(content: Mapping[Any, Any]) -> tuple[str, ...]:
    """Where the raw weights are if `state_dict` holds the averaged ones, as Lightning and mmengine have it."""
    ema = content.get("ema_state_dict")
    by_mmengine = isinstance(ema, Mapping) and "state_dict" in content and ("steps" in ema or "meta" in content)
    return ("current_model_state", "ema_state_dict") if by_mmengine else ("current_model_state",)


def _named(sets: dict[str, _Set], key: str, label: str) -> str:
    within = [name for name in sets if f"{name}.".startswith(f"{key}.") or name.endswith(f".{key}")]
    if key not in sets and len(within) != 1:
        raise CheckpointError(f"--weights-key {key} names no single model in {label}. It has {_choices(sets)}.")
    return key if key in sets else within[0]


def _choices(sets: dict[str, _Set]) -> str:
    return listed(name or "'' for the top level" for name in sets)


def _choose(sets: dict[str, _Set], raw_copies: tuple[str, ...], label: str) -> tuple[str, tuple[str, ...]]:
    """The name of the set that the framework evaluates with, and a sentence that says so."""
    if len(sets) == 1:
        return next(iter(sets)), ()
    raw = [name for name in sets if name.partition(".")[0] in raw_copies]
    averaged = [name for name in sets if name not in raw and _AVERAGED.search(name)]
    plain = [name for name in sets if name not in raw + averaged]
    if len(plain) != 1 or len(averaged) > 1:
        raise CheckpointError(f"{label} holds several models ({_choices(sets)}). Choose one with --weights-key NAME.")
    first = repr(plain[0]) if plain[0] else "the top level"
    if raw:
        return plain[0], (f"Took the averaged (EMA) weights in {first}; {raw[0]!r} holds the raw ones.",)
    if averaged[0] == "ema_state":
        return plain[0], (f"Took the weights in {first}, which Detectron2 evaluates, not the EMA in 'ema_state'.",)
    lacking = sets[plain[0]].weights.keys() - sets[averaged[0]].weights.keys()
    if any(not key.endswith("num_batches_tracked") and not _is_idle(key) for key in lacking):
        return plain[0], (f"Took the raw weights in {first}: the EMA in {averaged[0]!r} is not a whole model.",)
    return averaged[0], (f"Took the averaged (EMA) weights in {averaged[0]!r}, not the raw ones in {first}.",)


def _is_module(value: Any) -> bool:
    return isinstance(value, Inert) and isinstance(value.state, dict) and "_modules" in value.state


def _way_to_module(content: Any) -> str:
    return next((f"[{key!r}]" for key, value in _items(content) if _is_module(value)), "")


def _is_array(value: Any) -> bool:
    return isinstance(value, Stored) or (hasattr(value, "__array__") and not isinstance(value, type))


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Stored):
        return value.read()
    if hasattr(value, "detach"):  # a live tensor: on any device, and perhaps of a type that NumPy lacks
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    return np.array(value)


def _sample(content: Any) -> str:
    if isinstance(content, Mapping) and "blobs" in content:
        return " It looks like a Caffe2 Detectron model: load and save it with its PyTorch framework first."
    if isinstance(content, Mapping) and content:
        return f" It holds {listed((str(key)[:100] for key in content), most=6)}."
    return ""
