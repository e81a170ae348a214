"""What a back end provides, and the one place where an operator finds its template."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import Field, dataclass
from typing import Any, ClassVar, Protocol

from tvm import tirx

from tvm_mrcnn.ops.compute import Compute
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.targets import Target


class Knobs(Protocol):
    """A frozen dataclass of plain values. Tuning logs hold its class's name and its fields."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


Space = dict[type, dict[str, list[Any]]]  # for each class of knobs, the values worth trying for each knob


@dataclass(frozen=True)
class Template:
    """How one kind of operator runs. Each function takes the operator first and the target last."""

    build: Callable[[Any, Any, Target], Kernel]  # raises ValueError for knobs that do not fit
    default_knobs: Callable[[Any, int, Target], Knobs | None] = lambda op, rows, target: None  # for the usual rows
    candidates: Callable[[Any, Target], Space] = lambda op, target: {}
    suits: Callable[[Target], bool] = lambda target: True  # a fused operator may need more than its parts do


class Backend(Protocol):
    """A package beside this file, named after TVM's kind of target."""

    TEMPLATES: Mapping[type, Template]  # by the operator's class
    PASS_CONFIG: Mapping[str, Any]

    def build_plain(self, compute: Compute, target: Target) -> tirx.PrimFunc:
        """The kernel for a compute that has no template."""

    def lowering(self) -> AbstractContextManager[str]:
        """The context to build in. It gives the name of the TIR pipeline."""


@dataclass(frozen=True)
class Templates:
    """A back end's templates, by operator."""

    backend: Backend

    def default_knobs(self, op: object, rows: int, target: Target) -> Any:
        return self._of(op, target).default_knobs(op, rows, target)

    def candidates(self, op: object, target: Target) -> Space:
        return self._of(op, target).candidates(op, target)

    def build(self, op: object, knobs: Knobs | None, target: Target) -> Kernel:
        return self._of(op, target).build(op, knobs, target)

    def build_plain(self, compute: Compute, target: Target) -> tirx.PrimFunc:
        return self.backend.build_plain(compute, target)

    def serves(self, kind: type, target: Target) -> bool:
        return kind in self.backend.TEMPLATES and self.backend.TEMPLATES[kind].suits(target)

    def _of(self, op: object, target: Target) -> Template:
        if not self.serves(type(op), target):
            raise NotImplementedError(f"no {target.device} template for {op}")
        return self.backend.TEMPLATES[type(op)]
