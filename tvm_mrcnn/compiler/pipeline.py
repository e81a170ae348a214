"""The passes from a graph of kernel calls to machine code, in order."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import tvm
from tvm import relax

from tvm_mrcnn.compiler.objects import object_code
from tvm_mrcnn.compiler.workspace import plan_workspace
from tvm_mrcnn.graph.builder import Program
from tvm_mrcnn.schedules import lowering_for
from tvm_mrcnn.system import host
from tvm_mrcnn.targets import Target


class Executable(NamedTuple):
    module: tvm.runtime.Module
    objects: list[bytes]  # the kernels that are not in `module`, to be linked with it


def executable(program: Program, target: Target) -> Executable:
    inputs = len(program.module["main"].params) - len(program.weights)
    module = plan_workspace(program.module, inputs, program.sizes, on_gpu=target.device != "cpu")
    passes = tvm.ir.transform.Sequential(
        [
            # What has no place in the workspace, such as a CPU's results, is allocated call by call.
            relax.transform.RemovePurityChecking(),
            relax.transform.CallTIRRewrite(),
            relax.transform.LowerAllocTensor(),
            relax.transform.KillAfterLastUse(),
            # The program for the VM.
            relax.transform.LowerRuntimeBuiltin(),
            relax.transform.VMShapeLower(),
            relax.transform.AttachGlobalSymbol(),
        ]
    )
    with lowering_for(target) as tir_pipeline:
        module = passes(module)
        objects = _kernels_set_apart(module, program, target) if target.device == "cpu" else []
        return Executable(relax.build(module, target.tvm, relax_pipeline=None, tir_pipeline=tir_pipeline).mod, objects)


def _kernels_set_apart(module: tvm.IRModule, program: Program, target: Target) -> list[bytes]:
    """Each kernel's machine code. In `module`, a reference to its symbol takes its place."""
    names = list(dict.fromkeys(call["kernel"] for call in program.calls))
    with ThreadPoolExecutor(host.default_threads()) as pool:  # TVM releases the interpreter's lock meanwhile
        objects = list(pool.map(functools.partial(object_code, target=target), [module[name] for name in names]))
    for name in names:
        module[name] = relax.ExternFunc(name)
    return objects
