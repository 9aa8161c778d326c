"""Finds the rows of a data set in a file, a folder, the hub or memory."""

import hashlib
import itertools
import os
import re
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longtune.data import folder_splits, readers
from longtune.data.readers import arrow_rows, files
from longtune.data.readers.files import ReadContext, Records
from longtune.errors import InputError

# Where the row stands, such as "chat.jsonl, line 7", and its fields.
Row = tuple[str, Mapping[str, Any]]


@dataclass
class Rows:
    """The rows of one source. They are read lazily, on each iteration."""

    read: Callable[[], Iterator[Row]]
    key: Callable[[], Any]  # JSON that identifies the contents, or None if they cannot be cached
    paths: tuple[Path, ...] = ()

    def __iter__(self) -> Iterator[Row]:
        return self.read()


def joined(parts: list[Rows]) -> Rows:
    def key() -> Any:
        keys = [part.key() for part in parts]
        return None if None in keys else keys

    paths = tuple(path for part in parts for path in part.paths)
    return Rows(lambda: itertools.chain.from_iterable(parts), key, paths)


def as_lists(rows: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the iterators among in-memory data sets into lists, which can be read again."""

    def repeatable(some: Any) -> Any:
        if type(some) is dict:  # of splits
            return as_lists(some)
        return list(some) if isinstance(some, Iterator) else some

    return {key: repeatable(some) for key, some in rows.items()}


def digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def open_split(
    source: str | Iterable[Mapping[str, Any]],
    split: str,
    config: str | None = None,
    context: ReadContext | None = None,
) -> Rows | None:
    """The rows of one split, or None if the source lacks it. A lone file or list is "train"."""
    context = context or ReadContext()
    if not isinstance(source, str | os.PathLike):
        return open_memory(source, split, "the data set", context)
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return _open_folder(path, config, split, context)
    if os.path.isfile(path):
        return open_files([path], context) if split == "train" else None
    could_be_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    in_local_folder = "/" in name and os.path.isdir(path.parent)
    if not could_be_hub_name or in_local_folder or readers.kind_by_name(path):
        raise InputError(f"There is no file or folder {name!r} (seen from {Path.cwd()}).")
    splits = _call_datasets("load_dataset", name, config)
    if "[" in split and split.partition("[")[0] in splits:
        splits = {split: _call_datasets("load_dataset", name, config, split=split)}
    return open_memory(splits, split, name, context)


def open_files(paths: list[Path], context: ReadContext, note: str = "") -> Rows:
    """The rows of one file after the other. Reading them adds `note` for the user."""

    def read() -> Iterator[Row]:
        if note:
            context.note(note)
        counts = {}
        for path in paths:
            checker = _Checker(str(path), without_gaps=context.without_gaps)
            yield from checker.rows(readers.read_file(path, context))
            counts[path] = checker.count
        empty = [path for path in paths if not counts[path]]
        if empty == paths or (empty and context.without_gaps):
            raise _empty(folder_splits.list_paths(empty))
        if empty:
            context.note(f"Files without a row: {folder_splits.list_paths(empty)}.")
        if not context.sample_by:
            _note_lines(
                context, [counts[path] for path in paths if readers.kind_of(path) == ".txt"]
            )

    def key() -> Any:
        # Notes are cached with the tokens.
        return [[[readers.kind_of(path), digest(path)] for path in paths], context.key(), note]

    return Rows(read, key, tuple(paths))


def open_memory(source: Any, split: str, name: str, context: ReadContext) -> Rows | None:
    rows = (source if isinstance(source, Mapping) else {"train": source}).get(split)
    if rows is None:
        return None
    if not isinstance(rows, Iterable) and not hasattr(rows, "__getitem__"):
        raise InputError(f"{name} is {reprlib.repr(rows)}. Give a path, a hub name or rows.")
    is_table = _is_plain_dataset(rows)

    def read() -> Iterator[Row]:
        if is_table:
            records = arrow_rows.read_dataset(rows, context)
        elif hasattr(rows, "features") and not context.keeps_nulls:
            records = arrow_rows.numbered(map(arrow_rows.without_nulls, rows))
        else:
            records = arrow_rows.numbered(rows)
        checker = _Checker(f"{name} ({split})")
        yield from checker.rows(records)
        if not checker.count:
            raise _empty(f"{name} ({split})")

    return Rows(read, lambda: arrow_rows.dataset_digest(rows) if is_table else None)


def _is_plain_dataset(rows: Any) -> bool:
    """Whether its rows are what its Arrow table holds. A format or a subclass may change them."""
    dataset = getattr(sys.modules.get("datasets"), "Dataset", None)
    return type(rows) is dataset and rows.format["type"] is None


def _note_lines(context: ReadContext, counts: list[int]) -> None:
    def counted(count: int, noun: str) -> str:
        return f"{count:,} {noun}{'' if count == 1 else 's'}"

    if counts:
        context.note(
            f"{counted(len(counts), 'text file')} became {counted(sum(counts), 'row')}, one for "
            "each line. For longer rows, add --sample_by document or --sample_by paragraph."
        )


def _call_datasets(function: str, name: str, *arguments: Any, **keywords: Any) -> Any:
    try:
        import datasets  # type: ignore[import-untyped, unused-ignore]
    except ImportError:
        raise InputError(
            f"{name!r} is no data file, and reading it as a Hugging Face data set needs the "
            "package `datasets`. Correct the path, or run `pip install datasets`."
        ) from None
    try:
        return getattr(datasets, function)(name, *arguments, **keywords)
    except Exception as error:
        raise InputError(
            f"{name!r} is no data file, and loading it as a Hugging Face data set failed: {error}"
        ) from error


def _open_folder(
    folder: Path, config_name: str | None, split: str, context: ReadContext
) -> Rows | None:
    config = folder_splits.find_config(folder, config_name)
    saved = {path.name for path in config.root.glob("*.json")}
    if "dataset_dict.json" in saved or {"state.json", "dataset_info.json"} <= saved:
        return _open_saved(config.root, split, context)
    if config.has_loader_settings:
        context.differs_from_first_release = True
        return _open_streamed(folder, config.name, split, context)
    paths, note = folder_splits.choose_files(config, split, context)
    if paths and paths != folder_splits.first_release_files(folder / (config_name or ""), split):
        context.differs_from_first_release = True
    return open_files(paths, context, note) if paths else None


def _open_streamed(
    folder: Path, config: str | None, split: str, context: ReadContext
) -> Rows | None:
    """Streaming bypasses the cache of `datasets`, which does not notice a changed file."""

    def read() -> Iterator[Row]:
        with folder_splits.as_input_errors(folder):
            yield from rows or []

    splits = _call_datasets("load_dataset", str(folder), config, streaming=True)
    rows = open_memory(splits, split, str(folder), context)
    return rows and Rows(read, rows.key)


def _open_saved(folder: Path, split: str, context: ReadContext) -> Rows | None:
    """Opens what `save_to_disk` wrote, as files if possible, so that no rows stay in memory."""
    saved = _call_datasets("load_from_disk", str(folder))
    rows: Any = (saved if isinstance(saved, Mapping) else {"train": saved}).get(split)
    if _is_plain_dataset(rows) and rows.cache_files and rows.format["columns"] == rows.column_names:
        return open_files([Path(file["filename"]) for file in rows.cache_files], context)
    return open_memory(saved, split, str(folder), context)


def _empty(name: str) -> InputError:
    return InputError(f"{name} is empty. It needs at least one row.")


class _Checker:
    """Checks one source's records, turns them into rows, and counts them."""

    def __init__(self, name: str, *, without_gaps: bool = False) -> None:
        self._name = name
        self._without_gaps = without_gaps
        self._gap: str | None = None
        self.count = 0

    def rows(self, records: Records) -> Iterator[Row]:
        return filter(None, itertools.starmap(self._row, records))

    def _row(self, place: str, fields: Any) -> Row | None:
        if fields is files.BLANK:
            self._gap = self._gap or place
            return None
        if self._gap and self._without_gaps:
            raise InputError(
                f"{self._name}, {self._gap} is empty. Fill it in or remove it, or rows would shift."
            )
        if not isinstance(fields, Mapping):
            raise InputError(
                f"{self._name}, {place}: the row is {reprlib.repr(fields)}. "
                'Write an object with named fields, such as {"text": "..."}.'
            )
        self.count += 1
        return f"{self._name}, {place}", fields
