"""What `--target` names: a processor, as TVM builds for it and as the schedules see it."""

import functools
import json
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.target import codegen

from tvm_mrcnn.errors import ArtifactError, InputError, nearest_names
from tvm_mrcnn.system import cuda_driver
from tvm_mrcnn.system.host import cpu_features
from tvm_mrcnn.targets import jetpacks

_X86, _ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
_PRESETS: dict[str, dict[str, Any]] = {
    "x86-64-v2": {"kind": "llvm", "mtriple": _X86, "mcpu": "x86-64-v2"},
    "x86-64-v3": {"kind": "llvm", "mtriple": _X86, "mcpu": "x86-64-v3"},
    "x86-64-v4": {"kind": "llvm", "mtriple": _X86, "mcpu": "x86-64-v4"},
    "aarch64": {"kind": "llvm", "mtriple": _ARM, "mcpu": "generic", "mattr": ["+neon"]},
    "rpi4": {"kind": "llvm", "mtriple": _ARM, "mcpu": "cortex-a72", "mattr": ["+neon"]},
    "rpi5": {"kind": "llvm", "mtriple": _ARM, "mcpu": "cortex-a76", "mattr": ["+neon"]},
}
# For a build machine without a GPU: Turing; Ampere and Ada; Hopper. Any newer card compiles the PTX when it loads it.
PORTABLE_GPUS = (75, 80, 90)

# The extensions that LLVM may use for our kernels unasked: its name for each, and /proc/cpuinfo's.
_CPUINFO_NAMES = {
    "x86_64": {
        **{name: name for name in ("ssse3", "popcnt", "movbe", "avx", "avx2", "fma", "f16c", "bmi2", "gfni")},
        **{f"avx512{name}": f"avx512{name}" for name in ("f", "bw", "cd", "dq", "vl", "vbmi", "ifma")},
        **{f"avx512{name}": f"avx512_{name}" for name in ("vbmi2", "vnni", "bf16", "fp16", "bitalg", "vpopcntdq")},
        **{"sse4.1": "sse4_1", "sse4.2": "sse4_2", "sse4a": "sse4a", "bmi": "bmi1", "lzcnt": "abm"},
        **{"avxvnni": "avx_vnni", "fma4": "fma4", "xop": "xop"},
    },
    "aarch64": {
        "neon": "asimd",
        "dotprod": "asimddp",
        "fullfp16": "asimdhp",
        "sve": "sve",
        "sve2": "sve2",
        "bf16": "bf16",
    },
}


@dataclass(frozen=True)
class Target:
    name: str
    tvm: Any  # a tvm.target.Target, with its host
    machine: str  # as `uname -m` prints it
    cpu_features: tuple[str, ...]  # as /proc/cpuinfo spells them
    gpu_architectures: tuple[int, ...] = ()  # rising; 87 is sm_87. Each gets machine code, and the first PTX too
    cuda_compiler: str = ""  # "nvcc", "nvrtc", or the path of an nvcc; by default whichever is installed
    assumed: tuple[str, ...] = ()  # sentences for `compile` to print

    @property
    def device(self) -> str:
        return "cpu" if self.tvm.kind.name == "llvm" else self.tvm.kind.name

    @property
    def lanes(self) -> int:
        """float32 values in a vector register."""
        return 16 if "avx512f" in self.cpu_features else 8 if "avx" in self.cpu_features else 4

    @property
    def registers(self) -> int:
        return 32 if self.machine == "aarch64" or self.lanes == 16 else 16

    @property
    def cache_bytes(self) -> int:
        """A core's second-level cache: the least that CPUs with these vectors commonly have."""
        return 1 << 20 if self.lanes == 16 else 1 << 19

    def describe(self) -> dict[str, Any]:
        """The manifest's `target`."""
        gpu = {"gpu_architectures": [*self.gpu_architectures]} if self.gpu_architectures else {}
        host = {"machine": self.machine, "cpu_features": [*self.cpu_features]}
        return {"name": self.name, "device": self.device, **host, **gpu}


@functools.cache
def resolve(name: str) -> Target:
    """The target that `cpu` (or `llvm`), `cuda`, `cuda:sm_87`, a preset or a TVM target in JSON names."""
    if name == "cpu":
        return resolve("llvm")
    if name == "llvm":
        return _cpu(name, _this_cpu())
    if name == "cuda":
        return _this_gpu()
    if name.startswith("cuda:"):
        return cuda(name, _architectures(name.removeprefix("cuda:")))
    if jetpack := jetpacks.PRESETS.get(name):
        return cuda(jetpack.name, [jetpack.architecture], _PRESETS["aarch64"], jetpack.cuda_compiler)
    if name in _PRESETS:
        return _cpu(name, _PRESETS[name])
    if not name.lstrip().startswith("{"):
        hint = nearest_names(name, ["cpu", "llvm", "cuda", "cuda:sm_87", *_PRESETS, *jetpacks.PRESETS])
        raise InputError(f"There is no target {name!r}. {hint} A TVM target in JSON serves too.")
    try:
        options = json.loads(name)
    except ValueError as error:
        raise InputError(
            f'The target is not valid JSON ({error}). Example: {{"kind": "llvm", "mcpu": "znver3"}}'
        ) from None
    if options.get("kind") == "cuda":
        return _cuda_from_json(name, options)
    if options.get("kind") != "llvm":
        raise InputError(f'The target\'s "kind" must be "llvm" or "cuda", not {options.get("kind")!r}.')
    return _cpu(name, options)


