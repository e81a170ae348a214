"""What there is to tune: the distinct kernels of a model, with the sizes that it calls them at."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from tvm_mrcnn.compiler import logs
from tvm_mrcnn.compiler.dispatch import Dispatcher
from tvm_mrcnn.graph.builder import Program
from tvm_mrcnn.importers.arrays import ArrayGraph
from tvm_mrcnn.model import detector
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, round_up
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.quantization.policy import without_photos
from tvm_mrcnn.schedules import backend_for
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.targets import Target
from tvm_mrcnn.tuning.samples import Recipe
from tvm_mrcnn.tuning.stopwatch import Case

# A convolution's images, height and width. A pooling's RoIs and images, then each level's height and width.
Sizes = tuple[int, ...]
_QUICK_ROWS = 12_000
_INT16_TOLERANCE = 1e-2  # of the largest output: two ways to round Winograd's patches differ by some 2e-3


@dataclass(frozen=True)
class Task:
    name: str
    op: Conv | RoiPool
    rows: int  # of the output that the kernel is chosen for
    default: Any
    calls: tuple[tuple[Sizes, int], ...]  # each size, and how often it is called per picture

    @property
    def key(self) -> tuple[str, int]:
        return logs.canonical(logs.encode_op(self.op)), self.rows

    @property
    def weight(self) -> float:
        """How many calls of `rows` rows the calls add up to."""
        return sum(count * output_rows(self.op, sizes) for sizes, count in self.calls) / self.rows

    @property
    def work(self) -> float:
        """A rough cost per picture, in multiply-adds, for as long as there is no measurement."""
        op = self.op
        per_output = op.window.taps * op.channels / op.groups + 50 if isinstance(op, Conv) else 200
        return self.weight * self.rows * per_output * (op.outputs if isinstance(op, Conv) else op.channels)

    def cases(self) -> list[Case]:
        """The calls to time, and a small one of odd sizes to check as well, since kernels serve any size."""
        return self._cases([(sizes, count / self.weight) for sizes, count in self.calls])

    def quick_cases(self) -> list[Case]:
        """A strip of a large map, which ranks candidates about as the whole does. Empty for other tasks."""
        if not isinstance(self.op, Conv) or self.op.fixed_size or self.rows < 2 * _QUICK_ROWS:
            return []
        images, height, width = max((sizes for sizes, _ in self.calls), key=math.prod)
        strip = max(height * _QUICK_ROWS // self.rows, _odd_sizes(self.op)[1])
        return self._cases([((images, strip, width), 1.0)])

    def _cases(self, shares: list[tuple[Sizes, float]]) -> list[Case]:
        return [{**_case(self.op, sizes), "share": share} for sizes, share in [*shares, (_odd_sizes(self.op), 0.0)]]


def single_task(name: str, op: Conv | RoiPool, sizes: Sizes, target: Target) -> Task:
    rows = output_rows(op, sizes)
    return Task(name, op, rows, backend_for(target).default_knobs(op, rows, target), ((sizes, 1),))


def model_tasks(spec: ModelSpec | ArrayGraph, target: Target, precision: str) -> list[Task]:
    """Named after their first layers, the most work first."""
    recorder = _Recorder(Dispatcher(target, precision))
    if isinstance(spec, ArrayGraph):
        program = spec.program(recorder, without_photos(precision, ()))
    else:
        program = detector.build(spec, recorder, precision=without_photos(precision, spec.detector.backbone.sections))
    calls: dict[tuple[Any, int], Counter[Sizes]] = defaultdict(Counter)
    layers: dict[tuple[Any, int], str] = {}
    for asked, call, (scalars, rows) in zip(recorder.asked, program.calls, _usual_calls(program), strict=True):
        if asked is not None and isinstance(op := asked[0], Conv | RoiPool) and rows > 0:
            calls[asked][scalars if isinstance(op, Conv) else (rows // op.bins, *scalars)] += 1
            layers.setdefault(asked, call["layer"])
    tasks, seen = [], Counter[str]()
    for (op, rows), counts in calls.items():
        seen[name := layers[op, rows]] += 1
        default = backend_for(target).default_knobs(op, rows, target)
        tasks.append(Task(name if seen[name] == 1 else f"{name}#{seen[name]}", op, rows, default, (*counts.items(),)))
    return sorted(tasks, key=lambda task: -task.work)


class _Recorder:
    """`Kernels` that notes what it is asked for, and spends no time on kernels or weights."""

    def __init__(self, real: Dispatcher) -> None:
        self.dtype, self.serves = real.dtype, real.serves
        self.asked: list[tuple[Any, int] | None] = []

    def kernel(self, op: Any, rows: int) -> Kernel:
        self.asked.append((op, rows))
        return Kernel(relax.ExternFunc("kernel"), "kernel", lambda weight, bias: [])

    def plain(self, compute: Any) -> Any:
        self.asked.append(None)
        return relax.ExternFunc("kernel")


def _usual_calls(program: Program) -> Iterator[tuple[Sizes, int]]:
    """Each call's scalar arguments and the rows of its output, on a picture of the usual size."""
    sizes, values = program.sizes, {}
    for binding in (binding for block in program.module["main"].body.blocks for binding in block.bindings):
        values[binding.var] = value = binding.value
        if isinstance(binding, relax.MatchCast):
            shape = values[value].args[-1]
            if isinstance(shape, relax.ShapeExpr):  # from `define_sizes`
                for variable, expression in zip(binding.ty.values, shape.values, strict=True):
                    if variable not in sizes.usual:
                        sizes.usual[variable] = sizes.estimate(expression)
        elif isinstance(value, relax.Call) and value.op == tvm.ir.Op.get("relax.call_tir"):
            scalars = [field for field in value.args[1].fields if not isinstance(field.ty, relax.TensorType)]
            output = binding.var.ty
            rows = sizes.estimate(output.shape.values[0]) if isinstance(output, relax.TensorType) else 0
            yield tuple(map(sizes.estimate, scalars)), rows


