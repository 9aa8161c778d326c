"""Finds the rows that are marked not to be trained on."""

from longtune.data import fields as read
from longtune.data.columns import Columns
from longtune.data.notes import Notes
from longtune.data.turns import LOSS_KEYS

_DROPPED = (
    "Rows that were dropped because their {key!r} says not to train on them: {{:,}}. If it means "
    "something else, give --dataset_columns {key}= to ignore it."
)


def is_excluded_row(row: Columns, notes: Notes, *, has_one_answer: bool = False) -> bool:
    """Also counts the excluded rows. A row with one answer may be excluded by KTO's label too."""
    keys = list(LOSS_KEYS)
    if has_one_answer and ("completion" in row or "messages" in row):
        keys.append("kto_tag")
        if read.is_truth_value(row.peek("label")):  # A number there is more often a class.
            keys.append("label")
    for key in keys:
        if (is_wanted := read.as_bool(row.peek(key))) is not None:
            row.take(key)
        if is_wanted is False:
            notes.count(_DROPPED.format(key=key))
            notes.differs_from_first_release = True
            row.use_all()
            return True
    return False
