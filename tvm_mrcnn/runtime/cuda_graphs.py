"""Replays a program's first launches as one CUDA graph."""

import contextlib
import ctypes
from collections.abc import Callable, Hashable

from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.cuda_context import DEFAULT_STREAM, Context, DriverError, Handle

KEPT = 16

_RELAXED_CAPTURE = 2  # other threads may use CUDA meanwhile


class Graphs:
    """Sizes get a graph when they come for the second time, by when every kernel is loaded. The latest are kept."""

    def __init__(self, context: Context, stream: Handle) -> None:
        self._context, self._stream = context, stream
        self._known: dict[Hashable, tuple[bool, Handle | None]] = {}  # whether a capture was tried, and its graph

    def forget(self) -> None:
        """Graphs hold addresses, so they go when memory moves."""
        self._known.clear()

    def launch(self, sizes: Hashable, launches: Callable[[], object]) -> None:
        seen = sizes in self._known
        tried, graph = self._known.pop(sizes, (False, None))
        if seen and not tried:
            graph = self._capture(launches)
        self._known[sizes] = seen, graph
        if len(self._known) > KEPT:
            del self._known[next(iter(self._known))]
        if graph:
            self._context.call("cuGraphLaunch", graph.value, DEFAULT_STREAM)
        else:
            launches()

    def _capture(self, launches: Callable[[], object]) -> Handle | None:
        """Whatever fails here fails again, and is reported, when the kernels are launched one by one instead."""
        context, stream, ffi = self._context, self._stream.value, libraries.load_runtime()
        if context.status("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE):
            return None
        graph, whole = ctypes.c_void_p(), False
        try:
            with contextlib.suppress(RuntimeError, ValueError):
                with ffi.use_raw_stream(ffi.device("cuda", context.index), stream):
                    launches()
                whole = True
        finally:
            failed = context.status("cuStreamEndCapture", stream, ctypes.byref(graph))
        if failed:
            return None
        try:
            return Handle(context, "cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, 0) if whole else None
        except (DriverError, MemoryError):
            return None
        finally:
            context.status("cuGraphDestroy", graph)
