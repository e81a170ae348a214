"""The GPU machine itself, and R50-FPN on its CPU."""

import functools
import importlib.metadata
import lzma
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpu_kit.bench import CPU_ARTIFACT, PACKED, Bench, Row, images, speed
from tvm_mrcnn import Module, artifact
from tvm_mrcnn.system import cuda_driver, host


def about(bench: Bench) -> Iterator[Row]:
    gpu = cuda_driver.gpus()[0]
    parts = [f"{gpu.name} (sm_{gpu.architecture}, CUDA {gpu.driver[0]}.{gpu.driver[1]})"]
    parts += [f"{host.cpu_name()} ({host.default_threads()} threads)"]
    parts += [f"{name} {importlib.metadata.version(name)} on {bench.place}" for name in ("torch", "torchvision")]
    yield {"name": "machine", "text": ", ".join(parts)}


def scaling(bench: Bench) -> Iterator[Row]:
    """From 1 thread to all, doubling."""
    most, pixels, times = host.default_threads(), images()[0], {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(bench.kit / CPU_ARTIFACT, Path(scratch, "artifact"))
        with lzma.open(folder / PACKED) as packed, (folder / artifact.WEIGHTS).open("wb") as plain:
            shutil.copyfileobj(packed, plain)
        for threads in sorted({most, *(1 << bit for bit in range(most.bit_length()))}):
            with Module.load(folder, threads) as module:
                count = len(module(pixels))
                times[threads] = ms = bench.milliseconds(functools.partial(module, pixels))
            text = f"{ms:.0f} ms, {times[1] / ms:.2f} times one thread's frame rate"
            yield speed(f"r50 on CPU, threads: {threads}", text, count, ms=ms)
