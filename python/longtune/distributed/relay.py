"""Lets a launched rank call functions that stay in the launcher's process.

They talk over a Unix socket in the launch's folder, which only this user can enter.
"""

import contextlib
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from longtune.errors import LongtuneError
from longtune.process import stopping

_SOCKET = "relay"
_to_launcher: list[Connection] = []  # in the first rank, once it has connected


class LauncherGoneError(LongtuneError):
    """The program that started the ranks has ended."""


@dataclass(frozen=True)
class Remote:
    """Stands for a function in the rank. Its arguments and its result must be picklable."""

    number: int

    def __call__(self, *arguments: Any) -> Any:
        [connection] = _to_launcher
        call = pickle.dumps((self.number, arguments))
        try:
            with stopping.uninterrupted():  # The next call would get this one's answer.
                connection.send_bytes(call)
                result, error = pickle.loads(connection.recv_bytes())
        except (OSError, EOFError):
            raise LauncherGoneError("The program that started this run has ended.") from None
        if error is not None:
            raise error
        return result


def connect(folder: Path) -> None:
    """Does nothing if the launcher has no functions to offer."""
    if (folder / _SOCKET).exists():
        with socket.socket(socket.AF_UNIX) as own, _address_in(folder) as address:
            own.connect(address)
            _to_launcher.append(Connection(own.detach()))


class Relay:
    """The launcher's side. A function's LongtuneError goes to the rank, and others are raised."""

    def __init__(self) -> None:
        self._functions: list[Callable[..., Any]] = []
        self._listener: socket.socket | None = None
        self._connection: Connection | None = None

    def remote(self, function: Callable[..., Any]) -> Remote:
        self._functions.append(function)
        return Remote(len(self._functions) - 1)

    def listen_in(self, folder: Path) -> None:
        if self._functions:
            with _address_in(folder) as address:
                self._listener = socket.create_server(address, family=socket.AF_UNIX)

    def serve_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self._connection is not None:
                self._answer_a_call(self._connection, left)
            elif self._listener is None:
                time.sleep(left)
            elif wait([self._listener], left):
                self._connection = Connection(self._listener.accept()[0].detach())

    def close(self) -> None:
        for end in (self._listener, self._connection):
            if end is not None:
                end.close()
        self._listener = self._connection = None

    def _answer_a_call(self, connection: Connection, seconds: float) -> None:
        try:
            if not connection.poll(seconds):
                return
            number, arguments = pickle.loads(connection.recv_bytes())
        except (OSError, EOFError):  # The rank has ended, and the launcher finds out how.
            self.close()
            return
        try:
            outcome = pickle.dumps((self._functions[number](*arguments), None))
        except LongtuneError as error:
            outcome = pickle.dumps((None, error))
        with contextlib.suppress(OSError):
            connection.send_bytes(outcome)


@contextlib.contextmanager
def _address_in(folder: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, so this one goes through the folder's descriptor."""
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{_SOCKET}"
    finally:
        os.close(descriptor)
