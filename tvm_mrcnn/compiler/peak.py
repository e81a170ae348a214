"""This machine's peak rate of fused multiply-adds, as the yardstick for kernels."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tvm
from tvm import te

from tvm_mrcnn import targets
from tvm_mrcnn.ops.compute import Compute
from tvm_mrcnn.schedules import compile_kernel
from tvm_mrcnn.schedules.llvm.tiles import vectorize_rows
from tvm_mrcnn.schedules.lowering import Lowering

_SUMS, _STEPS, _ROUNDS = 12, 1 << 24, 5  # enough independent sums to hide the latency of two FMA units


def measure_fma_peak(target_name: str, threads: int) -> float:
    """GFLOP/s, the best of a few rounds in which each thread does nothing but multiply and add in registers."""
    target = targets.resolve(target_name)
    width = _SUMS * target.lanes
    seed = te.placeholder((width,), name="seed")
    step = te.reduce_axis((0, _STEPS), "step")
    iterate = te.comm_reducer(lambda total, term: total * term + term, lambda dtype: tvm.tirx.const(0, dtype))
    low = Lowering(Compute([seed], [], te.compute((width,), lambda i: iterate(seed[i], step), "sums")))
    sums = low.sch.get_sblock("sums")
    lane, steps = low.sch.get_loops(sums)
    low.sch.reorder(steps, lane)
    vectorize_rows(low.sch, sums, target.lanes, 0)
    low.sch.cache_write(sums, 0, "local")
    low.sch.decompose_reduction(sums, steps)
    kernel = compile_kernel(low.kernel(), target)["main"]
    cpus = sorted(os.sched_getaffinity(0))

    def spin(thread: int) -> None:
        os.sched_setaffinity(0, {cpus[thread % len(cpus)]})  # of this thread alone
        kernel(*(tvm.runtime.tensor(np.full(width, 0.5, np.float32)) for _ in range(2)))

    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            list(pool.map(spin, range(threads)))
            seconds.append(time.perf_counter() - started)
    return 2 * width * _STEPS * threads / min(seconds) / 1e9
