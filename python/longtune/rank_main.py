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
from longtune.distributed import launcher, process_group, relay
from longtune.process import signals, streams

_SECONDS_TO_DIE = 3


def _has_died(launcher_pid: int) -> bool:
    """Waits briefly to see. A dying launcher's store closes before its children are orphaned."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while os.getppid() == launcher_pid and time.monotonic() < deadline:
        time.sleep(0.05)
    return os.getppid() != launcher_pid


def _write_for_launcher(path: Path, text: str) -> None:
    """Makes the folder again if need be: a long run may outlast a cleaning of /tmp."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.write_text(text)


def main(folder: Path, launcher_pid: int) -> None:
    # Once training has begun this only asks for a stop, and the engine's watchdog ends the rank.
    signals.on_parents_death(signal.SIGTERM)
    if os.getppid() != launcher_pid:
        return
    streams.tolerate_errors()
    is_first_rank = process_group.own_rank().number == 0
    try:
        command, options, ignores_hang_ups = pickle.loads((folder / launcher.JOB).read_bytes())
        if ignores_hang_ups:  # PyTorch's launcher does not pass that on.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        if is_first_rank:
            relay.connect(folder)
        own_file = folder / (launcher.FOR_FIRST if is_first_rank else launcher.FOR_OTHERS)
        given = launcher.unpickled(own_file.read_bytes())
        result = commands.run_engine(command, options, given, as_program=True)[0]
        if is_first_rank:
            _write_for_launcher(folder / launcher.RESULT, json.dumps(result))
    except KeyboardInterrupt:
        cli.exit_now(signals.INTERRUPTED)
    except Exception as caught:
        error = cli.as_longtune_error(caught)
        if not error.shown:
            _write_for_launcher(folder / launcher.ERROR, f"{error.exit_code} {error}")
            if _has_died(launcher_pid):
                cli.report(error)
                shutil.rmtree(folder, ignore_errors=True)
        cli.exit_now(error.exit_code)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
