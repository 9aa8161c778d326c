"""Standard output and error may be closed, full or without a reader, and no run ends of that."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from longtune.errors import MachineError

_NAMES = ("stdout", "stderr")


class _Forgiving:
    """Stands in for sys.stdout or sys.stderr, so that libraries' writes cannot fail either."""

    def __init__(self, stream: Any) -> None:
        self.failure: Exception | None = None  # the last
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
        """Python would try it again on its way out, and then exit with 120."""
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


def forgive() -> dict[str, Any]:
    """From now on. Returns the streams that it has replaced, by name."""
    # A closed descriptor's number would go to the next file opened, and the prints with it.
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
    streams = {name: getattr(sys, name) for name in _NAMES}
    replaced = {name: each for name, each in streams.items() if not isinstance(each, _Forgiving)}
    for name, stream in replaced.items():
        setattr(sys, name, _Forgiving(stream))
    return replaced


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """For a call from the user's program, which gets its own streams back."""
    replaced = forgive()
    try:
        yield
    finally:
        for name, stream in replaced.items():
            if isinstance(ours := getattr(sys, name), _Forgiving):
                ours.drop_unwritten()
                setattr(sys, name, stream)


def check_output() -> bool:
    """For a result that goes to standard output. False if its reader has left, as `head` does."""
    output: Any = sys.stdout
    if not isinstance(output, _Forgiving):
        return True
    output.flush()
    failure = OSError(errno.EBADF, "It is closed") if output.is_closed else output.failure
    if failure is None or isinstance(failure, BrokenPipeError):
        return failure is None
    cause = getattr(failure, "strerror", None) or failure
    raise MachineError(f"Cannot write the result to standard output: {cause}.")


def print_result(text: str) -> None:
    """Lines that were lost before it do not count."""
    output: Any = sys.stdout
    if isinstance(output, _Forgiving):
        output.failure = None
    print(text)
    check_output()
