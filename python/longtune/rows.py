"""Reads the rows of a data set from a file, a folder, the hub or memory."""

import csv
import itertools
import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from longtune.errors import InputError

# Where the row stands, such as "chat.jsonl, line 7", and its fields.
Row = tuple[str, Mapping[str, Any]]
_Records = Iterator[tuple[str, Any]]

_BLANK: Mapping[str, Any] = {}
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def open_split(
    source: str | Iterable[Mapping[str, Any]],
    split: str,
    config: str | None = None,
    *,
    without_gaps: bool = False,
) -> Iterator[Row] | None:
    """The rows of one split, or None if the source lacks it. A lone file or list is "train".

    `without_gaps` refuses an empty line between rows of text or CSV, where it may be a row.
    """
    rows = _open(source, split, config)
    return None if rows is None else _filled(rows, without_gaps)


def _filled(rows: Iterator[Row], without_gaps: bool) -> Iterator[Row]:
    gap = None
    for place, fields in rows:
        if fields is _BLANK:
            gap = gap or place
        elif gap and without_gaps:
            raise InputError(f"{gap} is empty. Fill it in or remove it, or the rows would shift.")
        else:
            yield place, fields


def _open(
    source: str | Iterable[Mapping[str, Any]], split: str, config: str | None
) -> Iterator[Row] | None:
    if not isinstance(source, str | os.PathLike):
        return _open_memory(source, split, "the data set")
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return _open_folder(path / (config or ""), split)
    if os.path.isfile(path):
        return _read_file(path) if split == "train" else None
    could_be_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    in_local_folder = "/" in name and os.path.isdir(path.parent)
    if not could_be_hub_name or in_local_folder or _READERS.keys() & set(path.suffixes):
        raise InputError(f"There is no file or folder {name!r} (seen from {Path.cwd()}).")
    splits = _call_datasets("load_dataset", name, config)
    if "[" in split and split.partition("[")[0] in splits:
        splits = {split: _call_datasets("load_dataset", name, config, split=split)}
    return _open_memory(splits, split, name)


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


def _open_memory(source: Any, split: str, name: str) -> Iterator[Row] | None:
    rows = (source if isinstance(source, Mapping) else {"train": source}).get(split)
    if rows is None:
        return None
    if not isinstance(rows, Iterable):
        raise InputError(f"{name} is {reprlib.repr(rows)}. Give a path, a hub name or rows.")
    is_arrow = hasattr(rows, "features")
    return _checked(f"{name} ({split})", _numbered(map(_without_nulls, rows) if is_arrow else rows))


def _open_folder(folder: Path, split: str) -> Iterator[Row] | None:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return _open_memory(_call_datasets("load_from_disk", str(folder)), split, str(folder))
    names = [
        name
        for name in sorted(path.relative_to(folder) for path in folder.rglob("*"))
        if name.suffix.lower() in _READERS and not any(part[0] == "." for part in name.parts)
    ]
    if not names:
        raise InputError(f"{folder} holds no data file. longtune reads {', '.join(_READERS)}.")
    chosen = [name for name in names if _is_named_for(name, split)]
    if split == "train" and not chosen:
        chosen = [name for name in names if not any(_is_named_for(name, s) for s in _SPLIT_WORDS)]
    return (row for name in chosen for row in _read_file(folder / name)) if chosen else None


def _is_named_for(name: Path, split: str) -> bool:
    words = _SPLIT_WORDS.get(split, re.escape(split))
    return bool(re.search(f"(?<![a-z])({words})(?![a-z])", str(name), re.IGNORECASE))


def _read_file(path: Path) -> Iterator[Row]:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path}: unknown kind of file. longtune reads {', '.join(_READERS)}.")
    try:
        yield from _checked(str(path), reader(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def _checked(name: str, records: _Records) -> Iterator[Row]:
    count = 0
    for place, fields in records:
        if not isinstance(fields, Mapping):
            raise InputError(
                f"{name}, {place}: the row is {reprlib.repr(fields)}. "
                'Write an object with named fields, such as {"text": "..."}.'
            )
        count += fields is not _BLANK
        yield f"{name}, {place}", fields
    if count == 0:
        raise InputError(f"{name} is empty. It needs at least one row.")


def _numbered(rows: Iterable[Any]) -> _Records:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every key of its column, which a template would print as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    # The decoder works by blocks; escaping the bad bytes lets us name their line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    with path.open(encoding=encoding, errors=errors) as file:
        try:
            for number, line in enumerate(file, 1):
                if re.search("[\0\udc80-\udcff]", line):
                    raise InputError(
                        f"{path}, line {number}: not UTF-8 text, or holds a NUL byte. "
                        "Save the file as UTF-8 text."
                    )
                yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise InputError(f"{path}: not valid {encoding} text. Save it as UTF-8.") from error


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    return ((n, line.rstrip("\n")) for n, line in enumerate(_lines(path), 1) if line.strip())


def _read_text(path: Path) -> _Records:
    for number, line in enumerate(_lines(path), 1):
        yield f"line {number}", {"text": line.rstrip("\n")} if line.strip() else _BLANK


def _read_json(path: Path) -> _Records:
    for index, (number, line) in enumerate(_filled_lines(path)):
        if index == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            document = _parse_json("".join(_lines(path)), path, 1)
            yield from _numbered(document if isinstance(document, list) else [document])
            return
        yield f"line {number}", _parse_json(line, path, number)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}: bad JSON at column {error.colno} "
            f"({error.msg}). Write one whole object on each line, or one list of objects."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {first_line}: unreadable JSON ({error}).") from None


def _read_csv(path: Path) -> _Records:
    csv.field_size_limit(2**31 - 1)  # The default refuses a long document.
    _, first_line = next(_filled_lines(path), (0, ""))
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=first_line.count)
    reader = csv.reader(_lines(path), delimiter=delimiter, strict=True)
    header: list[str] = []
    number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if not header:
                    header = [cell.strip() for cell in cells]
                    if len(set(filter(None, header))) < sum(map(bool, header)):
                        raise csv.Error(f"a column name occurs twice in {header}")
                elif len(cells) != len(header):
                    raise csv.Error(f"{len(cells)} cells under the header {reprlib.repr(header)}")
                else:
                    yield f"line {number}", dict(zip(header, cells, strict=True))
            elif header:
                yield f"line {number}", _BLANK
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: bad CSV ({error}). Name each column once in the first line, "
            f"and put quotes around cells that hold {delimiter!r}, a line break or a doubled quote."
        ) from None


def _read_parquet(path: Path) -> _Records:
    try:
        from pyarrow import ArrowException, parquet  # type: ignore[import-untyped, unused-ignore]
    except ImportError:
        raise InputError(f"{path}: reading Parquet needs `pip install pyarrow`.") from None
    try:
        batches = (batch.to_pylist() for batch in parquet.ParquetFile(path).iter_batches(256))
        yield from _numbered(map(_without_nulls, itertools.chain.from_iterable(batches)))
    except ArrowException as error:
        raise InputError(f"{path}: bad Parquet ({error}). Write or fetch it again.") from error


_READERS: dict[str, Callable[[Path], _Records]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
