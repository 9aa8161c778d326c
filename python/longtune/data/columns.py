"""Shows a data row under longtune's keys, and remembers which of its columns were read."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from longtune.data import media
from longtune.data.fields import Fields, MissingKeysError, is_blank, non_null
from longtune.data.notes import Notes, list_keys
from longtune.data.sources import Row
from longtune.data.turns import LOSS_KEYS
from longtune.errors import InputError

# The keys that decide what kind of row it is. Once the user has mapped one, the others are ignored.
_KINDS = (
    {"input_ids"},
    {"text"},
    {"messages"},
    {"conversations"},
    {"prompt", "completion"},
    {"instruction", "output"},
)
_OTHER_KEYS = (
    "labels completion_mask assistant_masks input history system tools chat_template_kwargs label "
    "kto_tag chosen rejected real generated prompt_ids chosen_ids rejected_ids query positive "
    "negative question problem context solution"
)
_KEYS = (*sorted(set().union(*_KINDS)), *_OTHER_KEYS.split(), *LOSS_KEYS)


class Columns(Mapping[str, Any]):
    """A row's non-null fields. Reading a value marks its column as used; `in` does not."""

    def __init__(self, row: Fields, mapped: Mapping[str, str]) -> None:
        self._row, self._mapped = row, mapped
        own = non_null({key: None if value is None else key for key, value in row.items()})
        self._columns = {key: name for key, name in own.items() if key not in mapped.values()}
        others = [kind for kind in _KINDS if not any(map(mapped.get, kind))]
        if len(others) < len(_KINDS):
            self.hide(*set().union(*others))
        self.hide(*mapped)
        self._columns |= {key: own[name] for key, name in mapped.items() if name in own}
        self._derived: dict[str, Any] = {}
        self._used: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key in self._derived:
            return self._derived[key]
        self._used.add(self._columns[key])
        return self._row[self._columns[key]]

    def __contains__(self, key: object) -> bool:
        return key in self._derived or key in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns | self._derived)

    def __len__(self) -> int:
        return len(self._columns | self._derived)

    def __setitem__(self, key: str, value: Any) -> None:
        self._derived[key] = value

    def peek(self, key: str) -> Any:
        """The value or None, without counting as a use."""
        own = self._row[self._columns[key]] if key in self._columns else None
        return self._derived.get(key, own)

    def is_mapped(self, key: str) -> bool:
        """Whether --dataset_columns names a column for this key."""
        return key in self._mapped

    def hide(self, *keys: str) -> None:
        for key in keys:
            self._columns.pop(key, None)

    def take(self, key: str) -> Any:
        """Returns the value, and removes it from the row."""
        value = self[key]
        self._derived.pop(key, None)
        self.hide(key)
        return value

    def rename(self, key: str, to: str) -> None:
        if key in self._columns:
            self._columns[to] = self._columns.pop(key)

    def use_all(self) -> None:
        self._used |= self._row.keys()

    def unused(self) -> list[str]:
        row = self._row
        return [key for key in row if key not in self._used and not is_blank(row[key])]


class ColumnReader:
    """Opens rows one by one. Adds the row's place to errors, and notes the unused keys."""

    def __init__(
        self,
        option: Iterable[str],
        notes: Notes,
        text_field: str,
        is_multimodal: Callable[[], bool],
    ) -> None:
        """`option` is the list that --dataset_columns gives."""
        self.mapped = mapped_columns(option)
        self._notes = notes
        self._text_field = text_field
        self._is_multimodal = is_multimodal
        hidden = {key for key in self.mapped if key not in _KEYS and not media.is_media_name(key)}
        self._unseen = {*self.mapped.values(), *hidden} - {""}

    @contextlib.contextmanager
    def opened(self, row: Row) -> Iterator[Columns]:
        place, fields = row
        self._unseen = {name for name in self._unseen if not _has_column(fields, name)}
        try:
            columns = Columns(fields, self.mapped)
            self._refuse_media(fields, columns)
            yield columns
            self._notes.unused(columns.unused())
        except MissingKeysError as error:
            remedy = "--dataset_columns KEY=COLUMN reads one of these from another column."
            raise InputError(
                f"{place}: the row has the keys [{list_keys(fields)}]. "
                f"Here longtune takes {error}. {self._misnamed() or remedy}"
            ) from None
        except InputError as error:
            raise InputError(f"{place}: {error} {self._misnamed()}".rstrip()) from error

    def finish(self) -> None:
        if misnamed := self._misnamed():
            raise InputError(misnamed)

    def _refuse_media(self, row: Fields, columns: Columns) -> None:
        """For a text-only model, a column counts as unrelated unless a prompt may need it."""
        named = {self._text_field, *self.mapped, *self.mapped.values()}
        for name, value in row.items():
            if not media.may_be_media(name, value) or {name, str(name).lower()} & named:
                continue
            is_needed = not self._is_plain_text(columns) and media.is_surely_media(value)
            if is_needed or self._is_multimodal():
                remedy = f", or add --dataset_columns {name}= if their text needs no such column"
                raise media.refusal(f"the column {name!r}", remedy)

    def _is_plain_text(self, columns: Columns) -> bool:
        if self._text_field != "text" and self._text_field in columns:  # The user has named it.
            return True
        has_turns = any(key in columns for key in ("messages", "conversations", "prompt"))
        return "input_ids" in columns or ("text" in columns and not has_turns)

    def _misnamed(self) -> str:
        if not self._unseen:
            return ""
        return f"--dataset_columns names {list_keys(sorted(self._unseen))}, which the data lacks."


def mapped_columns(option: Iterable[str]) -> dict[str, str]:
    """Parses --dataset_columns into a column for each key. An empty column hides the key."""
    mapped: dict[str, str] = {}
    for entry in option:
        key, equals, column = map(str.strip, entry.partition("="))
        if not equals or not key or (column and key not in _KEYS):
            raise InputError(
                f"--dataset_columns has {entry!r}. Write KEY=COLUMN, as in prompt=question, where "
                f"the key is one of {', '.join(_KEYS)}."
            )
        if mapped.setdefault(key, column) != column:
            raise InputError(f"--dataset_columns gives {key!r} two columns. Keep one.")
    return mapped


def _has_column(row: Fields, name: str) -> bool:
    return name in row or name in non_null(row)
