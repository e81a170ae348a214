"""The former names of arguments, which mmcv's constructors still take."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tvm_mrcnn.torch_ops._functions import require

_Function = TypeVar("_Function", bound=Callable[..., None])


def formerly(**current_names: str) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def renaming(*args: Any, **kwargs: Any) -> None:
            for old, new in current_names.items():
                if old in kwargs:
                    require(new not in kwargs, f"{old} is the former name of {new}. Give only {new}.")
                    warnings.warn(f"{old} is deprecated. Use {new}.", DeprecationWarning, stacklevel=2)
                    kwargs[new] = kwargs.pop(old)
            function(*args, **kwargs)

        return cast(_Function, renaming)

    return decorate
