"""The command line: one message and an exit code for every failure."""

import json
import os
import signal
import sys

from longtune import _engine, commands
from longtune.errors import DoesNotFitError, InputError, LongtuneError, MachineError
from longtune.terminal import printable


def main() -> int:
    try:
        _run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has seen enough. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except LongtuneError as error:
        return _report(str(error), error.exit_code)
    except KeyboardInterrupt:
        return _report("Interrupted.", 128 + signal.SIGINT)
    except Exception as error:
        if os.environ.get("LONGTUNE_TRACEBACK"):
            raise
        return _report(f"A fault in longtune: {error!r}. LONGTUNE_TRACEBACK=1 shows where.", 1)
    return 0


def _run(words: list[str]) -> None:
    for word in words:
        if word != word.encode(errors="replace").decode():
            raise InputError(f"The argument {word!r} is not UTF-8 text.")
    parsed = json.loads(_engine.parse_command_line(words))
    if "text" in parsed:
        print(parsed["text"])
        return
    options = {"config": parsed["config_files"]} | parsed["options"]
    result = commands.run(parsed["command"], options, print_json=True)
    if result.get("fits") is False:
        raise DoesNotFitError("\n".join(result["advice"]))
    if result.get("ok") is False:
        raise MachineError("\n".join(problem["message"] for problem in result["problems"]))


def _report(message: str, exit_code: int) -> int:
    print(f"longtune: {printable(message)}", file=sys.stderr)
    return exit_code
