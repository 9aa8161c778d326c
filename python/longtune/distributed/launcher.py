"""Starts a run's ranks on this host with PyTorch's launcher, and waits for them."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from longtune.distributed import process_group
from longtune.distributed.relay import Relay
from longtune.errors import BY_EXIT_CODE, InputError, LongtuneError, StoppedError
from longtune.process.signals import INTERRUPTED, STOP_SIGNALS, Handlers, ignores_hang_ups
from longtune.process.stopping import StopRequest

# The files of a launch's folder.
JOB, FOR_FIRST, FOR_OTHERS, RESULT, ERROR = "job", "for-first", "for-others", "result", "error"
_SECONDS_TO_EXIT = 6
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Launching:
    """What the ranks get from the process that launches them, beside the options."""

    for_first_rank: object
    for_other_ranks: object
    relay: Relay
    stop: StopRequest  # Off the main thread, the launcher learns of a signal only from this.


def launch(command: str, options: str, ranks: int, launching: Launching) -> str:
    """Returns the first rank's result, or raises the run's error."""
    with tempfile.TemporaryDirectory(prefix="longtune-") as name:
        folder = Path(name)
        (folder / JOB).write_bytes(pickle.dumps((command, options, ignores_hang_ups())))
        (folder / FOR_FIRST).write_bytes(_pickled(launching.for_first_rank))
        (folder / FOR_OTHERS).write_bytes(_pickled(launching.for_other_ranks))
        launching.relay.listen_in(folder)
        store = loopback_store()
        run_store = process_group.store_of_run(store, 0)
        run_store.set("speaker", "the launcher")  # The engine's watchdog reads these keys.
        with _Ranks(folder, ranks, store.port, launching.stop, chats=command == "chat") as running:
            running.wait(launching.relay, lambda: bool(run_store.compare_set("failure", "", "")))
        posted = run_store.compare_set("failure", "", "")
        if not posted and (folder / ERROR).exists():
            posted = (folder / ERROR).read_bytes()
        if posted:
            code, _, message = posted.decode(errors="replace").partition(" ")
            raise BY_EXIT_CODE[int(code)](message)
        # A stop that comes after the result ends only ranks that are exiting anyway.
        if not (launching.stop.is_made() and (folder / RESULT).exists()):
            running.raise_for_a_death()
        return (folder / RESULT).read_text()


def _pickled(given: object) -> bytes:
    try:
        return pickle.dumps(given)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise _rows_refused(error) from None


def unpickled(given: bytes) -> Any:
    """In a rank, which lacks the classes of the caller's script or notebook."""
    try:
        return pickle.loads(given)
    except (AttributeError, ImportError) as error:
        raise _rows_refused(error) from None


def _rows_refused(error: Exception) -> InputError:
    reason = str(error).partition(" on <module")[0]
    return InputError(
        f"The rows cannot be handed to the ranks: {reason}. Give a list of rows that hold only "
        "plain values, or objects of an installed package's classes."
    )


def loopback_store() -> Any:
    """A TCPStore on loopback only. By default it would listen on every interface."""
    listener = socket.create_server((process_group.LOOPBACK, 0))
    return process_group.distributed().TCPStore(
        process_group.LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def variables_of_ranks(count: int, port: int) -> dict[int, dict[str, str]]:
    """Each rank's environment, as torchrun would set it. `port` is the store's."""
    shared = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": process_group.LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return {n: shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(count)}


class _Ranks:
    """The ranks' processes. Each has its own session, so signals reach them only through here."""

    def __init__(
        self, folder: Path, count: int, port: int, stop: StopRequest, *, chats: bool
    ) -> None:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel("CRITICAL")
        self._handlers = Handlers()  # PyTorch's launcher sets its own.
        self._handlers.remember([*STOP_SIGNALS, signal.SIGQUIT])
        context: Any = start_processes(
            "longtune",
            sys.executable,
            dict.fromkeys(range(count), ("-P", "-m", "longtune.rank_main", folder, os.getpid())),
            variables_of_ranks(count, port),
            DefaultLogsSpecs(str(folder)),
        )
        self._context = context
        self._processes = [rank.proc for rank in self._context.subprocess_handlers.values()]
        self._deaths: list[tuple[int, int]] = []
        self._stop = stop
        self._asked_to_stop = False
        self._handlers.restore()
        self._handlers.set((signal.SIGTSTP,), self._suspend)
        if chats:  # The first rank has the conversation, and what Ctrl-C means is up to it.
            self._handlers.set(
                (signal.SIGINT,), lambda number, _: self._processes[0].send_signal(number)
            )
        else:
            self._handlers.set(STOP_SIGNALS, self._receive_a_stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.close(signal.SIGKILL)
        self._handlers.restore()

    def wait(self, relay: Relay, has_failed: Callable[[], bool]) -> None:
        """Waits until all have exited, one has died, or the grace period after a failure ends."""
        deadline = float("inf")
        while time.monotonic() < deadline:
            codes = [process.poll() for process in self._processes]
            self._deaths = [(rank, code) for rank, code in enumerate(codes) if code]
            failed = has_failed()
            if None not in codes or (self._deaths and not failed):
                return
            if failed:
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_EXIT)
            if self._stop.is_made() and not self._asked_to_stop:
                self._pass_on_a_stop()
            relay.serve_for(_POLL_SECONDS)

    def raise_for_a_death(self) -> None:
        for rank, code in self._deaths:
            if code == INTERRUPTED:
                raise KeyboardInterrupt
            if self._asked_to_stop and code == -signal.SIGTERM:
                raise StoppedError("Stopped before the first step was finished.")
            how = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with {code}"
            raise LongtuneError(
                f"Rank {rank} was ended {how}. To go on from a training run's last checkpoint, run "
                "the same command with --resume_from_checkpoint auto."
            )

    def _send(self, number: int) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(number)

    def _receive_a_stop(self, number: int, _: object) -> None:
        if self._asked_to_stop and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._stop.make(number)
        self._pass_on_a_stop()
        self._stop.interrupt_users_code()

    def _pass_on_a_stop(self) -> None:
        self._asked_to_stop = True
        self._send(signal.SIGTERM)

    def _suspend(self, *_: object) -> None:
        self._send(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        self._send(signal.SIGCONT)
