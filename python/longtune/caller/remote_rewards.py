"""Lets the first rank score completions with reward functions that stay in the caller's process."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from longtune.options.objects import RewardFunction
from longtune.rewards.event_loop import EventLoop
from longtune.rewards.failures import DescribedError, described
from longtune.rewards.finding import name_of

_RECORDERS = ("log_extra", "log_metric")
_Outcome = tuple[Any, dict[str, list[Any]]]  # the result, and each recorder's calls


class _StandIn:
    """Has the function's name and signature, which the judge reads."""

    def __init__(
        self, function: RewardFunction, call: Callable[[dict[str, Any]], _Outcome]
    ) -> None:
        self._call = call
        self.__name__ = name_of(function)
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
            self.__signature__ = inspect.Signature([*map(_picklable_parameter, parameters)])

    def __call__(self, /, **keywords: Any) -> Any:
        result, recorded = self._call(keywords)
        for name, calls in recorded.items():
            keywords[name].calls += calls
        return result


class RemoteRewards:
    def __init__(self) -> None:
        self._loop = EventLoop()

    def stand_in(self, function: str | RewardFunction, remote: Callable[..., Any]) -> Any:
        """A name stays a name, which the rank looks up."""
        if not callable(function):
            return function
        return _StandIn(function, remote(functools.partial(self._outcome_of, function)))

    def close(self) -> None:
        self._loop.close()

    def _outcome_of(self, function: RewardFunction, keywords: dict[str, Any]) -> _Outcome:
        try:
            result = function(**keywords)
            if inspect.isawaitable(result):
                result = self._loop.result_of(result)
            if isinstance(result, Iterator):
                result = list(result)
            return _portable(result), {name: _portable(keywords[name].calls) for name in _RECORDERS}
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise DescribedError(described(error)) from error


def _picklable_parameter(parameter: inspect.Parameter) -> inspect.Parameter:
    default = parameter.empty if parameter.default is parameter.empty else None
    return parameter.replace(default=default, annotation=parameter.empty)


def _portable(value: Any) -> Any:
    """The value in Python's own types, since the rank cannot import the caller's classes."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, dict):
        return {_portable(key): _portable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_portable, value)]
    return float(value) if hasattr(value, "__float__") else str(value)
