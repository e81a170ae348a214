"""Running single CPU kernels on NumPy arrays."""

import numpy as np
import tvm
from tvm import te

from tvm_mrcnn import targets
from tvm_mrcnn.ops.compute import Compute, Tiled, size
from tvm_mrcnn.schedules import backend_for, compile_kernel, llvm

HOST = targets.resolve("llvm")
CPU = backend_for(HOST)  # the templates of every CPU target
# A target for each vector width that this CPU can execute, by its lanes.
_NARROWER = ("x86-64-v2", "x86-64-v3") if HOST.machine == "x86_64" else ()
WIDTHS = {
    target.lanes: target
    for target in (*map(targets.resolve, _NARROWER), HOST)
    if set(target.cpu_features) <= set(HOST.cpu_features)
}
_GUARD, _PATTERN = 4096, 0xFF  # as a float, the pattern is NaN


def run(kernel, arguments, outputs):
    """`outputs` are (shape, dtype). Each starts out as NaN, and is followed by a guard that must stay so."""
    storages = []
    for shape, dtype in outputs:
        length = int(np.prod(shape)) * np.dtype(dtype).itemsize
        storages.append(tvm.runtime.tensor(np.full(length + _GUARD, _PATTERN, np.uint8)))
    views = [storage._create_view(shape, dtype) for storage, (shape, dtype) in zip(storages, outputs, strict=True)]
    inputs = [tvm.runtime.tensor(np.ascontiguousarray(a)) if isinstance(a, np.ndarray) else a for a in arguments]
    kernel["main"](*inputs, *views)
    assert all((storage.numpy()[-_GUARD:] == _PATTERN).all() for storage in storages)
    return [view.numpy() for view in views]


def run_plain(function, *examples, **settings):
    """A plain TE function, compiled for arrays like the examples, of which only the last axis is fixed."""

    def formal(example):
        if not isinstance(example, np.ndarray):
            return example
        return te.placeholder([*(size("side") for _ in example.shape[:-1]), example.shape[-1]], str(example.dtype))

    formals = [formal(example) for example in examples]
    made = function(*formals, **settings)
    result, output_shape = made if isinstance(made, Tiled) else (made, None)
    tensors = [formal for formal in formals if isinstance(formal, te.Tensor)]
    kernel = compile_kernel(
        llvm.build_plain(Compute(tensors, formals[len(tensors) :], result, output_shape), HOST), HOST
    )
    return lambda *arguments, shape: run(kernel, arguments, [(shape, str(result.dtype))])[0]
