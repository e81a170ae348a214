"""The passes from a graph of kernel calls to machine code, in order."""

import tvm
from tvm import relax

from tvm_mrcnn.compiler.workspace import plan_workspace
from tvm_mrcnn.model.graph import Program
from tvm_mrcnn.schedules import lowering_for
from tvm_mrcnn.targets import Target


def executable(program: Program, target: Target) -> relax.VMExecutable:
    inputs = len(program.module["main"].params) - len(program.weights)
    module = plan_workspace(program.module, inputs, program.sizes)
    passes = tvm.ir.transform.Sequential(
        [
            # What has no place in the workspace, the results among it, is allocated call by call.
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
        return relax.build(module, target.tvm, relax_pipeline=passes, tir_pipeline=tir_pipeline)
