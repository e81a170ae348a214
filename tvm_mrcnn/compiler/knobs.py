"""The knobs that an operator can be given, and reading them back from a log."""

import dataclasses
from typing import Any

from tvm_mrcnn.compiler.logs import Encoded, Measurement
from tvm_mrcnn.schedules import backend_for
from tvm_mrcnn.targets import Target

Space = dict[type, dict[str, list[Any]]]  # for each template's class of knobs, the values of each knob


def space_of(op: object, default: Any, target: Target) -> Space:
    """A back end's candidates, widened to hold the default."""
    offered = backend_for(target).candidates(op, target)
    space = {kind: {name: list(values) for name, values in knobs.items()} for kind, knobs in offered.items()}
    for name, value in dataclasses.asdict(default).items():
        values = space.setdefault(type(default), {}).setdefault(name, [])
        if value not in values:
            values.append(value)
    return space


def knobs_of(record: Measurement, default: Any, space: Space) -> Any:
    """Raises ValueError if a record is not about this default and this space."""
    if _decoded(record.default, space) != default:
        raise ValueError("the default that it was measured against has changed")
    knobs = _decoded(record.knobs, space)
    for field in dataclasses.fields(knobs):
        value = getattr(knobs, field.name)
        allowed = [*space[type(knobs)].get(field.name, ()), field.default]
        if not any(value == option and type(value) is type(option) for option in allowed):
            raise ValueError(f"{field.name} cannot be {value!r}")
    return knobs


def _decoded(encoded: Encoded, space: Space) -> Any:
    fields = dict(encoded)
    name = fields.pop("type", None)
    for kind in space:
        if kind.__name__ == name:
            try:
                return kind(**fields)
            except TypeError:
                raise ValueError(f"{name} has other knobs now") from None
    raise ValueError(f"no template takes {name!r}")
