"""Keeps a run alive when standard output or error is closed, full or has lost its reader."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from longtune.errors import MachineError

_NAMES = ("stdout", "stderr")


class _TolerantStream:
    """Replaces sys.stdout or sys.stderr, so that libraries' writes cannot fail either."""

    def __init__(self, stream: Any) -> None:
        self.failure: Exception | None = None  # the most recent
        self.is_closed = stream is None or getattr(stream, "closed", False)
        self._stream = open(os.devnull, "w") if self.is_closed else stream  # noqa: SIM115

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try("write", text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._try("flush")

    def drop_unwritten(self) -> None:
        """Discards buffered text that Python would retry at exit, and then exit with 120."""
        self.failure = None
        self.flush()
        if self.failure is None:
            return
        with (
            contextlib.suppress(OSError, ValueError, AttributeError),
            open(os.devnull, "w") as null,
        ):
            number = self._stream.fileno()
            original = os.dup(number)
            os.dup2(null.fileno(), number)
            self.flush()
            os.dup2(original, number)
            os.close(original)

    def _try(self, method: str, *arguments: str) -> None:
        try:
            getattr(self._stream, method)(*arguments)
        except (OSError, ValueError) as error:
            self.failure = error


def tolerate_errors() -> dict[str, Any]:
    """Makes both streams tolerant from now on. Returns the streams that it replaced, by name."""
    # A closed descriptor's number would go to the next file opened, and the prints with it.
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
    streams = {name: getattr(sys, name) for name in _NAMES}
    replaced = {
        name: each for name, each in streams.items() if not isinstance(each, _TolerantStream)
    }
    for name, stream in replaced.items():
        setattr(sys, name, _TolerantStream(stream))
    return replaced


@contextlib.contextmanager
def tolerating_errors() -> Iterator[None]:
    """The same during one call from the user's program, which then gets its own streams back."""
    replaced = tolerate_errors()
    try:
        yield
    finally:
        for name, stream in replaced.items():
            if isinstance(ours := getattr(sys, name), _TolerantStream):
                ours.drop_unwritten()
                setattr(sys, name, stream)


def check_output() -> bool:
    """Raises if a result was lost on standard output. False if the reader left, as `head` does."""
    output: Any = sys.stdout
    if not isinstance(output, _TolerantStream):
        return True
    output.flush()
    failure = OSError(errno.EBADF, "It is closed") if output.is_closed else output.failure
    if failure is None or isinstance(failure, BrokenPipeError):
        return failure is None
    cause = getattr(failure, "strerror", None) or failure
    raise MachineError(f"Cannot write the result to standard output: {cause}.")


def print_result(text: str) -> None:
    """Prints the result and checks that it was written. Earlier write errors are ignored."""
    output: Any = sys.stdout
    if isinstance(output, _TolerantStream):
        output.failure = None
    print(text)
    check_output()
