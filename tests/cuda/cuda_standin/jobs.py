"""What tests run in a process that has the stand-in for its driver."""

import contextlib
import ctypes
import importlib.util
import io
import os
import pickle
import runpy
import sys
import time
import traceback
from pathlib import Path

import numpy as np

STREAM = 0x5000


def counter(name):
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"standin_{name}").value


def detect(artifact, pictures, options=None, device=0):
    """Each picture's detections, and the number of copies to the host and their bytes for each."""
    from tvm_mrcnn import Module

    module, found, traffic = Module.load(artifact, device=device), [], []
    for picture, own in zip(pictures, options or [{}] * len(pictures), strict=True):
        before = counter("downloads"), counter("downloaded_bytes")
        found.append(module(picture, **own))
        traffic.append((counter("downloads") - before[0], counter("downloaded_bytes") - before[1]))
    assert not pictures or counter("last_device") == device
    module.close()
    deadline = time.monotonic() + 30  # a thread's scratch memory is freed just after the thread can be joined
    while ctypes.CDLL("libcuda.so.1").standin_allocated():
        assert time.monotonic() < deadline, "device memory outlives the module"
        time.sleep(0.01)
    assert "torch" not in sys.modules and "tvm" not in sys.modules
    return found, traffic


def kernels(library, calls):
    """A call is a kernel's name and its arguments. Returns each call's arrays as they are afterwards."""
    from tvm_mrcnn.runtime import libraries
    from tvm_mrcnn.runtime.cuda import Cuda

    device, results = Cuda({"gpu_architectures": [75], "cuda_version": [13, 0], "ptx": True}, 0), []
    module = libraries.load_model(library)
    for name, arguments in calls:
        values = [device.upload(a) if isinstance(a, np.ndarray) else a for a in arguments]
        module[name](*values)
        results.append([device.download(value) for value in values if not isinstance(value, int)])
    return results


def counted_calls(*arguments):
    from cuda_standin import calls

    return calls.counted_calls(*arguments)


def profile(artifact, picture):
    from tvm_mrcnn.runtime.engine import Engine

    engine = Engine(artifact)
    return [call.rows for call in engine.profile(picture)], engine.manifest.calls


def detect_after_fork(artifact, picture):
    import multiprocessing

    from tvm_mrcnn import Module

    global _module
    _module = Module.load(artifact)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_detect_with_inherited, [picture])


def _detect_with_inherited(picture):
    return _module(picture)


def launches(artifact, shapes, max_detections):
    """The number of launches for a blank picture of each shape."""
    from tvm_mrcnn.runtime.engine import Engine
    from tvm_mrcnn.runtime.options import Options

    engine, counts = Engine(artifact), [0]
    for shape in shapes:
        engine.run(np.zeros((*shape, 3), np.uint8), Options.of(engine.manifest, max_detections=max_detections))
        counts.append(counter("launches"))
    return np.diff(counts).tolist()


def beside_torch():
    """Load torch, and bind TVM's CUDA runtime to the stand-in although the real one is there too."""
    from tvm_mrcnn.runtime import libraries

    libraries.load_runtime()
    import torch

    torch.cuda.is_available = lambda: False
    torch.set_num_threads(1)
    ctypes.CDLL("both.so", os.RTLD_NOW | os.RTLD_DEEPBIND)


def script(path, arguments):
    """The exit status and the output of a script's `main`, where TVM's compiler is not installed."""
    find_spec = importlib.util.find_spec
    importlib.util.find_spec = lambda name, *rest: None if name == "tvm" else find_spec(name, *rest)
    from tvm_mrcnn.runtime import libraries

    libraries.BUNDLED = Path(arguments[1], "lib")
    beside_torch()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = runpy.run_path(path)["main"](arguments)
    assert "tvm" not in sys.modules
    return status, output.getvalue()


def with_torch_ops(tests, arguments):
    """pytest's status and output for tests of `torch_ops`, whose CPU tensors pass for those of GPU 0."""
    beside_torch()
    import pytest

    sys.path[:0] = [str(Path(__file__).parents[1])]
    from cuda_standin import StandIn
    from cuda_standin.torch_ops import posing_as_cuda

    output, twins = io.StringIO(), StandIn(os.environ["STANDIN_TWINS"]).twins(real=False)
    with twins, posing_as_cuda(STREAM), contextlib.redirect_stdout(output):
        status = pytest.main([*tests, "-q", "--capture=sys", "--tb=short", "-p", "no:cacheprovider", *arguments])
    return int(status), output.getvalue(), counter("launches"), counter("last_stream") == STREAM


def describe_target(name):
    from tvm_mrcnn.system.torchless import import_without_torch

    target = import_without_torch("tvm_mrcnn.targets").resolve(name)
    return target.describe(), target.assumed


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        outcome = globals()[function](*arguments), None
    except Exception as error:
        ours = type(error).__module__.startswith("tvm_mrcnn")
        outcome = None, error if ours else RuntimeError(traceback.format_exc()[:4000])
    pickle.dump(outcome, sys.stdout.buffer)
