"""Stop requests share the process's signal handlers, and leave them as they were."""

import multiprocessing
import signal
import threading
import time

import pytest

from longtune.errors import StoppedError
from longtune.process import stopping
from longtune.process.signals import STOP_SIGNALS, Handlers


def handlers():
    return [*map(signal.getsignal, STOP_SIGNALS)]


@pytest.fixture
def catching():
    before, requests = handlers(), []

    def make(**options):
        requests.append(stopping.StopRequest(**options))
        requests[-1].catch_signals()
        return requests[-1]

    yield make
    for request in requests:
        request.close(keeps_handlers=False)
    assert handlers() == before


@pytest.mark.parametrize("seconds", [0, 0.02])
def test_sigterm_ends_a_forked_child(seconds, catching):
    request, launchers = catching(), Handlers()
    launchers.set(STOP_SIGNALS, lambda *_: None)
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
    child.start()
    launchers.restore()
    time.sleep(seconds)
    child.terminate()
    child.join()
    assert (child.exitcode, request.is_made()) == (-signal.SIGTERM, False)
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_requests_may_end_in_any_order(catching):
    first, *others = catching(), catching(), catching()
    first.close(keeps_handlers=False)
    signal.raise_signal(signal.SIGTERM)
    assert [each.is_made() for each in (first, *others)] == [False, True, True]


@pytest.mark.parametrize("kills", [True, False])
def test_a_signal_interrupts_only_the_users_code(kills, catching):
    def stuck():
        with stopping.uninterrupted():
            signal.raise_signal(signal.SIGUSR1)
        reached.append(True)
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("It was not interrupted.")

    request, reached = catching(second_ctrl_c_kills=kills), []
    with pytest.raises(StoppedError):
        request.call_interruptibly(stuck)
    signal.raise_signal(signal.SIGTERM)
    assert (reached, request.signal) == ([True], signal.SIGUSR1)
    assert (signal.getsignal(signal.SIGINT) == signal.SIG_DFL) == kills


def test_a_request_that_ends_on_another_thread_swallows_no_signal(catching):
    request = catching()
    thread = threading.Thread(target=request.close, kwargs={"keeps_handlers": False})
    thread.start()
    thread.join()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    catching()
