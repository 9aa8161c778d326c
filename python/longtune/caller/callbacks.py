"""Calls the user's callbacks after a step, and gathers what they ask for."""

import reprlib
from typing import Any

from longtune.errors import InputError, LongtuneError
from longtune.options.objects import Metrics
from longtune.rewards.failures import described
from longtune.rewards.finding import name_of

_WISHES = ("evaluate", "save", "stop")


class Callbacks:
    def __init__(self, functions: list[Any]) -> None:
        for each in functions:
            if not callable(each) or _is_of_transformers(each):
                raise InputError(
                    f"callbacks has {reprlib.repr(each)}. Here a callback is a function of a "
                    "step's metrics, and not a TrainerCallback."
                )
        self._functions = functions
        self.exit: SystemExit | None = None  # It must wait until the step is saved.

    def __call__(self, metrics: Metrics) -> list[str]:
        wishes = []
        for function in self._functions:
            try:
                result = function(dict(metrics))
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                self.exit = error if isinstance(error, SystemExit) else None
                raise LongtuneError(
                    f"The callback {name_of(function)} raised {described(error)}."
                ) from error
            wishes += _wishes_in(result, name_of(function))
        return wishes


def _is_of_transformers(callback: object) -> bool:
    kind = callback if isinstance(callback, type) else type(callback)
    return hasattr(kind, "on_step_end")


def _wishes_in(result: object, name: str) -> list[str]:
    """A lambda returns whatever its call does, so only words and True count as an answer."""
    items = result if isinstance(result, list | tuple | set | frozenset) else [result]
    words = [item for item in items if isinstance(item, str) or item is True]
    if not set(words) <= set(_WISHES):
        raise LongtuneError(
            f"The callback {name} returned {reprlib.repr(result)}. Return None, or any of "
            f"{', '.join(map(repr, _WISHES))}."
        )
    return [str(word) for word in words]
