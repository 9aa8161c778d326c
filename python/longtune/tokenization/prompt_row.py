"""A row of GRPO's data, as its reward functions get it."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from longtune.data.fields import Fields, Ids
from longtune.errors import InputError, one_line


class PromptRow(NamedTuple):
    place: str
    prompt: Any  # a text, messages, or the list of ids of a row that has nothing else
    is_chat: bool
    ids: Ids
    columns: dict[str, Any]  # all but the prompt

    def as_bytes(self) -> bytes:
        try:
            return pickle.dumps(self)
        except Exception as error:  # A value's own code may raise anything.
            raise InputError(
                f"{self.place}: the row cannot be kept for the reward functions "
                f"({one_line(error)}). Give only values that can be pickled."
            ) from error


def other_columns(row: Fields, mapped: Mapping[str, str]) -> dict[str, Any]:
    """The row without its prompt, and with what --dataset_columns renames or hides."""
    columns = {str(name): value for name, value in row.items() if name not in mapped}
    columns |= {key: row[name] for key, name in mapped.items() if name and name in row}
    columns.pop("prompt", None)
    return columns
