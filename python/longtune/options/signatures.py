"""Shows a function's typed keywords to tools that read signatures at run time."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def spelled_out(function: _Function) -> _Function:
    """Lists the keywords of `**options: Unpack[...]` one by one, for `help` and for notebooks.

    A function with overloads gets the keywords of them all.
    """
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    keywords: dict[str, Any] = {}
    for form in reversed(typing.get_overloads(function) or [function]):
        [typed] = typing.get_args(form.__annotations__[rest.name])
        keywords |= typed.__annotations__
    listed = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=..., annotation=kind)
        for name, kind in sorted(keywords.items())
    ]
    parameters = [*own, *listed, rest.replace(annotation=Any)]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function
