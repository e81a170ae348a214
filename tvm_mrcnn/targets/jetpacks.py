"""The Jetson presets. A board's CUDA, Python and glibc all come with its JetPack."""

from dataclasses import dataclass

CUDA_12 = "cuda12"  # as a target's `cuda_compiler`: any compiler of that major version


@dataclass(frozen=True)
class JetPack:
    name: str
    architecture: int
    cuda_compiler: str
    python: str
    glibc: tuple[int, int]


_ORIN_6 = JetPack("jetson-orin-jp6", 87, CUDA_12, python="3.10", glibc=(2, 35))
PRESETS = {_ORIN_6.name: _ORIN_6, "jetson-orin": _ORIN_6}
