"""The command line: one message and an exit code for every failure."""

import json
import os
import sys
import time
from typing import NoReturn

from longtune import _engine, commands
from longtune.distributed import process_group
from longtune.errors import DoesNotFitError, InputError, LongtuneError, MachineError
from longtune.output.terminal import printable
from longtune.process import signals, streams

_SECONDS_FOR_THE_FIRST_RANK = 10


def main() -> int:
    streams.tolerate_errors()
    try:
        _run(sys.argv[1:])
    except KeyboardInterrupt:
        print("longtune: Interrupted.", file=sys.stderr)
        return signals.INTERRUPTED
    except Exception as caught:
        error = as_longtune_error(caught)
        if process_group.has_joined():
            exit_now(report(error))
        # Before they connect, all ranks hit the same error. The first reports it, and the
        # launcher then ends the others.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(_SECONDS_FOR_THE_FIRST_RANK)
        return report(error)
    return 0


def as_longtune_error(error: Exception) -> LongtuneError:
    if isinstance(error, LongtuneError):
        return error
    if os.environ.get("LONGTUNE_TRACEBACK"):
        raise error
    return LongtuneError(f"A fault in longtune: {error!r}. LONGTUNE_TRACEBACK=1 shows where.")


def report(error: LongtuneError) -> int:
    if not error.shown:
        print(f"longtune: {printable(str(error))}", file=sys.stderr)
    return error.exit_code


def exit_now(exit_code: int) -> NoReturn:
    """Ends a rank at once, because cleaning up a broken process group can hang."""
    sys.stdout.flush()
    os._exit(exit_code)


def _run(arguments: list[str]) -> None:
    for argument in arguments:
        if argument != argument.encode(errors="replace").decode():
            raise InputError(f"The argument {argument!r} is not UTF-8 text.")
    parsed = json.loads(_engine.parse_command_line(arguments))
    if "text" in parsed:
        streams.print_result(parsed["text"])
        return
    options = {"config": parsed["config_files"]} | parsed["options"]
    result = commands.run(parsed["command"], options, as_program=True)
    if result.get("fits") is False:
        raise DoesNotFitError("\n".join(result["advice"]))
    if result.get("ok") is False:
        raise MachineError(result["error"])
    is_saved = "output_dir" in result or "output_file" in result
    if not is_saved and process_group.own_rank().number == 0:  # The output is the result.
        streams.check_output()
