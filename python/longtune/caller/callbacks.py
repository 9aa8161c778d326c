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
            if not callable(each):
                raise InputError(
                    f"callbacks has a {type(each).__name__}, which cannot be called. Here a "
                    "callback is a function of a step's metrics, and not a TrainerCallback."
                )
        self._functions = functions
        self.raised: BaseException | None = None

    def __call__(self, metrics: Metrics) -> list[str]:
        wishes = []
        for function in self._functions:
            try:
                result = function(dict(metrics))
            except BaseException as error:  # Even sys.exit must wait until the step is saved.
                self.raised = error
                raise LongtuneError(
                    f"The callback {name_of(function)} raised {described(error)}."
                ) from error
            wishes += _wishes_in(result, name_of(function))
        return wishes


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
