"""Pauses and resumes a call that is deep inside the engine, by giving it a thread of its own."""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple


class Turn(NamedTuple):
    """How the work's turn has ended."""

    value: Any  # what it paused with, or else returned
    is_last: bool


@dataclass
class _Call:
    function: Callable[[], Any]
    outcome: Future[Any]

    def make(self) -> None:
        try:
            self.outcome.set_result(self.function())
        except BaseException as error:
            self.outcome.set_exception(error)


class Coroutine:
    """The work runs only while a caller waits in `resume`.

    It hands its calls of Python code back to that caller's thread. So signal handlers, a notebook's
    output and the user's objects behave as if there were no second thread.
    """

    def __init__(self, work: Callable[[], Any], on_interruption: Callable[[], None]) -> None:
        """`on_interruption` asks the work to end soon, if a signal handler raises in `resume`."""
        self._on_interruption = on_interruption
        self._to_caller: queue.SimpleQueue[_Call | Turn | BaseException] = queue.SimpleQueue()
        self._to_work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.interruption: BaseException | None = None  # the first
        self._thread = threading.Thread(target=self._run, args=[work], name="longtune", daemon=True)
        self._thread.start()

    def resume(self, value: Any = None) -> Turn:
        """Makes `pause` return the value, and waits for the next. Raises what the work raises."""
        self._to_work.put(value)
        while isinstance(message := self._next_message(), _Call):
            message.make()
        if isinstance(message, Turn) and not message.is_last:
            return message
        self._thread.join()
        if isinstance(message, BaseException):
            raise message
        return message

    def pause(self, value: Any) -> Any:
        self._to_caller.put(Turn(value, is_last=False))
        return self._to_work.get()

    def call_in_caller(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        call = _Call(functools.partial(function, *arguments), Future())
        self._to_caller.put(call)
        return call.outcome.result()

    def _next_message(self) -> _Call | Turn | BaseException:
        while True:
            try:
                return self._to_caller.get()
            except BaseException as error:
                if self.interruption is not None:
                    raise
                self.interruption = error
                self._on_interruption()

    def _run(self, work: Callable[[], Any]) -> None:
        self._to_work.get()
        try:
            self._to_caller.put(Turn(work(), is_last=True))
        except BaseException as error:
            self._to_caller.put(error)
