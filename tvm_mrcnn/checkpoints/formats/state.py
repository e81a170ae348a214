"""Finds the one set of weights among all that a training script saves, and takes its wrappers off."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.formats.pickles import Inert, Stored
from tvm_mrcnn.checkpoints.messages import listed
from tvm_mrcnn.errors import CheckpointError

# What DataParallel, torch.compile, FSDP and activation checkpointing put into a key, at any depth.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])|(?<=[a-z])(EMA|Ema)")
_DEEPEST_NESTING = 4


@dataclass(frozen=True)
class Checkpoint:
    """A model's weights under its family's own names, with what else the file says of it."""

    state: Mapping[str, np.ndarray]
    meta: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # which set was taken, where there was a choice


def find_checkpoint(content: Any, label: str) -> Checkpoint:
    """The weights in a container's content. `label` names the file in errors."""
    sets = dict(_weight_sets(content, (), set()))
    if not sets and any(map(_is_module, [content, *(content.values() if isinstance(content, Mapping) else ())])):
        raise CheckpointError(
            f"{label} holds a whole pickled model, whose layers are code. "
            "Save its weights with torch.save(model.state_dict(), FILE)."
        )
    if not sets:
        raise CheckpointError(f"{label} holds no Mask R-CNN: no weight's name contains 'backbone.'.{_sample(content)}")
    chosen, notes = _choose(sets, _raw_copies(content), label)
    if any(key.startswith("ema_backbone_") for key in sets[chosen]):  # mmcv's copies, under flattened names
        notes = ("Took the weights under their plain names, which the framework evaluates, not the ema_* buffers.",)
    # What averaging keeps beside the model, such as its counters, is no part of it.
    state = {key: _array(value) for key, value in sets[chosen].items() if not _AVERAGED.search(key.partition(".")[0])}
    meta = content.get("meta")
    return Checkpoint(state, meta if isinstance(meta, Mapping) else {}, notes)


def _weight_sets(node: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every set of a detector's weights under `node`, named by where it is."""
    if not isinstance(node, Mapping) or id(node) in seen or len(path) > _DEEPEST_NESTING:
        return
    seen.add(id(node))
    arrays = _unwrapped({key: value for key, value in node.items() if isinstance(key, str) and _is_array(value)})
    prefixes = {match[1] for key in arrays if (match := re.match(r"((?:[^.]+\.)*?)backbone\.", key))}
    for prefix in sorted(prefixes):
        # A key outside every prefix stays, so that it is reported rather than skipped.
        others = tuple(other for other in prefixes if not prefix.startswith(other))
        own = {key: value for key, value in arrays.items() if key.startswith(prefix) and not key.startswith(others)}
        strays = {key: value for key, value in arrays.items() if not key.startswith(tuple(prefixes))}
        name = ".".join((*path, prefix)).strip(".")
        yield name, strays | {key.removeprefix(prefix): value for key, value in own.items()}
    for key, value in node.items():
        if not str(key).startswith("optim"):  # an optimiser can keep its moments under the weights' names
            yield from _weight_sets(value, (*path, str(key)), seen)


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


def _choose(sets: dict[str, dict[str, Any]], raw_copies: tuple[str, ...], label: str) -> tuple[str, tuple[str, ...]]:
    """The name of the set that the framework evaluates with, and a sentence that says so."""
    if len(sets) == 1:
        return next(iter(sets)), ()
    raw = [name for name in sets if name.partition(".")[0] in raw_copies]
    averaged = [name for name in sets if name not in raw and _AVERAGED.search(name)]
    plain = [name for name in sets if name not in raw + averaged]
    if len(plain) != 1 or len(averaged) > 1:
        raise CheckpointError(
            f"{label} holds several models ({listed(name or 'the top level' for name in sets)}). "
            "Save the state_dict() of the one to compile alone."
        )
    first = repr(plain[0]) if plain[0] else "the top level"
    if raw:
        return plain[0], (f"Took the averaged (EMA) weights in {first}; {raw[0]!r} holds the raw ones.",)
    if averaged[0] == "ema_state":
        return plain[0], (f"Took the weights in {first}, which Detectron2 evaluates, not the EMA in 'ema_state'.",)
    if any(not key.endswith("num_batches_tracked") for key in sets[plain[0]].keys() - sets[averaged[0]].keys()):
        return plain[0], (f"Took the raw weights in {first}: the EMA in {averaged[0]!r} is not a whole model.",)
    return averaged[0], (f"Took the averaged (EMA) weights in {averaged[0]!r}, not the raw ones in {first}.",)


def _is_module(value: Any) -> bool:
    return isinstance(value, Inert) and isinstance(value.state, dict) and "_modules" in value.state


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
        return f" It holds {listed(map(str, content), most=6)}."
    return ""
