"""The one folder in which all that can be made again is kept."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path


def folder(part: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "tvm_mrcnn" / part


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def kept(part: str, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returned for this key before, in any process. A damaged entry is made again."""
    path = folder(part) / digest(key.encode())
    with contextlib.suppress(OSError):
        checksum, _, entry = path.read_bytes().partition(b"\n")
        if checksum == digest(entry).encode():
            return entry
    _write(path, entry := make())
    return entry


def _write(path: Path, entry: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            (staged := Path(staging, path.name)).write_bytes(digest(entry).encode() + b"\n" + entry)
            staged.replace(path)
    except OSError as error:
        warnings.warn(
            f"Cannot keep kernels in {path.parent} ({error.strerror}), so each process compiles them anew. "
            "Set XDG_CACHE_HOME to a folder that can be written.",
            stacklevel=1,
        )
