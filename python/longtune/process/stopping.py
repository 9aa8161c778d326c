"""Turns the signals that would end a run into a request to save and stop."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import TypeVar

from longtune.errors import StoppedError
from longtune.process.signals import STOP_SIGNALS, Handlers, is_main_thread

_Result = TypeVar("_Result")


class StopRequest:
    def __init__(self, *, second_ctrl_c_kills: bool = True) -> None:
        self.second_ctrl_c_kills = second_ctrl_c_kills
        self.signal: int | None = None  # the first that came
        self._is_made = False
        self._is_interruptible = False
        self._parent = os.getppid()

    def catch_signals(self) -> None:
        if self.signal is None or not self.second_ctrl_c_kills:
            _RECEIVER.add(self, STOP_SIGNALS)

    def catch_sigterm(self) -> None:
        _RECEIVER.add(self, (signal.SIGTERM,))

    def release_ctrl_c(self) -> None:
        """Between a Trainer's calls, Ctrl-C interrupts the user's code as usual."""
        _RECEIVER.remove(self, (signal.SIGINT,))

    def close(self, *, keeps_handlers: bool) -> None:
        _RECEIVER.remove(self, STOP_SIGNALS, keeps_handlers=keeps_handlers)

    def make(self, number: int | None = None) -> None:
        self._is_made = True
        self.signal = self.signal or number

    def is_made(self) -> bool:
        """The death of torchrun counts too: some signals end it before it can pass them on."""
        is_orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent
        return self._is_made or is_orphaned

    def call_interruptibly(self, function: Callable[[], _Result]) -> _Result:
        """For the user's code, which never looks at the request. Raises StoppedError at a stop."""
        try:
            try:
                self._is_interruptible = True
                if not self.is_made():
                    return function()
            finally:
                self._is_interruptible = False
        except KeyboardInterrupt:
            self.make(signal.SIGINT)
        finally:
            if self.signal is not None and is_main_thread():
                _RECEIVER.let_ctrl_c_kill()
        raise StoppedError("The run was asked to stop.")

    def interrupt_users_code(self) -> None:
        """For a signal's handler. `except Exception` does not catch a KeyboardInterrupt."""
        if self._is_interruptible:
            raise KeyboardInterrupt


class _Receiver:
    """The process's one handler for all open runs, which may end in any order."""

    def __init__(self) -> None:
        self.interrupts = True
        self._handlers = Handlers()
        self._requests: dict[int, list[StopRequest]] = {number: [] for number in STOP_SIGNALS}

    def add(self, request: StopRequest, numbers: tuple[int, ...]) -> None:
        if not is_main_thread():
            return
        for number in numbers:
            if signal.getsignal(number) not in (self._receive, signal.SIG_DFL):
                self._handlers.forget(number)  # The user has set another since.
            if request not in self._requests[number]:
                self._requests[number].append(request)
        self._handlers.set(numbers, self._receive)

    def remove(
        self, request: StopRequest, numbers: tuple[int, ...], *, keeps_handlers: bool = False
    ) -> None:
        for number in numbers:
            if request in (requests := self._requests[number]):
                requests.remove(request)
                if not requests:
                    (self._handlers.forget if keeps_handlers else self._handlers.restore)(number)

    def forget_requests(self) -> None:
        for requests in self._requests.values():
            requests.clear()

    def let_ctrl_c_kill(self) -> None:
        is_ours = signal.getsignal(signal.SIGINT) == self._receive
        if is_ours and all(each.second_ctrl_c_kills for each in self._requests[signal.SIGINT]):
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _receive(self, number: int, _: object) -> None:
        if number in self._handlers and not self._requests[number]:
            # The last run has ended on another thread, which cannot restore a handler.
            self._handlers.restore(number)
            signal.raise_signal(number)
            return
        for request in self._requests[number]:
            request.make(number)
        # Only a run that is in a call catches Ctrl-C. One run's callback may call another run.
        if self.interrupts and (in_calls := self._requests[signal.SIGINT]):
            in_calls[-1].interrupt_users_code()
        self.let_ctrl_c_kill()


_RECEIVER = _Receiver()
os.register_at_fork(after_in_child=_RECEIVER.forget_requests)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For a part of `call_interruptibly` that must not be left half done."""
    _RECEIVER.interrupts = False
    try:
        yield
    finally:
        _RECEIVER.interrupts = True
