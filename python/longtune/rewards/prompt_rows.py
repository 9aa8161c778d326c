"""Keeps a split's rows for the reward functions, in a temporary file and not in memory."""

import contextlib
import os
import pickle
import tempfile
from array import array
from collections.abc import Iterator

from longtune.errors import MachineError
from longtune.tokenization.prompt_row import PromptRow


class PromptRows:
    """The rows are numbered as the engine got them. Each look-up gives a copy of its own."""

    def __init__(self) -> None:
        self.columns: dict[str, str] = {}  # Each column's name, with the first row that has it.
        self._offsets = array("q")
        with _as_machine_errors():
            self._file = tempfile.TemporaryFile(prefix="longtune-")  # noqa: SIM115

    def add(self, pickled: bytes) -> None:
        row: PromptRow = pickle.loads(pickled)
        for name in row.columns:
            self.columns.setdefault(name, row.place)
        with _as_machine_errors():
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            self._file.write(pickled)
            self._file.flush()

    def __getitem__(self, number: int) -> PromptRow:
        with _as_machine_errors():
            self._file.seek(self._offsets[number])
            row: PromptRow = pickle.load(self._file)
        return row

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


@contextlib.contextmanager
def _as_machine_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"Cannot keep the data's rows in a temporary file: {error.strerror}. "
            "Set TMPDIR to a folder with more room."
        ) from error
