"""Gathers what the user should hear about the rows of a split, once all are read."""

import reprlib
from collections import Counter
from collections.abc import Iterable

_MOST_KEYS = 20
_SHORT = reprlib.Repr()
_SHORT.maxstring = 50


def list_keys(keys: Iterable[object]) -> str:
    """Lists a row's keys for a message, up to a bounded length."""
    names = [*map(_SHORT.repr, keys)]
    more = " and others" if len(names) > _MOST_KEYS else ""
    return ", ".join(names[:_MOST_KEYS]) + more


class Notes:
    def __init__(self) -> None:
        # Whether the first release gave some row other tokens. Its checkpoints then know the data
        # under another fingerprint.
        self.differs_from_first_release = False
        self._counts: Counter[str] = Counter()
        self._unused: dict[object, None] = {}
        self._adopted: dict[str, str] = {}

    def count(self, note: str, times: int = 1) -> None:
        """Counts an occurrence. `note` is a format string with one field, for the total."""
        if times:
            self._counts[note] += times

    def unused(self, keys: Iterable[object]) -> None:
        if len(self._unused) <= _MOST_KEYS:
            self._unused |= dict.fromkeys(keys)

    def adopted(self, key: str, use: str) -> None:
        """Records that a key which TRL would ignore has changed a sample."""
        self._adopted[key] = use
        self.differs_from_first_release = True

    def lines(self) -> list[str]:
        about_keys = []
        if self._unused:
            about_keys.append(f"Keys of the data that were not used: {list_keys(self._unused)}.")
        if self._adopted:
            uses = ", ".join(f"{key!r} {use}" for key, use in self._adopted.items())
            about_keys.append(f"Unlike TRL, longtune read {uses}.")
        counts = [note.format(count) for note, count in self._counts.items()]
        return [*filter(None, [" ".join(about_keys)]), *counts]
