"""Kills a run: at the moment when its folder is in a given state, or after a given time."""

import contextlib
import fcntl
import os
import signal
import time

import ranks

_CHANGES = fcntl.DN_CREATE | fcntl.DN_DELETE | fcntl.DN_RENAME | fcntl.DN_MODIFY


def _start(count, options, **how):
    return ranks.Forked(count, options["output_dir"].with_suffix(".log"), [options], **how)


def run_to_the_end(count, options):
    _start(count, options).finish()


def _stop_at_each_change(process, folder):
    """The kernel stops the process as it returns from a call that changed the folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, process)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGSTOP)
    fcntl.fcntl(descriptor, fcntl.F_NOTIFY, _CHANGES | fcntl.DN_MULTISHOT)
    return descriptor


def kill_when(count, options, has_come):
    """Some stages of a save last microseconds, so rank 0 goes from one change to the next."""
    out = options["output_dir"]
    out.mkdir()
    run = _start(count, options, held=True)
    watched = set()
    with contextlib.ExitStack() as at_the_end:
        at_the_end.callback(run.kill)
        while _wait_for_a_stop(run.leader) and not has_come():
            for folder in {out, *filter(os.path.isdir, out.iterdir())} - watched:
                watched.add(folder)
                at_the_end.callback(os.close, _stop_at_each_change(run.leader, folder))
            os.kill(run.leader, signal.SIGCONT)


def _wait_for_a_stop(process):
    """False if it ends instead."""
    ranks.wait_until(lambda: ranks.is_stopped(process) or not ranks.is_running(process), 120, 0)
    return ranks.is_stopped(process)


def _wait_for(path):
    ranks.wait_until(path.exists, 120, 0.0005)
    return time.monotonic()


def seconds_of_work(count, options):
    """Runs to the end. Returns the time for which it was using its folder."""
    run = _start(count, options)
    began = _wait_for(options["output_dir"])
    ended = _wait_for(options["output_dir"] / "run.json")
    run.finish()
    return ended - began


def kill_after(count, options, seconds):
    run = _start(count, options)
    _wait_for(options["output_dir"])
    time.sleep(seconds)
    run.kill()
