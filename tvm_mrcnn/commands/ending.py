"""What every command shares: how it ends."""

import errno
import os
import select
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from tvm_mrcnn.commands.signals import Signals
from tvm_mrcnn.errors import Error
from tvm_mrcnn.system import optional
from tvm_mrcnn.system.terminal import say

Command = Callable[[Sequence[str] | None], int]

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), " Free some space, or write to another disk."),
    **dict.fromkeys((errno.EACCES, errno.EROFS), " Change the permissions, or use another place."),
}


def run(command: Command, argv: Sequence[str] | None = None) -> NoReturn:
    """Exit with the status of `command`, turning the user's errors into one message."""
    message = None
    with Signals() as signals:
        try:
            status = command(argv)
        except (Exception, KeyboardInterrupt) as error:
            # Native code passes an interruption on as any error that it likes.
            if signals.received or isinstance(error, KeyboardInterrupt):
                message, status = "interrupted", 128 + (signals.received or signal.SIGINT)
            elif isinstance(error, BrokenPipeError) and _output_is_closed():  # as by `head`, which is no fault
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes it once more at exit
                status = 141
            elif isinstance(error, ModuleNotFoundError) and (package := optional.missing_package(error)):
                message, status = f"error: This needs {package}, which is missing. {optional.advice(package)}", 1
            elif isinstance(error, Error | OSError | MemoryError):
                message, status = f"error: {_describe(error)}", 1
            else:
                raise
    # A line break in a user's text must not pass for a line of ours, so later lines are indented.
    for line in message.replace("\n", "\n  ").split("\n") if message else ():
        say(line)
    sys.exit(status)


def _output_is_closed() -> bool:
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError) and not isinstance(error, Error):
        return f"Out of memory{f' ({error})' if str(error) else ''}. Free some, or use smaller images."
    if not isinstance(error, OSError) or not error.errno or not error.strerror:
        return str(error)
    return f"{f'{error.filename}: ' if error.filename else ''}{error.strerror}.{_REMEDIES.get(error.errno, '')}"
