"""The runtimes that an artifact is timed against, and how each is started."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvm_mrcnn.benchmarks.peers import cache
from tvm_mrcnn.benchmarks.process import Remote, call_once

# oneDNN serves both PyTorch and OpenVINO. ATen's setting also holds for the code that torch.compile generates.
_AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


@dataclass(frozen=True)
class Peer:
    module: str  # in this package
    runner: str  # its class, made from (model file, threads, mask threshold, picture shape)
    package: str  # that must be installed
    exported: bool  # it reads ONNX, and its module has `convert`
    can_cap: bool = True  # to AVX2
    precisions: tuple[str, ...] = ()  # besides fp32


PEERS = {
    "torchvision": Peer("pytorch", "Eager", "torchvision", exported=False),
    "torch.compile": Peer("pytorch", "Compiled", "torchvision", exported=False),
    "onnxruntime": Peer(
        "onnx_runtime", "OnnxRuntime", "onnxruntime", exported=True, can_cap=False, precisions=("int8",)
    ),
    "openvino": Peer("open_vino", "OpenVino", "openvino", exported=True, precisions=("int8", "bf16")),
}


def environment(threads: int, avx2: bool) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",  # NumPy's pool would compete with the peer's for the paste's tiny products
        "ORT_DISABLE_TELEMETRY": "1",
        "TORCHINDUCTOR_FREEZING": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(cache.root() / "inductor"),
        **(_AVX2_ONLY if avx2 else {}),
    }


def start(
    peer: Peer,
    model: Path,
    picture: np.ndarray,
    threads: int,
    mask_threshold: float,
    avx2: bool,
    precision: str = "fp32",
    calibration: Path | None = None,
) -> Remote:
    module, variables = f"{__name__}.{peer.module}", {**environment(threads, avx2), "PEER_PRECISION": precision}
    if peer.exported:
        model = call_once(f"{module}:convert", model, threads, calibration, environment=variables)
    return Remote(f"{module}:{peer.runner}", model, threads, mask_threshold, picture.shape, environment=variables)
