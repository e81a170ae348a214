"""What this machine offers: its instructions, and the share of its CPUs that this process may use."""

import math
import os
from pathlib import Path, PurePosixPath

_PROC, _CGROUP = Path("/proc"), Path("/sys/fs/cgroup")

_X86_LEVELS = {
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "x86-64-v3": {"avx2", "fma", "bmi2", "f16c", "movbe"},
}


def cpu_features() -> set[str] | None:
    """The CPU's flags, as /proc/cpuinfo spells them, or None where it does not list them."""
    flags = _cpu_field("Features" if os.uname().machine == "aarch64" else "flags")
    return None if flags is None else set(flags.split())


def cpu_name() -> str:
    return _cpu_field("model name") or _cpu_field("Model") or os.uname().machine


def _cpu_field(label: str) -> str | None:
    for line in _text(_PROC / "cpuinfo").splitlines():
        name, _, value = line.partition(":")
        if name.strip() == label:
            return value.strip()
    return None


def suitable_target() -> str:
    """A `--target` whose code runs here."""
    machine = os.uname().machine
    if machine != "x86_64":
        return machine
    features = cpu_features() or set()
    return next((name for name, needed in _X86_LEVELS.items() if needed <= features), "x86-64-v2")


def default_threads() -> int:
    """A thread per CPU that affinity and container quotas allow, or fewer if the environment asks for that."""
    limits = [len(os.sched_getaffinity(0)), *_cpu_quotas()]
    asked = (os.environ.get("TVM_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")).partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        limits.append(int(asked))
    return min(limits)


def _cpu_quotas() -> list[int]:
    """The CPU limits of this process's control groups and their ancestors, in whole CPUs."""
    quotas = []
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        if not controllers:  # version 2
            root, files = _CGROUP, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = _CGROUP / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for folder in (group, *group.parents):
            words = [word for file in files for word in _text(root / folder / file).split()]
            if len(words) == 2 and words[0].isdecimal():  # no limit is "max" or -1
                # Rounded down: the threads of a kernel wait for each other, so one that is throttled stalls them all.
                quotas.append(max(1, math.floor(int(words[0]) / int(words[1]))))
    return quotas


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
