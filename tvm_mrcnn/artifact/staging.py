"""Hidden folders in which output is prepared. Each is locked while in use, which tells it from what a kill left."""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

_NAME = re.compile(r"\.(.*)\.[0-9a-f]{8}\.tmp", re.DOTALL)
_INSIDE = "tvm_mrcnn"

# Held while output takes its place, which `discard_all` must not cut short.
finishing = threading.RLock()
_discards: dict[Path, list[Path]] = {}  # for each that is in use, the parents that were made for it, innermost first
os.register_at_fork(after_in_child=_discards.clear)


def is_staging(path: Path) -> bool:
    match = _NAME.fullmatch(path.name)
    return bool(match and match[1] == _INSIDE)


def beside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name[:50]}.{secrets.token_hex(4)}.tmp")


@contextlib.contextmanager
def new_for(folder: Path) -> Iterator[Path]:
    """Inside `folder` if that exists, since only there is it sure to be on the same file system, and writable."""
    _sweep(folder, _INSIDE)
    _sweep(folder.parent, folder.name[:50])
    path = beside(folder / _INSIDE if folder.exists() else folder)
    _discards[path] = [parent for parent in path.parents if not parent.exists()]
    try:
        path.mkdir(parents=True)
        with _locked(path):
            yield path
    finally:
        _discard(path)
        del _discards[path]


def in_use() -> bool:
    return bool(_discards)


def discard_all() -> None:
    """For a process that is about to end without unwinding. Nothing is finished afterwards."""
    finishing.acquire()
    for path in list(_discards):
        _discard(path)


def _discard(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        for parent in _discards.get(path, ()):
            parent.rmdir()


def _sweep(place: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        for path in list(place.iterdir()):
            if (match := _NAME.fullmatch(path.name)) and match[1] == name and path.is_dir():
                with contextlib.suppress(OSError), _locked(path) as abandoned:
                    if abandoned:
                        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """False if another process has the lock, or the file system has no locks on folders."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        held = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        yield held
    finally:
        os.close(descriptor)
