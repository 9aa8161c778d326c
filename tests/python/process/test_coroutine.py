"""The engine's thread takes turns with its caller, wherever a signal's handler raises."""

import signal
import threading

import pytest

from longtune.process.coroutine import Coroutine, Turn


class RungError(BaseException):
    pass


def test_the_work_pauses_and_its_calls_run_in_the_caller():
    def work():
        return coroutine.pause(coroutine.call_in_caller(threading.get_ident)) / 0

    coroutine = Coroutine(work, lambda: None)
    assert coroutine.resume() == Turn(threading.get_ident())
    with pytest.raises(ZeroDivisionError):
        coroutine.resume(1)


def test_no_call_is_lost_to_an_interruption():
    def ring(*_):
        raise RungError

    def is_ended_after(seconds):
        stop = threading.Event()

        def work():
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                while not coroutine.call_in_caller(stop.is_set):
                    pass
            except RungError:
                return True
            return isinstance(coroutine.interruption, RungError)

        coroutine = Coroutine(work, stop.set)
        return coroutine.resume().value

    before = signal.signal(signal.SIGALRM, ring)
    try:
        assert all(is_ended_after(micros / 1e6) for micros in range(1, 600, 3))
    finally:
        signal.signal(signal.SIGALRM, before)
