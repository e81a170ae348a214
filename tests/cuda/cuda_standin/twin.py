"""Generated CUDA source as C++ for kernel.h."""

import re

_KERNEL = r'^extern "C" __global__ void __launch_bounds__\((\d+)(?:, 1)?\) (\w+)\(([^()]*)\) \{$(.*?)^\}'


def for_host(source):
    """CUDA source as C++, with checked pointers to global and shared memory."""
    kernels = []
    for threads, name, parameters, body in re.findall(_KERNEL, source, re.M | re.S):
        parameters = re.sub(r"(\w+)\* __restrict__", r"standin::Checked<\1>", parameters)
        shared = r"static standin::Shared<\1, \3> \2_memory; const auto \2 = \2_memory.Open();"
        body = re.sub(r"__shared__ alignas\(\d+\) (\w+) (\w+)\[(\d+)\];", shared, body)
        dynamic = r"standin::Dynamic \2_memory; const auto \2 = \2_memory.Open<\1>();"
        body = re.sub(r"extern __shared__ __align__\(\d+\) (\w+) (\w+)\[\];", dynamic, body)
        for memory in re.findall(r"standin::Dynamic (\w+)_memory", body):
            body = re.sub(rf"\(\((\w+)\*\){memory}\)", rf"{memory}.As<\1>()", body)
        body = re.sub(r"(_matrix_sync\(.*?)\(&\(([\w.<>()]+)\[(.*)\]\)\)", r"\1(\2 + (\3))", body)
        body = body.replace("alignas(64)", "")  # registers; the alignment would bloat the fibers' stacks
        synchronises = int(bool(re.search(r"__sync|__shfl|__ballot|wmma::|ptx_", body)))
        kernels.append(
            f"static void {name}({parameters}) {{{body}}}\nSTANDIN_KERNEL({name}, {threads}, {synchronises})"
        )
    assert len(kernels) * 2 == source.count("__global__")  # each is declared, and then defined
    return "\n".join(kernels)