def cuda(
    name: str,
    architectures: Sequence[int],
    host: dict[str, Any] | None = None,
    compiler: str = "",
    assumed: tuple[str, ...] = (),
) -> Target:
    """A GPU target. `host` is the LLVM target of the code that launches kernels: by default any CPU of this kind."""
    cpu, rising = _cpu(name, {"kind": "llvm", **(host or {})}), tuple(sorted(set(architectures)))
    target = tvm.target.Target({"kind": "cuda", "arch": f"sm_{rising[0]}"}, host=cpu.tvm.host)
    return Target(name, target, cpu.machine, cpu.cpu_features, rising, compiler, assumed)


def _architectures(text: str) -> list[int]:
    if not re.fullmatch(r"sm_[1-9][0-9]{1,2}(,sm_[1-9][0-9]{1,2})*", text):
        raise InputError(f"{text!r} names no GPU architecture. Write it as in cuda:sm_87, or cuda:sm_75,sm_90.")
    return [int(part.removeprefix("sm_")) for part in text.split(",")]


def _cuda_from_json(name: str, options: dict[str, Any]) -> Target:
    host = options.get("host", "llvm")
    host = {"kind": host} if isinstance(host, str) else host
    if "arch" not in options or not isinstance(host, dict):
        raise InputError(
            'A CUDA target has an "arch", such as "sm_87", and may have a "host", which is an LLVM target.'
        )
    if host.get("kind", "llvm") != "llvm":
        raise InputError(f'The host\'s "kind" must be "llvm", not {host["kind"]!r}.')
    architectures = _architectures(str(options["arch"]))
    try:  # its other options are limits of the device, and the kernels keep within those of every GPU
        tvm.target.Target({**options, "arch": f"sm_{architectures[0]}", "host": "llvm"})
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"TVM does not accept the target {name}: {str(error).strip().splitlines()[-1]}") from None
    return cuda(name, architectures, host)


def _this_gpu() -> Target:
    try:
        return cuda("cuda", [gpu.architecture for gpu in cuda_driver.gpus()])
    except ArtifactError:
        names = ",".join(f"sm_{architecture}" for architecture in PORTABLE_GPUS)
        note = (
            f"No GPU was found here, so the target is the portable cuda:{names}. Other cards from "
            f"sm_{PORTABLE_GPUS[0]} on compile its PTX when they first load it. To name yours: --target cuda:sm_87"
        )
        return cuda(f"cuda:{names}", PORTABLE_GPUS, assumed=(note,))


def _cpu(name: str, options: dict[str, Any]) -> Target:
    options = {"mtriple": f"{platform.machine()}-linux-gnu", **options}
    machine = str(options["mtriple"]).split("-")[0]
    if machine not in _CPUINFO_NAMES:
        raise InputError(
            f"Cannot build for {options['mtriple']}: the architectures are {' and '.join(_CPUINFO_NAMES)}."
        )
    known = list(codegen.llvm_get_cpu_archlist(tvm.target.Target({"kind": "llvm", "mtriple": options["mtriple"]})))
    if (cpu := options.get("mcpu", "generic")) not in [*known, "generic"]:
        raise InputError(f"LLVM knows no {machine} CPU named {cpu!r}. {nearest_names(str(cpu), map(str, known))}")
    try:
        target = tvm.target.Target(options)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"TVM does not accept the target {name}: {str(error).strip().splitlines()[-1]}") from None
    enabled = codegen.llvm_get_cpu_features(target)
    features = tuple(sorted(flag for feature, flag in _CPUINFO_NAMES[machine].items() if feature in enabled))
    return Target(name, target.with_host(target), machine, features)


def _this_cpu() -> dict[str, Any]:
    """This CPU's model, less the extensions that a hypervisor or the kernel has switched off."""
    options = {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())}
    if (present := cpu_features()) is None:
        return options
    names = _CPUINFO_NAMES.get(platform.machine(), {})
    mattr = [f"+{feature}" for feature, flag in names.items() if flag in present]
    return {**options, "mattr": mattr + [f"-{feature}" for feature, flag in names.items() if flag not in present]}
