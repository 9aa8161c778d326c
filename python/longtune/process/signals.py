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
# A signal that reaches another thread wakes nobody, and only the main thread runs its handler.
SECONDS_BETWEEN_LOOKS = 0.1


def ignores_hang_ups() -> bool:
    """Whether SIGHUP is ignored, as under nohup."""
    return signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def on_parents_death(number: int) -> None:
    """Has the kernel send this process the signal when its parent dies."""
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, number)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Handlers:
    """Restorable signal handlers. Does nothing off the main thread, where Python allows none."""

    def __init__(self) -> None:
        self._before: dict[int, Any] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._before

    def remember(self, numbers: Iterable[int]) -> None:
        if is_main_thread():
            self._before = {number: signal.getsignal(number) for number in numbers} | self._before
            _unrestored[self] = None

    def forget(self, number: int) -> None:
        """Leaves the signal's present handler in place."""
        self._before.pop(number, None)
        if not self._before:
            _unrestored.pop(self, None)

    def set(self, numbers: tuple[int, ...], handler: Callable[..., object]) -> None:
        self.remember(numbers)
        for number in self._before.keys() & numbers:
            if is_main_thread() and (number != signal.SIGHUP or not ignores_hang_ups()):
                signal.signal(number, handler)

    def restore(self, *only: int) -> None:
        if not is_main_thread():
            return
        for number in self._before.keys() & (only or self._before):
            signal.signal(number, self._before[number] or signal.SIG_DFL)
            self.forget(number)


_unrestored: dict[Handlers, None] = {}  # the oldest first
_forking = threading.local()


def _hold_signals() -> None:
    """Python would drop a signal that reaches a child before its handlers are restored."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if _unrestored else ())


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_in_child() -> None:
    """A child has no run to save, and its parent counts on SIGTERM to end it."""
    for handlers in reversed([*_unrestored]):
        handlers.restore()
    _release_signals()


os.register_at_fork(
    before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_in_child
)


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
