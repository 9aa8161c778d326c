"""Finds the rows of a data set in a file, a folder, the hub or memory."""

import hashlib
import itertools
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longtune import files
from longtune.errors import InputError
from longtune.files import Reading, Records

# Where the row stands, such as "chat.jsonl, line 7", and its fields.
Row = tuple[str, Mapping[str, Any]]

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


@dataclass
class Rows:
    """Nothing is read until it is asked for."""

    read: Callable[[], Iterator[Row]]
    key: Callable[[], Any]  # JSON that stands for their contents, or None if nothing does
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
    """Data sets that can be read more than once."""
    return {key: list(some) if isinstance(some, Iterator) else some for key, some in rows.items()}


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
    reading: Reading | None = None,
) -> Rows | None:
    """The rows of one split, or None if the source lacks it. A lone file or list is "train"."""
    reading = reading or Reading()
    if not isinstance(source, str | os.PathLike):
        return open_memory(source, split, "the data set")
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return _open_folder(path / (config or ""), split, reading)
    if os.path.isfile(path):
        return open_file(path, reading) if split == "train" else None
    could_be_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    in_local_folder = "/" in name and os.path.isdir(path.parent)
    if not could_be_hub_name or in_local_folder or files.kind_of(path):
        raise InputError(f"There is no file or folder {name!r} (seen from {Path.cwd()}).")
    splits = _call_datasets("load_dataset", name, config)
    if "[" in split and split.partition("[")[0] in splits:
        splits = {split: _call_datasets("load_dataset", name, config, split=split)}
    return open_memory(splits, split, name)


def open_file(path: Path, reading: Reading) -> Rows:
    def read() -> Iterator[Row]:
        return _checked(str(path), files.read_file(path, reading), reading.without_gaps)

    return Rows(read, lambda: [files.kind_of(path), digest(path)], (path,))


def open_memory(source: Any, split: str, name: str) -> Rows | None:
    rows = (source if isinstance(source, Mapping) else {"train": source}).get(split)
    if rows is None:
        return None
    if not isinstance(rows, Iterable) and not hasattr(rows, "__getitem__"):
        raise InputError(f"{name} is {reprlib.repr(rows)}. Give a path, a hub name or rows.")
    is_arrow = hasattr(rows, "features")

    def read() -> Iterator[Row]:
        records = files.numbered(map(files.without_nulls, rows) if is_arrow else rows)
        return _checked(f"{name} ({split})", records)

    # A transform that is applied in reading leaves no trace in the fingerprint's data.
    is_plain = is_arrow and getattr(rows, "format", {}).get("type") is None
    return Rows(read, lambda: getattr(rows, "_fingerprint", None) if is_plain else None)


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


def _open_folder(folder: Path, split: str, reading: Reading) -> Rows | None:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return open_memory(_call_datasets("load_from_disk", str(folder)), split, str(folder))
    names = [
        name
        for name in sorted(path.relative_to(folder) for path in folder.rglob("*"))
        if files.kind_of(name) and not any(part[0] == "." for part in name.parts)
    ]
    if not names:
        raise InputError(f"{folder} holds no data file. longtune reads {files.known_kinds()}.")
    chosen = [name for name in names if _is_named_for(name, split)]
    for name in chosen:
        if (
            len(kinds := [kind for kind in _SPLIT_WORDS if _is_named_for(name, kind)]) > 1
            and "train" in kinds
        ):
            raise InputError(f"{folder / name} is named for {' and '.join(kinds)} data. Rename it.")
    if split == "train" and not chosen:
        chosen = [name for name in names if not any(_is_named_for(name, s) for s in _SPLIT_WORDS)]
    return joined([open_file(folder / name, reading) for name in chosen]) if chosen else None


def _is_named_for(name: Path, split: str) -> bool:
    words = _SPLIT_WORDS.get(split, re.escape(split))
    return bool(re.search(f"(?<![a-z])({words})(?![a-z])", str(name), re.IGNORECASE))


def _checked(name: str, records: Records, without_gaps: bool = False) -> Iterator[Row]:
    gap, is_empty = None, True
    for place, fields in records:
        if fields is files.BLANK:
            gap = gap or place
            continue
        if gap and without_gaps:
            raise InputError(
                f"{name}, {gap} is empty. Fill it in or remove it, or rows would shift."
            )
        if not isinstance(fields, Mapping):
            raise InputError(
                f"{name}, {place}: the row is {reprlib.repr(fields)}. "
                'Write an object with named fields, such as {"text": "..."}.'
            )
        is_empty = False
        yield f"{name}, {place}", fields
    if is_empty:
        raise InputError(f"{name} is empty. It needs at least one row.")
