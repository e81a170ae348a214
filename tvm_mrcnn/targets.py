"""What `--target` names: a processor, as TVM builds for it and as the schedules see it."""

import functools
import json
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm.target import codegen

from tvm_mrcnn.errors import InputError, nearest_names

_X86, _ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
_PRESETS: dict[str, dict[str, Any]] = {
    "x86-64-v2": {"kind": "llvm", "mtriple": _X86, "mcpu": "x86-64-v2"},
    "x86-64-v3": {"kind": "llvm", "mtriple": _X86, "mcpu": "x86-64-v3"},
    "x86-64-v4": {"kind": "llvm", "mtriple": _X86, "mcpu": "x86-64-v4"},
    "aarch64": {"kind": "llvm", "mtriple": _ARM, "mcpu": "generic", "mattr": ["+neon"]},
}

# The extensions that LLVM may use for our kernels unasked: its name for each, and /proc/cpuinfo's.
_CPUINFO_NAMES = {
    "x86_64": {
        **{name: name for name in ("ssse3", "popcnt", "movbe", "avx", "avx2", "fma", "f16c", "bmi2", "gfni")},
        **{f"avx512{name}": f"avx512{name}" for name in ("f", "bw", "cd", "dq", "vl", "vbmi", "ifma")},
        **{f"avx512{name}": f"avx512_{name}" for name in ("vbmi2", "vnni", "bf16", "fp16", "bitalg", "vpopcntdq")},
        **{"sse4.1": "sse4_1", "sse4.2": "sse4_2", "sse4a": "sse4a", "bmi": "bmi1", "lzcnt": "abm"},
        **{"avxvnni": "avx_vnni", "fma4": "fma4", "xop": "xop"},
    },
    "aarch64": {"neon": "asimd", "dotprod": "asimddp", "fullfp16": "asimdhp", "sve": "sve", "sve2": "sve2"},
}


@dataclass(frozen=True)
class Target:
    name: str
    tvm: Any  # a tvm.target.Target, with its host
    machine: str  # as `uname -m` prints it
    cpu_features: tuple[str, ...]  # as /proc/cpuinfo spells them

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
        return {"name": self.name, "device": self.device, "machine": self.machine, "cpu_features": [*self.cpu_features]}


@functools.cache
def resolve(name: str) -> Target:
    """The target that `llvm`, a preset or a TVM target in JSON names."""
    if name == "llvm":
        return _cpu(name, _this_cpu())
    if name in _PRESETS:
        return _cpu(name, _PRESETS[name])
    if not name.lstrip().startswith("{"):
        hint = nearest_names(name, ["llvm", *_PRESETS])
        raise InputError(f"There is no target {name!r}. {hint} A TVM target in JSON serves too.")
    try:
        options = json.loads(name)
    except ValueError as error:
        raise InputError(
            f'The target is not valid JSON ({error}). Example: {{"kind": "llvm", "mcpu": "znver3"}}'
        ) from None
    if options.get("kind") != "llvm":
        raise InputError(f'The target\'s "kind" must be "llvm", not {options.get("kind")!r}.')
    return _cpu(name, options)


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
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    present = next(line for line in lines if line.startswith(("flags", "Features"))).split()
    names = _CPUINFO_NAMES.get(platform.machine(), {})
    mattr = [f"+{feature}" for feature, flag in names.items() if flag in present]
    return {**options, "mattr": mattr + [f"-{feature}" for feature, flag in names.items() if flag not in present]}
