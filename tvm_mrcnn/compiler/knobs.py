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


class Superseded(ValueError):
    """A record is from before its template gained the knobs that make today's default faster. That needs no notice."""


def knobs_of(record: Measurement, default: Any, space: Space, comparable: bool = False) -> Any:
    """Raises ValueError if a record is not about this default and this space.

    A record from before a template gained knobs may have been measured against an older default. It still serves,
    unless today's default uses those knobs, or the record's time must be `comparable` with new ones.
    """
    measured_against = _decoded(record.default, space)
    if measured_against != default:
        if all(field.name in record.default for field in dataclasses.fields(measured_against)):
            raise ValueError("the default that it was measured against has changed")
        gained = [field for field in dataclasses.fields(default) if field.name not in record.default]
        if comparable or any(getattr(default, field.name) != field.default for field in gained):
            raise Superseded("the default is faster now")
    return _checked(record, space)


def _checked(record: Measurement, space: Space) -> Any:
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
