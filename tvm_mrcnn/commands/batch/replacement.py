"""Writes a file under another name, so that an earlier one is lost only to a complete new one."""

import contextlib
import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tvm_mrcnn.system.terminal import say

# A file that is mounted by itself, or whose folder is another's, can be written and cannot be renamed over.
_FIXED = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM, errno.EROFS)


class Replacement:
    """Write to `partial`, then `settle` or `discard` it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._direct = path.exists() and not path.is_file()  # a pipe or a device is written to, not replaced
        self.partial = path if self._direct else beside(path, "partial")

    def settle(self, complete: bool = True) -> None:
        """What an unfinished run wrote is kept too. It takes the name only where there is no earlier file to lose."""
        if self._direct or not self.partial.exists():
            return
        if not complete and self.path.is_file() and self.path.stat().st_size:
            say(f"{self.path} is unchanged, since the run did not finish. The results so far are in {self.partial}.")
            return
        target = self.path.resolve()
        with contextlib.suppress(OSError):  # there is no earlier file, or its owner is not ours to choose
            shutil.copymode(target, self.partial)
            os.chown(self.partial, -1, target.stat().st_gid)
            os.chown(self.partial, target.stat().st_uid, -1)
        try:
            self._move(target)
        except OSError:
            say(f"{self.path} could not be written. Its new content is in {self.partial}.")
            raise
        if not complete:
            say(f"The run did not finish. The results so far are in {self.path}.")

    def discard(self) -> None:
        if not self._direct:
            self.partial.unlink(missing_ok=True)

    def _move(self, target: Path) -> None:
        try:
            self.partial.replace(target)
        except OSError as error:
            if error.errno not in _FIXED:
                raise
            with naming(self.path):
                shutil.copyfile(self.partial, target)
            self.partial.unlink()


def beside(path: Path, suffix: str) -> Path:
    """An unused name in the folder of `path`, which is created; or among the temporary files, if that is read-only."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = path.parent if os.access(path.parent, os.W_OK) else Path(tempfile.gettempdir())
    return folder / f"{path.name[:50]}.{secrets.token_hex(4)}.{suffix}"


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error in writing names no file, or a temporary one. Give it the name that the user knows."""
    try:
        yield
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write to. If the block ends without an error and wrote that file, it takes the place."""
    replacement = Replacement(path)
    try:
        with naming(path):
            yield replacement.partial
    except BaseException:
        replacement.discard()
        raise
    replacement.settle()
