"""The program of each rank that distributed/launcher.py starts."""

import json
import os
import pickle
import shutil
import signal
import sys
import time
from pathlib import Path

from longtune import cli, commands
from longtune.distributed import launcher, process_group
from longtune.process import signals, streams

_SECONDS_TO_DIE = 3


def _has_died(launcher_pid: int) -> bool:
    """A dying launcher loses its store some time before its children."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while os.getppid() == launcher_pid and time.monotonic() < deadline:
        time.sleep(0.05)
    return os.getppid() != launcher_pid


def _hand_back(path: Path, text: str) -> None:
    """A long run may outlast a cleaning of the temporary folder."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.write_text(text)


def main(folder: Path, launcher_pid: int) -> None:
    # Once training has begun this only asks for a stop, and the engine's watch ends the rank.
    signals.on_parents_death(signal.SIGTERM)
    if os.getppid() != launcher_pid:
        return
    streams.forgive()
    leads = process_group.own_rank().number == 0
    try:
        command, options, ignores_hang_ups = pickle.loads((folder / launcher.JOB).read_bytes())
        if ignores_hang_ups:  # PyTorch's launcher does not pass that on.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        rows = pickle.loads((folder / launcher.ROWS).read_bytes()) if leads else {}
        result = commands.run_engine(command, options, rows, as_program=True)[0]
        if leads:
            _hand_back(folder / launcher.RESULT, json.dumps(result))
    except KeyboardInterrupt:
        cli.leave(signals.INTERRUPTED)
    except Exception as fault:
        error = cli.as_own(fault)
        if not error.shown:
            _hand_back(folder / launcher.FAULT, f"{error.exit_code} {error}")
            if _has_died(launcher_pid):
                cli.report(error)
                shutil.rmtree(folder, ignore_errors=True)
        cli.leave(error.exit_code)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