def output_rows(op: Conv | RoiPool, sizes: Sizes) -> int:
    return sizes[0] * (math.prod(op.window.output_size(*sizes[1:])) if isinstance(op, Conv) else op.bins)


def _odd_sizes(op: Conv | RoiPool) -> Sizes:
    if isinstance(op, RoiPool):
        return (5, 1, *(math.ceil(side * scale / op.scales[0]) for scale in op.scales for side in (23, 37)))
    if op.fixed_size:
        return (3, *op.fixed_size)
    height, width = (kernel * gap for kernel, gap in zip(op.window.kernel, op.window.dilation, strict=True))
    return 1, height + 8, width + 14


def _matrix(rows: int, columns: int, dtype: str = "float32") -> Recipe:
    return {"shape": [rows, columns], "dtype": dtype, "fill": "normal"}


def _case(op: Conv | RoiPool, sizes: Sizes) -> Case:
    return _convolution_case(op, sizes) if isinstance(op, Conv) else _pooling_case(op, sizes)


def _convolution_case(op: Conv, sizes: Sizes) -> Case:
    rows = output_rows(op, sizes)
    inputs = [_matrix(math.prod(sizes), op.stored_channels, "float32" if op.dense_channels else op.dtype)]
    if op.rectified:
        inputs[0]["fill"] = "rectified"
    if op.deformation:
        inputs.append(_matrix(rows, round_up(op.deformation.channels(op.window), CHANNEL_MULTIPLE)))
    if op.residual != "none":
        coarse = sizes[0] * math.prod((side + 1) // 2 for side in op.window.output_size(*sizes[1:]))
        inputs.append(_matrix(rows if op.residual == "same" else coarse, op.stored_outputs, op.residual_dtype))
        if op.coding:
            inputs.append({"shape": [op.stored_outputs], "dtype": "float32", "fill": "normal"})
    case = {"inputs": inputs, "sizes": [*sizes], "output": _matrix(rows, op.stored_outputs, op.output_dtype)}
    return {**case, "tolerance": _INT16_TOLERANCE} if op.int16 or op.coding else case


def _pooling_case(op: RoiPool, sizes: Sizes) -> Case:
    rois, images, *sides = sizes
    levels = zip(sides[::2], sides[1::2], strict=True)
    inputs = [_matrix(images * height * width, op.stored_channels, op.dtype) for height, width in levels]
    picture = {"images": images, "height": sides[0] / op.scales[0], "width": sides[1] / op.scales[0]}
    inputs.append({**_matrix(rois, 5), "fill": "boxes", **picture})
    if op.gamma is not None:
        inputs.append(_matrix(rois, op.stored_offsets))
    if op.modulated:
        inputs.append(_matrix(rois, round_up(op.bins, CHANNEL_MULTIPLE)))
    output = _matrix(rois * op.bins, op.stored_channels, op.dtype)
    return {"inputs": inputs, "sizes": [images, *sides], "output": output}
