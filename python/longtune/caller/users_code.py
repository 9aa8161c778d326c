"""Calls the user's code in the middle of a run."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from longtune.errors import LongtuneError
from longtune.process.stopping import StopRequest
from longtune.process.working_folder import WorkingFolder

_Result = TypeVar("_Result")


class UsersCode:
    def __init__(self, stop: StopRequest) -> None:
        self.folder = WorkingFolder()
        # The exception behind a failed call. Only the error's message passes through the engine.
        self.raised: BaseException | None = None
        self._stop = stop

    def call(self, function: Callable[..., _Result], /, *arguments: Any) -> _Result:
        self.folder.go_to_users()
        try:
            return function(*arguments)
        except LongtuneError as error:
            self.raised = error.__cause__
            raise
        finally:
            self.folder.go_to_runs()

    def call_between_steps(self, function: Callable[..., _Result], /, *arguments: Any) -> _Result:
        """The engine can save here, so a stop signal ends the call with StoppedError."""
        work = functools.partial(function, *arguments)
        return self.call(lambda: self._stop.call_interruptibly(work))
