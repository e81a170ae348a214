"""Exported and converted models on disk. Each is named after all that it depends on, and appears whole."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from tvm_mrcnn.system import cache, host


def root() -> Path:
    return cache.folder("bench")


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def machine_key(*parts: object) -> str:
    """For a file that holds a choice of instructions."""
    return key(sorted(host.cpu_features() or ()), os.environ.get("ONEDNN_MAX_CPU_ISA"), *parts)


def cached(path: Path, write: Callable[[Path], object]) -> Path:
    """`path`, after `write` has made it under another name if it was missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            write(Path(staging, path.name))
            Path(staging, path.name).replace(path)
    return path
