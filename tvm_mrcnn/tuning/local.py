"""Measuring on this machine, with the runtime's own threads and memory."""

import os
import platform
import time
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.errors import Error
from tvm_mrcnn.runtime import devices, libraries, worker
from tvm_mrcnn.system import cuda_driver, host

GPU_FLUSH_BYTES = 64 << 20  # copied before each timed call; more than a GPU's second-level cache
_ELSEWHERE = "Tune on a machine that has one, or reach it with --rpc or --export."


@dataclass(frozen=True)
class Here:
    """The place to measure at. `target` is as in a manifest."""

    target: dict[str, Any]

    def workers(self) -> int:
        return 1

    def prepare(self) -> None:
        needed, present = set(self.target["cpu_features"]), host.cpu_features()
        if self.target["machine"] != platform.machine() or (present is not None and needed - present):
            raise Error(f"This is not a CPU that runs code for {self.target['name']}. {_ELSEWHERE}")
        if self.target["device"] == "cuda":
            _check_gpu(self.target["gpu_architectures"])
        # In a model the threads never fall asleep between kernels, so they must not between measurements either.
        os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = "300000"
        worker._start_pool(host.default_threads())

    def open(self) -> "_Device":
        return _Device(self.target)


def _check_gpu(architectures: list[int]) -> None:
    try:
        gpu = cuda_driver.gpus()[0]
    except Error as error:
        raise Error(f"There is no GPU to measure on. {str(error).partition('. ')[0]}. {_ELSEWHERE}") from None
    if gpu.architecture not in architectures:  # the log would name hardware that was not measured
        raise Error(f"The GPU ({gpu.name}) is not the target's. Give --target cuda:sm_{gpu.architecture}.")


class _Device:
    def __init__(self, target: dict[str, Any]) -> None:
        self._ffi, self._on_cpu = libraries.load_runtime(), target["device"] == "cpu"
        manifest: Any = types.SimpleNamespace(target=target)
        self._device = devices.open_device(manifest, 0)
        self.upload, self.download = self._device.upload, self._device.download
        self._flush = self._ffi.get_global_func("cache_flush_cpu_non_first_arg")

    def describe(self) -> tuple[str, int]:
        """The device's name and the number of threads."""
        if not self._on_cpu:
            return cuda_driver.gpus()[0].name, 1
        return host.cpu_name(), host.default_threads()

    def load(self, library: Path) -> Any:
        module = libraries.load_model(library)
        return module["main"], module

    def weight(self, array: np.ndarray) -> Any:
        return self._device.weight(array) if isinstance(array, np.memmap) else self.upload(array)

    def run(self, kernel: Any, arguments: list[Any]) -> None:
        kernel[0](*arguments)
        self._device.synchronize()

    def seconds(self, kernel: Any, arguments: list[Any], weights: list[Any]) -> float:
        if not self._on_cpu:
            return device_seconds(kernel[1], "cuda", arguments)
        self._flush(None, *weights)
        started = time.perf_counter()
        kernel[0](*arguments)
        return time.perf_counter() - started


def device_seconds(module: Any, kind: str, arguments: list[Any]) -> float:
    """One call by the device's own clock, through the function behind TVM's `time_evaluator`."""
    ffi = libraries.load_runtime()
    device = ffi.device(kind, 0).dlpack_device_type(), 0
    number, repeat, least_ms, zero_limit, cooldown_ms, cooldown_every = 1, 1, 0, 100, 0, 1
    timer = ffi.get_global_func("runtime.RPCTimeEvaluator")(
        module, "main", *device, number, repeat, least_ms, zero_limit, cooldown_ms, cooldown_every, GPU_FLUSH_BYTES, ""
    )
    return float(np.frombuffer(timer(*arguments), np.float64)[0])
