"""Writing an artifact's folder, whole or not at all."""

import contextlib
import ctypes
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tvm_mrcnn.artifact import staging
from tvm_mrcnn.artifact.manifest import FORMAT, LIBRARY, MANIFEST, RECORD, WEIGHTS, read_json
from tvm_mrcnn.errors import ArtifactError, Error

_FILES = {MANIFEST, LIBRARY, WEIGHTS, RECORD}
_LOST_AND_FOUND = "lost+found"  # which an empty file system has


def entries(folder: Path) -> list[Path]:
    """What a folder holds, less that which belongs to neither the user nor the finished output."""
    return sorted(path for path in folder.iterdir() if path.name != _LOST_AND_FOUND and not staging.is_staging(path))


def check_replaceable(folder: Path) -> None:
    """Raise unless `folder` is absent, empty, or an artifact with nothing else in it."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ArtifactError(f"{folder} is a file. Give -o a new folder, or an artifact to replace.")
    names = {path.name for path in entries(folder) if not path.is_dir()}
    if not entries(folder):
        return
    if not _is_artifact(folder, names):
        raise ArtifactError(f"{folder} is not empty and not an artifact, so it is left alone. Give -o a new folder.")
    if foreign := [path.name for path in entries(folder) if path.name not in names & _FILES]:
        raise ArtifactError(
            f"{folder} holds files that are not the artifact's ({', '.join(foreign[:5])}), so it is left alone. "
            "Move them out, or give -o a new folder."
        )


def _is_artifact(folder: Path, names: set[str]) -> bool:
    """A damaged one counts, since recompiling is its cure."""
    if MANIFEST not in names:  # as after a kill while files were moved one by one
        return names >= _FILES - {MANIFEST} or (bool(names) and any(map(staging.is_staging, folder.iterdir())))
    try:
        return read_json(folder / MANIFEST).get("format") == FORMAT or names >= _FILES
    except ValueError:
        with (folder / MANIFEST).open("rb") as file:
            return names >= {LIBRARY, WEIGHTS} or FORMAT.encode() in file.read(100)


@contextlib.contextmanager
def replacing(folder: Path, check: Callable[[Path], None] = check_replaceable) -> Iterator[Path]:
    """Yield an empty folder whose content becomes that of `folder`, whole, if the block ends without an error."""
    folder = folder.resolve()
    check(folder)
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(staging.new_for(folder))
            (new := scratch / "new").mkdir()
        except OSError as error:
            place = folder if folder.exists() else folder.parent
            raise ArtifactError(f"Cannot write in {place} ({error.strerror}). Give -o another folder.") from None
        try:
            yield new
        except Exception as error:
            if full := _full_disk(error, new):
                raise ArtifactError(full.format(folder)) from None
            raise
        with staging.finishing:
            check(folder)
            if not folder.exists():
                new.rename(folder)
            else:
                for name in {path.name for path in entries(folder)} & {path.name for path in new.iterdir()}:
                    _inherit(folder / name, new / name)
                if not _swapped(new, folder):
                    _move_in(new, folder, scratch / "old")


def _full_disk(error: Exception, new: Path) -> str | None:
    """A message, if that is the cause. The linker and LLVM report it in their own words, and do not say which disk."""
    words = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)]
    if isinstance(error, Error) or not any(text in str(error) for text in words):
        return None
    if (named := getattr(error, "filename", None)) and new not in Path(os.fsdecode(named)).parents:
        return None
    if shutil.disk_usage(tempfile.gettempdir()).free < min(shutil.disk_usage(new).free, 1 << 26):
        return "The disk for temporary files is full, so {} was not written. Free some space, or set TMPDIR."
    return "The disk is full, so {} was not written. Free some space, or give -o a folder on another disk."


def _inherit(old: Path, new: Path) -> None:
    """The owner where that is allowed, the permissions and the access lists."""
    with contextlib.suppress(OSError):
        os.chown(new, -1, old.stat().st_gid)
        os.chown(new, old.stat().st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)
        os.utime(new)


def _swapped(new: Path, folder: Path) -> bool:
    """Put `new` in the place of `folder` in one step, unless the folder itself must stay, or cannot be moved."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if not renameat2 or not entries(folder) or (folder / _LOST_AND_FOUND).exists() or folder.samefile("."):
        return False
    aside = staging.beside(folder)
    try:
        new.rename(aside)
    except OSError:  # the folder is a mount point, or its parent is read-only
        return False
    try:
        _inherit(folder, aside)
        at_cwd, rename_exchange = -100, 2
        if renameat2(at_cwd, os.fsencode(aside), at_cwd, os.fsencode(folder), rename_exchange) == 0:
            return True
        aside.rename(new)
        return False
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _move_in(new: Path, folder: Path, old: Path) -> None:
    """File by file. The manifest leaves first and arrives last, so nobody loads a mixture."""
    old.mkdir()
    moves = [(path, old / path.name) for path in sorted(entries(folder), key=lambda path: path.name != MANIFEST)]
    moves += [(path, folder / path.name) for path in sorted(new.iterdir(), key=lambda path: path.name == MANIFEST)]
    begun = 0
    try:
        for source, target in moves:
            begun += 1
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves[:begun]):
            if not os.path.lexists(source):
                target.rename(source)
        raise
