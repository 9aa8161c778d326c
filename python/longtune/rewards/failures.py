"""Describes an exception of the user's code in one message."""

import site
import sysconfig
import traceback
from pathlib import Path

from longtune.errors import LongtuneError, one_line

_MOST_CHARACTERS = 1000
_PACKAGE = Path(__file__).parents[1]


class DescribedError(LongtuneError):
    """Stands for an exception in another process. Its message is that one's description."""


def described(error: BaseException) -> str:
    """The exception, with the last line of the user's own code that it passed, or else of any."""
    if isinstance(error, DescribedError):
        return str(error)
    text = one_line(error)[:_MOST_CHARACTERS]
    what = f"{type(error).__name__}: {text}" if text else type(error).__name__
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(_PACKAGE) and "importlib" not in frame.filename
    ]
    if not frames:
        return what
    last = ([frame for frame in frames if not _is_in_a_library(frame.filename)] or frames)[-1]
    return f"{what} ({last.filename}, line {last.lineno}, in {last.name})"


def _is_in_a_library(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return file.startswith("<frozen ") or any(map(Path(file).is_relative_to, folders))
