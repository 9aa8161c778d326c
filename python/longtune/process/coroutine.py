"""Pauses and resumes a call that is deep inside the engine, by giving it a thread of its own."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from longtune.process.signals import SECONDS_BETWEEN_LOOKS


class Turn(NamedTuple):
    """How the work's turn has ended."""

    value: Any = None  # what it paused with, or else returned
    is_last: bool = False
    error: BaseException | None = None


class Coroutine:
    """The work runs only while a caller waits in `resume`.

    It hands its calls of Python code back to that caller's thread. So signal handlers, a notebook's
    output and the user's objects behave as if there were no second thread.
    """

    def __init__(self, work: Callable[[], Any], on_interruption: Callable[[], None]) -> None:
        """`on_interruption` asks the work to end soon, if a signal handler raises in `resume`."""
        self.interruption: BaseException | None = None  # The second one is raised at once.
        self._on_interruption = on_interruption
        # It stays until it is answered, since a KeyboardInterrupt could lose a queue's item.
        self._request: Turn | Callable[[], Any] | None = None
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[work], name="longtune", daemon=True)
        self._thread.start()

    def resume(self, value: Any = None) -> Turn:
        """Makes `pause` return the value, and waits for the next. Raises what the work raises."""
        turn = None
        is_answered = False
        while turn is None:
            try:
                if not is_answered:
                    self._request, is_answered = None, True
                    self._answers.put((value, None))
                turn = self._serve_calls()
            except BaseException as error:
                if self.interruption is not None:
                    raise
                self.interruption = error
                self._on_interruption()
        if turn.is_last:
            self._thread.join()
        if turn.error is not None:
            raise turn.error
        return turn

    def pause(self, value: Any) -> Any:
        return self._ask(Turn(value))

    def call_in_caller(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        return self._ask(functools.partial(function, *arguments))

    def _serve_calls(self) -> Turn:
        while not isinstance(request := self._request, Turn):
            if request is None:
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=SECONDS_BETWEEN_LOOKS)
                continue
            try:
                answer: tuple[Any, BaseException | None] = request(), None
            except BaseException as error:
                answer = None, error
            self._request = None
            self._answers.put(answer)
        return request

    def _post(self, request: Turn | Callable[[], Any]) -> None:
        self._request = request
        self._bell.put(None)

    def _ask(self, request: Turn | Callable[[], Any]) -> Any:
        self._post(request)
        value, error = self._answers.get()
        if error is not None:
            raise error
        return value

    def _run(self, work: Callable[[], Any]) -> None:
        self._answers.get()
        try:
            self._post(Turn(work(), is_last=True))
        except BaseException as error:
            self._post(Turn(is_last=True, error=error))
