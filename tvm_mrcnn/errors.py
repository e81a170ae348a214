"""Errors that are the user's to fix. Commands print them without a traceback."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Base of every error that tvm_mrcnn raises on purpose. The message names the cause and the way out."""


class CheckpointError(Error):
    """A checkpoint or its config cannot be read, or holds a model that is not supported."""


class ArtifactError(Error):
    """An artifact is damaged, cannot be written, or cannot run on this machine."""


class InputError(Error, ValueError):
    """An argument, a setting or an image is not usable."""


class OutOfMemoryError(Error, MemoryError):
    """One image needs more memory than there is. The model can still run others."""


def nearest_names(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names closest to a mistyped one, or all of them."""
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=3, cutoff=0.6)
    return f"Did you mean {' or '.join(close)}?" if close else f"Known names: {', '.join(names)}."
