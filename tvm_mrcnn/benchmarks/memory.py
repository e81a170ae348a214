"""This process's resident memory, as Linux accounts for it. Mapped files count once they are read."""

import contextlib
from pathlib import Path


def resident_bytes() -> int:
    return _status("VmRSS")


def peak_bytes() -> int:
    # getrusage's figure would start from the parent's.
    return _status("VmHWM")


def reset_peak() -> None:
    """Where the kernel refuses, the peak stays that of the whole process, which is never too low."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _status(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024
