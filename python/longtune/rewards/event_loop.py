"""The event loop of the async reward functions."""

import asyncio
import queue
import threading
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from typing import Any

from longtune.process.signals import SECONDS_BETWEEN_LOOKS


class _Job:
    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self._awaitable = awaitable
        self.outcome: Future[Any] = Future()
        self.abandoned: Future[None] = Future()

    async def run(self) -> Any:
        task = asyncio.ensure_future(self._awaitable)
        asyncio.wrap_future(self.abandoned).add_done_callback(lambda _: task.cancel())
        return await task


class EventLoop:
    """It lasts for the whole run, since a client's connections belong to one loop.

    It has a thread of its own, since a notebook's thread is running another. That is a daemon,
    which still works while Python exits, and which a stuck function cannot keep alive.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] | None = None

    def result_of(self, awaitable: Awaitable[Any]) -> Any:
        """An interruption cancels the awaitable."""
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(
                target=_serve, args=[self._jobs], name="longtune-rewards", daemon=True
            ).start()
        job = _Job(awaitable)
        try:
            self._jobs.put(job)
            while not job.outcome.done():
                wait([job.outcome], SECONDS_BETWEEN_LOOKS)
            return job.outcome.result()
        finally:
            if not job.outcome.done():
                job.abandoned.set_result(None)

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _serve(jobs: queue.SimpleQueue[_Job | None]) -> None:
    with asyncio.Runner() as runner:
        while job := jobs.get():
            try:
                job.outcome.set_result(runner.run(job.run()))
            except BaseException as error:
                job.outcome.set_exception(error)
