"""Compares answers with math-verify, in a process of its own.

A model may write 9^{9^{9^9}}, on which SymPy never returns and heeds no signal handler. This file
is also that process's program, so it imports nothing of longtune's.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import Any, NamedTuple

_MOST_SECONDS = 30  # of processor time for one answer
_UNREADABLE = "[unparseable]"


class Grade(NamedTuple):
    reward: float | None
    solution: str  # as math-verify has read it
    answer: str


class Grader:
    """Starts its process when it is first needed, and again after a time limit."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def grade(self, solution: Any, answer: str) -> Grade:
        if solution is None:
            return Grade(None, _UNREADABLE, "[skipped]")
        process = self._process = self._process or _start()
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([str(solution), answer]), file=process.stdin, flush=True)
        if line := process.stdout.readline():
            return Grade(*json.loads(line))
        process.wait()
        self.close()
        if process.returncode in (-signal.SIGPROF, -signal.SIGKILL):  # out of time or of memory
            return Grade(0.0, "[timeout]", "[timeout]")
        raise RuntimeError(f"math-verify ended with the exit code {process.returncode}")

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process as process:
                process.kill()
            self._process = None


GRADER = Grader()


def _start() -> subprocess.Popen[str]:
    """In a session of its own, it does not get the signals that ask the run to stop."""
    pipe, program = subprocess.PIPE, [sys.executable, "-P", __file__]
    return subprocess.Popen(program, stdin=pipe, stdout=pipe, text=True, start_new_session=True)


def _serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print.
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)  # Unhandled, its signal kills.
        print(json.dumps(_graded(*json.loads(line))), file=replies, flush=True)


def _graded(solution: str, answer: str) -> Grade:
    import math_verify  # type: ignore[import-not-found, unused-ignore]
    from latex2sympy2_extended import (  # type: ignore[import-not-found, unused-ignore]
        NormalizationConfig,
    )

    if not (wanted := math_verify.parse(solution, parsing_timeout=10)):
        return Grade(None, _UNREADABLE, "[skipped]")
    boxed_first = math_verify.LatexExtractionConfig(
        try_extract_without_anchor=False,
        boxed_match_priority=0,
        normalization_config=NormalizationConfig(units=True),
    )
    found = math_verify.parse(
        answer, [boxed_first], extraction_mode="first_match", parsing_timeout=10
    )
    is_right = math_verify.verify(wanted, found, timeout_seconds=5)
    return Grade(float(is_right), str(wanted), str(found or _UNREADABLE))


if __name__ == "__main__":
    _serve()
