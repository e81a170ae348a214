"""`tvm_mrcnn.torch_ops` on the stand-in. torch knows nothing of it, so tensors are copied there and back."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

from tvm_mrcnn.runtime.cuda import Cuda
from tvm_mrcnn.torch_ops import _conv, _devices, _kernels, _pool


@contextlib.contextmanager
def posing_as_cuda(stream):
    memory = Cuda({"gpu_architectures": [75], "cuda_version": [13, 0]}, 0)

    def call(loaded, *arguments):
        values = [memory.upload(a.detach().numpy()) if isinstance(a, torch.Tensor) else a for a in arguments]
        loaded.function(*values)
        arguments[-1].copy_(torch.from_numpy(memory.download(values[-1])))

    def device(_):
        return _devices.device(torch.device("cuda", 0))

    with (
        mock.patch.object(torch.cuda, "get_device_capability", lambda _: (7, 5)),
        mock.patch.object(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=stream)),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        mock.patch.object(_kernels.Loaded, "__call__", call),
        mock.patch.object(_conv, "device", device),
        mock.patch.object(_pool, "device", device),
    ):
        yield
