"""Running kernels on PyTorch's own OpenMP threads.

TVM's pool would be a second one, whose threads compete with PyTorch's while either polls for work. It also pins the
thread that calls it, cannot change its size, and hangs after a fork. A kernel starts its parallel loops through one
function pointer, so we point that at a launcher of our own, and the pool is never made.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

import torch

_PROCESS = ctypes.CDLL(None)  # importing torch has put its OpenMP library among the global symbols
AVAILABLE = torch.backends.openmp.is_available() and hasattr(_PROCESS, "GOMP_parallel")
_IMPORTED_BY = os.getpid()

_POINTER = "@__TVMBackendParallelLaunch"
_UNSET = f"{_POINTER} = linkonce dllexport local_unnamed_addr global ptr null"

# A loop's body takes its task's number, a {barrier, task count} and its data. It returns 0, or -1 for an error.
_THREADED = """
%job = type { ptr, ptr, i32 }
declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()

define internal void @run_task(ptr %job) {
  %group = alloca { ptr, i32 }
  %task = call i32 @omp_get_thread_num()
  %tasks = call i32 @omp_get_num_threads()
  %value = insertvalue { ptr, i32 } zeroinitializer, i32 %tasks, 1
  store { ptr, i32 } %value, ptr %group
  %body = load ptr, ptr %job
  %data_at = getelementptr %job, ptr %job, i32 0, i32 1
  %data = load ptr, ptr %data_at
  %status = call i32 %body(i32 %task, ptr %group, ptr %data)
  %status_at = getelementptr %job, ptr %job, i32 0, i32 2
  %before = atomicrmw or ptr %status_at, i32 %status monotonic
  ret void
}

define internal i32 @launch(ptr %body, ptr %data, i32 %tasks) {
  %job = alloca %job
  %with_body = insertvalue %job zeroinitializer, ptr %body, 0
  %value = insertvalue %job %with_body, ptr %data, 1
  store %job %value, ptr %job
  call void @GOMP_parallel(ptr @run_task, ptr %job, i32 0, i32 0)
  %status_at = getelementptr %job, ptr %job, i32 0, i32 2
  %status = load i32, ptr %status_at
  ret i32 %status
}
"""
_SERIAL = """
@one_task = internal constant { ptr, i32 } { ptr null, i32 1 }

define internal i32 @launch(ptr %body, ptr %data, i32 %tasks) {
  %status = call i32 %body(i32 0, ptr @one_task, ptr %data)
  ret i32 %status
}
"""


def with_launcher(code: str) -> str:
    """A kernel's LLVM IR, with its parallel loops handed to OpenMP, or run on the caller where PyTorch has none."""
    if _POINTER not in code:
        return code
    assert _UNSET in code, "TVM has changed how kernels launch their threads"
    code = code.replace(_UNSET, f"{_POINTER} = internal constant ptr @launch").replace(_POINTER, "@launcher")
    return code + (_THREADED if AVAILABLE else _SERIAL)


@contextlib.contextmanager
def threads() -> Iterator[None]:
    """Within it kernels use `torch.get_num_threads()`, or one in the child of a fork, where OpenMP would hang."""
    count = torch.get_num_threads()  # on a new thread, this is also what tells OpenMP the number
    if not AVAILABLE or os.getpid() == _IMPORTED_BY:
        yield
        return
    _PROCESS.omp_set_num_threads(1)
    try:
        yield
    finally:
        _PROCESS.omp_set_num_threads(count)
