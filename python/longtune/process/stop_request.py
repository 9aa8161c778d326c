"""Turns the signals that would end a run into a request to save and stop."""

import os
import signal

from longtune.process.signals import STOP_SIGNALS, Handlers


class StopRequest:
    def __init__(self) -> None:
        self._handlers = Handlers()
        self._is_signalled = False
        self._parent = os.getppid()

    def catch_signals(self) -> None:
        """Does nothing the second time, so that a second Ctrl-C still ends the process at once."""
        if not self._handlers:
            self._handlers.set(STOP_SIGNALS, self._receive)

    def catch_sigterm(self) -> None:
        self._handlers.set((signal.SIGTERM,), self._receive)

    def restore_handlers(self) -> None:
        self._handlers.restore()

    def is_made(self) -> bool:
        """The death of torchrun counts too: some signals end it before it can pass them on."""
        is_orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent
        return self._is_signalled or is_orphaned

    def _receive(self, *_: object) -> None:
        self._is_signalled = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)
