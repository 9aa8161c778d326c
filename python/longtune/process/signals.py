"""Installs signal handlers for a while, and then restores the earlier ones."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from longtune.errors import StoppedError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
INTERRUPTED = 128 + signal.SIGINT


def ignores_hang_ups() -> bool:
    """Whether SIGHUP is ignored, as under nohup."""
    return signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def on_parents_death(number: int) -> None:
    """Has the kernel send this process the signal when its parent dies."""
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Handlers:
    """Restorable signal handlers. Does nothing off the main thread, where Python allows none."""

    def __init__(self) -> None:
        self._before: dict[int, Any] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._before

    def remember(self, numbers: Iterable[int]) -> None:
        if _is_main_thread():
            self._before = {number: signal.getsignal(number) for number in numbers} | self._before

    def set(self, numbers: tuple[int, ...], handler: Callable[..., object]) -> None:
        self.remember(numbers)
        for number in self._before.keys() & numbers:
            if _is_main_thread() and (number != signal.SIGHUP or not ignores_hang_ups()):
                signal.signal(number, handler)

    def restore(self, *only: int) -> None:
        if not _is_main_thread():
            return
        for number in self._before.keys() & (only or self._before):
            signal.signal(number, self._before.pop(number) or signal.SIG_DFL)


@contextlib.contextmanager
def stopping_at_once() -> Iterator[None]:
    """Makes a stop signal raise StoppedError at once, while there is no work to save."""

    def stop(*_: object) -> None:
        raise StoppedError("Stopped while the data was read.")

    handlers = Handlers()
    handlers.set((signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP), stop)
    try:
        yield
    finally:
        handlers.restore()


class StopRequest:
    """Turns the signals that would end a run into a request to save and stop."""

    def __init__(self) -> None:
        self._handlers = Handlers()
        self._is_made = False
        self.signal: int | None = None  # the first that came
        self._parent = os.getppid()

    def catch_signals(self) -> None:
        """Does nothing after a signal, so that a second Ctrl-C still ends the process at once."""
        if self.signal is None:
            self._handlers.set(STOP_SIGNALS, self._receive)

    def catch_sigterm(self) -> None:
        self._handlers.set((signal.SIGTERM,), self._receive)

    def restore_handlers(self) -> None:
        self._handlers.restore()

    def release_ctrl_c(self) -> None:
        """While the user's own code runs, Ctrl-C interrupts it as usual."""
        self._handlers.restore(signal.SIGINT)

    def make(self) -> None:
        self._is_made = True

    def is_made(self) -> bool:
        """The death of torchrun counts too: some signals end it before it can pass them on."""
        is_orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent
        return self._is_made or is_orphaned

    def _receive(self, number: int, _: object) -> None:
        self.make()
        self.signal = self.signal or number
        if signal.SIGINT in self._handlers:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
