"""Reads data in a child process, which is ended if it outgrows the memory budget.

What reading takes is then given back whole, so a plan is the same whether or not the tokens came
from the cache. And a library that aborts for lack of memory takes only the child with it.
"""

import contextlib
import gc
import mmap
import os
import pickle
import signal
import threading
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn, Self, TypeVar

from longtune import _engine
from longtune.errors import DoesNotFitError, LongtuneError, MachineError
from longtune.process.signals import STOP_SIGNALS, on_parents_death

_Item = TypeVar("_Item")
# Yields the items. Its argument records the place that it has reached, for error messages.
Work = Callable[[Callable[[str], None]], Iterator[_Item]]

_POLL_SECONDS = 0.005
_PLACE_BYTES = 4096
_MARGIN_BYTES = 48 << 20  # for the libraries' code, and what the child takes between two polls
_BYTES_TO_REACH_A_PLAN = 256 << 20


def memory_for_reading(budget_bytes: int | None, ranks: int) -> int:
    """The bytes that reading may take beside this host's `ranks`, each as large as this process."""
    free = _engine.free_memory_bytes()
    if budget_bytes is None:
        return free
    left = budget_bytes - ranks * _pages("self")[1] * mmap.PAGESIZE - _MARGIN_BYTES
    # The plan will refuse a budget that leaves nothing, and can then say which one would do.
    return min(free, left if left > 0 else _BYTES_TO_REACH_A_PLAN)


def run_in_child(work: Work[_Item], room_bytes: int) -> Generator[_Item, None, None]:
    """Yields the work's items. The child may take `room_bytes` beyond what this process holds."""
    place = mmap.mmap(-1, _PLACE_BYTES)
    reading, writing = os.pipe()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
            child = os.fork()
    except OSError as error:
        raise MachineError(f"Cannot start a process to read the data: {error.strerror}.") from None
    if child == 0:
        os.close(reading)
        _serve(work, open(writing, "wb"), place)  # noqa: SIM115  It never returns.
    os.close(writing)
    with open(reading, "rb") as pipe, _MemoryWatchdog(child, room_bytes) as watchdog:
        while True:
            try:
                kind, value = pickle.load(pipe)
            except (EOFError, pickle.UnpicklingError):
                break
            if kind == "end":
                return
            if kind == "error":
                raise value
            yield value
            del value
    where = place[:].partition(b"\0")[0].decode(errors="replace")
    raise watchdog.cause(f"at or just after {where}" if where else "at its first row")


def _serve(work: Work[Any], pipe: IO[bytes], place: mmap.mmap) -> NoReturn:
    def send(kind: str, value: Any) -> None:
        pickle.dump((kind, value), pipe, protocol=5)  # This protocol writes buffers uncopied.

    def set_place(name: str) -> None:
        text = name.encode(errors="replace")[: _PLACE_BYTES - 1] + b"\0"
        place[: len(text)] = text

    try:
        gc.freeze()  # The collector would write to the parent's objects, and so copy them.
        on_parents_death(signal.SIGKILL)
        for number in STOP_SIGNALS:  # The parent handles them, and ends this process.
            signal.signal(number, signal.SIG_IGN)
        for item in work(set_place):
            send("item", item)
            del item
        send("end", None)
    except MemoryError:
        pass
    except Exception as error:
        error.add_note(traceback.format_exc())
        with contextlib.suppress(OSError):
            send("error", error if isinstance(error, LongtuneError) else _picklable(error))
    finally:
        with contextlib.suppress(OSError):
            pipe.close()
        os._exit(0)


def _picklable(error: Exception) -> Exception:
    plain = RuntimeError(repr(error))
    plain.__notes__ = error.__notes__
    return plain


class _MemoryWatchdog:
    """Kills the child if it takes too much memory, and in any case on exit."""

    def __init__(self, child: int, room_bytes: int) -> None:
        self._child = child
        self._room_bytes = room_bytes
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=[_own_bytes("self")], daemon=True)
        self._has_outgrown = False

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._child, signal.SIGKILL)
            os.waitpid(self._child, 0)

    def cause(self, where: str) -> LongtuneError:
        """The error for a child that ended before its work was done."""
        if self._has_outgrown:
            return DoesNotFitError(
                f"Reading the data takes more than the {self._room_bytes >> 20:,} MiB that are "
                f"left for it, {where}. Split that row, or allow more memory with --host_memory."
            )
        return MachineError(
            f"The process that reads the data died {where}, most likely for lack of memory. Split "
            "that row, or raise the limit on this process's memory."
        )

    def _watch(self, inherited: int) -> None:
        while not self._done.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError):
                grown = _own_bytes(self._child) + _own_bytes("self") - 2 * inherited
                if grown > self._room_bytes:
                    self._has_outgrown = True
                    os.kill(self._child, signal.SIGKILL)
                    return


def _own_bytes(process: int | str) -> int:
    """Resident memory without mapped files, whose pages the system can reclaim at any time."""
    _, resident, mapped, *_ = _pages(process)
    return (resident - mapped) * mmap.PAGESIZE


def _pages(process: int | str) -> list[int]:
    return [*map(int, Path(f"/proc/{process}/statm").read_bytes().split())]
