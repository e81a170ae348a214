"""What every command shares: how it ends."""

import errno
import os
import select
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from tvm_mrcnn.errors import Error

Command = Callable[[Sequence[str] | None], int]

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), " Free some space, or write to another disk."),
    **dict.fromkeys((errno.EACCES, errno.EROFS), " Change the permissions, or use another place."),
}


def run(command: Command, argv: Sequence[str] | None = None) -> NoReturn:
    """Exit with the status of `command`, turning the user's errors into one message."""
    try:
        status = command(argv)
    except (Error, OSError) as error:
        if isinstance(error, BrokenPipeError) and _output_is_closed():  # as by `head`, which is no fault
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes it once more at exit
            sys.exit(141)
        print(f"error: {_describe(error)}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        status = 130
    sys.exit(status)


def _output_is_closed() -> bool:
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _describe(error: Exception) -> str:
    if not isinstance(error, OSError) or not error.errno or not error.strerror:
        return str(error)
    return f"{f'{error.filename}: ' if error.filename else ''}{error.strerror}.{_REMEDIES.get(error.errno, '')}"
