"""Finds the rows that say that they are not to be trained on."""

from longtune.data import fields as read
from longtune.data.columns import Columns
from longtune.data.notes import Notes
from longtune.data.turns import LOSS_KEYS

_DROPPED = (
    "Rows that were dropped because their {key!r} says not to train on them: {{:,}}. If it means "
    "something else, give --dataset_columns {key}= to ignore it."
)


def is_unwanted(row: Columns, notes: Notes, *, has_one_answer: bool = False) -> bool:
    """Counts those that are. A row with one answer may also have KTO's verdict on it."""
    keys = list(LOSS_KEYS)
    if has_one_answer and ("completion" in row or "messages" in row):
        keys.append("kto_tag")
        if read.is_truth_value(row.peek("label")):  # A number there is more often a class.
            keys.append("label")
    for key in keys:
        if (is_wanted := read.switch(row.peek(key))) is not None:
            row.take(key)
        if is_wanted is False:
            notes.count(_DROPPED.format(key=key))
            notes.was_mended = True
            row.use_all()
            return True
    return False
