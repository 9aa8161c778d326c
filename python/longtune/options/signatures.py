"""Shows a function's typed keywords to tools that read signatures at run time."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def spelled_out(function: _Function) -> _Function:
    """Lists the keywords of `**options: Unpack[...]` one by one, for `help` and for notebooks."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    [keywords] = typing.get_args(rest.annotation)
    listed = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=..., annotation=kind)
        for name, kind in sorted(keywords.__annotations__.items())
    ]
    parameters = [*own, *listed, rest.replace(annotation=Any)]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function
