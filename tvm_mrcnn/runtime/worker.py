"""The thread on which a model's kernels are launched.

TVM's thread pool belongs to the thread that launches a kernel. Its size is fixed at first use, it pins that thread,
and it hangs after a fork. So callers never launch kernels themselves: each model has a thread of its own, which
also takes the calls one at a time, as the VM requires.
"""

import ctypes
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tvm_mrcnn.runtime import libraries

_T = TypeVar("_T")
_SHARE_ALL_CORES = -3  # TVM's affinity mode in which every thread may run on any of the listed CPUs
_FLUSHING = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}  # the word of fenv_t that is MXCSR or FPCR, and its bits


class Worker:
    def __init__(self, threads: int) -> None:
        # Idle pool threads poll before they sleep. TVM's 300,000 rounds keep every core busy long after an image
        # is done; these still bridge the gaps between kernels.
        os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "20000")
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        # Not an executor: those refuse work once the main thread has ended, though a service's threads live on.
        self._thread = threading.Thread(target=self._serve, name="tvm_mrcnn", daemon=True)
        self._thread.start()
        self.stopped = False
        self.submit(lambda: _start_pool(threads)).result()

    def submit(self, job: Callable[[], _T]) -> "Future[_T]":
        future: Future[_T] = Future()
        self._jobs.put((future, job))
        return future

    def stop(self) -> None:
        """Finish the jobs that were submitted, and end the thread together with its pool."""
        self.stopped = True
        if self._thread.is_alive():  # it is not in the child of a fork
            self._jobs.put(None)
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _serve(self) -> None:
        while item := self._jobs.get():
            _settle(*item)
            del item  # or the last image and its result would live until the next call


def _settle(future: "Future[_T]", job: Callable[[], _T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


def _flush_subnormals() -> None:
    """Arithmetic on subnormal numbers is many times slower on some CPUs. This holds for the calling thread alone."""
    word, bits = _FLUSHING[os.uname().machine]
    libm, mode = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fesetenv(ctypes.c_void_p(-1))  # the default, whatever the caller's rounding and traps are
    libm.fegetenv(mode)
    mode[word] |= bits
    libm.fesetenv(mode)


def _start_pool(threads: int) -> None:
    _flush_subnormals()  # first, since the pool's threads inherit the mode
    configure = libraries.load_runtime().get_global_func("runtime.config_threadpool")
    allowed = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
    # The length of the first list sizes the pool. The second frees its threads to run on any allowed CPU, so that
    # several processes spread over the machine.
    for length in (threads, max(threads, len(allowed))):
        configure(_SHARE_ALL_CORES, threads, (allowed * threads)[:length])
