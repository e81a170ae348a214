"""What every command shares: how it ends."""

import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from tvm_mrcnn.errors import Error

Command = Callable[[Sequence[str] | None], int]


def run(command: Command, argv: Sequence[str] | None = None) -> NoReturn:
    """Exit with the status of `command`, turning the user's errors into one message."""
    try:
        status = command(argv)
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        status = 130
    sys.exit(status)
