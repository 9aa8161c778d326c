"""A training run that waits for an order before each step."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from longtune import _engine
from longtune.caller import arguments
from longtune.caller.given import Message
from longtune.errors import BY_EXIT_CODE, InputError, LongtuneError, StoppedError
from longtune.front import Front
from longtune.options.config_files import as_json
from longtune.process import streams
from longtune.process.coroutine import Coroutine
from longtune.process.stopping import StopRequest

_FOLDER = "trainer_output"
# These wait for the caller's next order, so the caller's thread cannot be the one to run them.
_PAUSING_CALLS = ("next_order", "launch")
_open_folders: list[str] = []  # the output folders of this process's open Trainers


class _FrontInCaller:
    """Runs the front's methods on the caller's thread, as they would run in a command."""

    def __init__(self, front: Front, coroutine: Coroutine) -> None:
        self._front = front
        self._coroutine = coroutine

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._front, name)
        if name in _PAUSING_CALLS:
            return method
        return functools.partial(self._coroutine.call_in_caller, method)


class PausedRun:
    def __init__(self, command: str, keywords: Mapping[str, Any]) -> None:
        """Returns when the run is ready for its first step."""
        self.step = self.steps = 0
        self.result: dict[str, Any] | None = None
        self.ending: str | None = None  # why the run is over, as a sentence
        self._process = os.getpid()
        self._busy = threading.Lock()
        self._stop = StopRequest(second_ctrl_c_kills=False)
        with contextlib.ExitStack() as parts:
            options, given = parts.enter_context(arguments.divided(command, keywords))
            options = _with_a_folder(options)
            text = as_json(options)
            parts.enter_context(_holding(str(options.get("output_dir") or _FOLDER)))
            self._engine = engine = Coroutine(
                lambda: _engine.run(command, text, in_caller), self._stop.make
            )
            given = dataclasses.replace(
                given, next_order=engine.pause, call_in_caller=engine.call_in_caller
            )
            front = parts.enter_context(Front(given, as_program=False, stop=self._stop))
            self._folder = front.users_code.folder
            in_caller: Any = _FrontInCaller(front, engine)
            self._parts = parts.pop_all()
        self.order(None)

    def order(self, order: Message | None) -> Any:
        """The order's value. Raises its refusal, or the error that has ended the run."""
        if self.ending is not None:
            raise LongtuneError(f"This Trainer has ended. {self.ending}")
        if not self._busy.acquire(blocking=False):
            raise LongtuneError("This Trainer is in another call. A callback cannot use it.")
        try:
            reply = self._reply_to(order)
            if self.ending is None and self._stop.is_made():  # after the engine's last look
                self._reply_to({"do": "leave"})
        finally:
            self._busy.release()
        if "error" in reply:
            code, message = reply["error"]
            raise BY_EXIT_CODE[code](message)
        return reply.get("value")

    def end(self, *, keeps_result: bool) -> None:
        """Without `keeps_result`, a run that has steps left saves only a checkpoint."""
        if self.ending is not None or os.getpid() != self._process:
            return
        finishes = keeps_result or self.step == self.steps
        try:
            self.order({"do": "finish" if finishes else "leave"})
        except StoppedError:
            if self._stop.signal is not None:
                raise

    @streams.tolerating_errors()
    def _reply_to(self, order: Message | None) -> Message:
        if order is not None:  # Before the first, there is nothing to save.
            self._stop.catch_signals()
        self._folder.go_to_runs()
        try:
            turn = self._engine.resume(order)
        except BaseException as error:
            self.ending = str(error) or "It was interrupted."
            with self._parts:
                raise self._as_the_caller_expects(error) from None
        finally:
            self._stop.release_ctrl_c()
        if not turn.is_last:
            self._folder.go_to_users()
            self.step, self.steps = turn.value["step"], turn.value["steps"]
            return dict(turn.value)
        self.result = json.loads(turn.value)
        self.ending = f"Its result is in {self.result['output_dir']}."
        self._parts.close()
        if self._stop.signal is not None:
            raise self._as_the_caller_expects(StoppedError(f"The run was stopped. {self.ending}"))
        return {}

    def _as_the_caller_expects(self, error: BaseException) -> BaseException:
        if not isinstance(error, StoppedError):
            return error
        if self._stop.signal == signal.SIGINT:
            return KeyboardInterrupt(str(error))
        return self._engine.interruption or error


@contextlib.contextmanager
def _holding(folder: str) -> Iterator[None]:
    """The engine would see only another run's files, and could not say whose they are."""
    with contextlib.suppress(OSError, ValueError):  # The engine refuses what is no path.
        folder = os.path.realpath(folder)
    if folder in _open_folders:
        raise InputError(
            f"An open Trainer of this process is using {folder}. Call its close() first, or name "
            "another output_dir."
        )
    _open_folders.append(folder)
    try:
        yield
    finally:
        _open_folders.remove(folder)


def _with_a_folder(options: dict[str, Any]) -> dict[str, Any]:
    """A run that names no folder takes the first free one, so that a script can be run again."""
    names = ("output_dir", "overwrite_output_dir", "resume_from_checkpoint")
    if any(options.get(name) for name in names):
        return options
    folders = itertools.chain([_FOLDER], (f"{_FOLDER}-{number}" for number in itertools.count(2)))
    return options | {"output_dir": next(itertools.filterfalse(os.path.lexists, folders))}
