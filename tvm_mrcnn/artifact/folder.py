"""Writing an artifact's folder, whole or not at all."""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from tvm_mrcnn.artifact.manifest import FORMAT, MANIFEST
from tvm_mrcnn.errors import ArtifactError


def check_replaceable(folder: Path) -> None:
    """Raise unless `folder` is absent, empty, or an artifact with nothing else in it."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ArtifactError(f"{folder} is a file. Give -o a new folder, or an artifact to replace.")
    names = {path.name for path in folder.iterdir()}
    if not names:
        return
    try:
        content = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        own = {MANIFEST, *content["files"]} if content["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        own = None
    if own is None:
        raise ArtifactError(f"{folder} is not empty and not an artifact, so it is left alone. Give -o a new folder.")
    if foreign := sorted(names - own):
        raise ArtifactError(
            f"{folder} holds files that are not the artifact's ({', '.join(foreign[:5])}), so it is left alone. "
            "Move them out, or give -o a new folder."
        )


@contextlib.contextmanager
def replacing(folder: Path, check: Callable[[Path], None] = check_replaceable) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder`, whole, if the block ends without an error."""
    folder = folder.resolve()
    check(folder)
    staging = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.tmp")
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise ArtifactError(f"Cannot write in {folder.parent} ({error.strerror}). Give -o another folder.") from None
    try:
        yield staging
        check(folder)
        if folder.exists():
            _exchange(staging, folder)
        else:
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders, in one step where the file system can."""
    at_cwd, rename_exchange = -100, 2
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 and renameat2(at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), rename_exchange) == 0:
        return
    aside = first.with_suffix(".old")
    second.rename(aside)
    try:
        first.rename(second)
    except BaseException:
        aside.rename(second)
        raise
    aside.rename(first)
