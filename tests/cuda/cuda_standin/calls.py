"""Jobs that make several calls on one model, from Python or from C, and count what each asks of the driver."""

import ctypes
import sys
from pathlib import Path

import numpy as np

_COUNTERS = "allocations synchronisations downloads early_uploads uploads pageable_bytes graph_launches launches"


def _counters():
    driver = ctypes.CDLL("libcuda.so.1")
    return {name: ctypes.c_long.in_dll(driver, f"standin_{name}").value for name in [*_COUNTERS.split(), "graphs"]}


class OnGpu:
    """Stands for another library's array. The job moves it to the GPU."""

    def __init__(self, array, gpu=0):
        self.array, self.gpu = array, gpu

    def move(self):
        from tvm_mrcnn.runtime.cuda import Cuda

        self.tensor = Cuda({"gpu_architectures": [75], "cuda_version": [13, 0]}, self.gpu).upload(self.array)

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, stream):
        assert stream == 1
        return self.tensor.__dlpack__()


def counted_calls(artifact, calls, c_library=None):
    """A call is images and options. For each: the rows of the results or the error, and the counters' changes."""
    sys.path.append(str(Path(__file__).parents[2]))
    from c_api import rows

    from tvm_mrcnn import Error, Module

    def in_python(pictures, **options):
        try:
            found = module(pictures, **options)
        except Error as error:
            return str(error)
        return [*map(rows, found)]

    module = None if c_library else Module.load(artifact)
    run, close = _in_c(artifact, c_library) if c_library else (in_python, module.close)
    outcomes = []
    for pictures, options in calls:
        for picture in pictures if isinstance(pictures, list) else [pictures]:
            if isinstance(picture, OnGpu):
                picture.move()
        before = _counters()
        result = run(pictures, **options)
        outcomes.append((result, {name: count - before[name] for name, count in _counters().items()}))
    close()
    return outcomes


def _in_c(artifact, library):
    from c_api import Api, Image

    from tvm_mrcnn.runtime import libraries

    libraries.load_cuda_runtime()
    api = Api(library)
    model = api.load(bytes(artifact), 1, 0)
    assert model, api.last_error()

    def image(picture, width=None):
        if isinstance(picture, np.ndarray):
            return picture
        described = Image.of(picture.array)
        described.pixels, described.on_gpu, described.width = picture.tensor.data_ptr(), 1, width or described.width
        return described

    def run(pictures, width=None, **options):
        return api.batch(model, [image(picture, width) for picture in pictures], **options)

    return run, lambda: api.free(model)
