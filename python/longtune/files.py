"""Reads the rows of a data file, in whichever way it was saved."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import reprlib
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from longtune.errors import InputError

# Where each stands in its file, such as "line 7", and what it holds.
Records = Iterator[tuple[str, Any]]
BLANK: Mapping[str, Any] = {}  # An empty line of text or CSV, which may be meant as a row.

_COLUMNS = "text prompt completion messages conversations instruction output chosen real query"
_MOST_TITLE_LINES = 10
_CHUNK_CHARACTERS = 1 << 16


@dataclass
class Reading:
    """What a command wants of its files, and what they have to tell its user."""

    text_field: str = "text"
    without_gaps: bool = False  # An empty line between rows of text or CSV is refused.
    keeps_line_breaks: bool = False  # of plain text, where no EOS parts the lines
    sample_by: str | None = None  # as the option, for plain text
    columns: tuple[str, ...] = ()  # that --dataset_columns names
    notes: list[str] = field(default_factory=list)
    was_mended: bool = False  # whether the first release found other rows here


def kind_of(path: Path) -> str | None:
    """Its ending, before that of any compression. None if it is no data file."""
    inner = path.with_suffix("") if path.suffix.lower() in _UNPACKERS else path
    return inner.suffix.lower() if inner.suffix.lower() in _READERS else None


def known_kinds() -> str:
    return f"{', '.join(_READERS)}, plain or as {', '.join(_UNPACKERS)}"


def read_file(path: Path, reading: Reading) -> Records:
    try:
        is_zip = path.suffix.lower() == ".zip"
        if (kind := kind_of(path) or (kind_of(Path(_member(path))) if is_zip else None)) is None:
            raise InputError(f"{path}: unknown kind of file. longtune reads {known_kinds()}.")
        refuse_a_pointer(path)
        yield from _READERS[kind](path, reading)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}.") from error
    except UnicodeError as error:
        encoding = getattr(error, "encoding", "utf-16")
        raise InputError(f"{path}: not valid {encoding} text. Save it as UTF-8.") from error


def refuse_a_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise InputError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")


def numbered(rows: Any) -> Records:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def without_nulls(value: Any) -> Any:
    """Arrow gives each object every key of its column, which a template would print as null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow  # type: ignore[import-untyped, unused-ignore]

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


def _member(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
    if len(names) != 1:
        raise InputError(f"{path} holds {len(names)} files. Unpack it, and name the folder.")
    return names[0]


def _open_zip(path: Path) -> IO[bytes]:
    try:
        return zipfile.ZipFile(path).open(_member(path))
    except RuntimeError as error:  # It is encrypted, or packed by a method that Python lacks.
        raise InputError(f"{path} cannot be read: {error}. Unpack it first.") from error


def _open_bytes(path: Path) -> IO[bytes]:
    unpack = _UNPACKERS.get(path.suffix.lower())
    file: IO[bytes] = unpack(path) if unpack else path.open("rb")
    return file


def _pieces(path: Path, most_characters: int = -1) -> Iterator[str]:
    """The lines, with longer ones in several pieces."""
    with _open_bytes(path) as start:
        encoding = json.detect_encoding(start.read(4))
    # The decoder works by blocks; escaping the bad bytes lets us name their line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    number, starts_a_line = 1, True
    with io.TextIOWrapper(_open_bytes(path), encoding, errors) as file:
        while piece := file.readline(most_characters):
            if re.search("[\0\udc80-\udcff]", piece):
                raise InputError(
                    f"{path}, line {number}: not UTF-8 text, or holds a NUL byte. "
                    "Save the file as UTF-8 text."
                )
            yield piece.removeprefix("\ufeff") if starts_a_line else piece
            starts_a_line = piece.endswith("\n")
            number += starts_a_line


def _read_text(path: Path, reading: Reading) -> Records:
    for number, line in enumerate(_pieces(path), 1):
        if reading.keeps_line_breaks:
            yield f"line {number}", {"text": line}
        else:
            yield f"line {number}", {"text": line.rstrip("\n")} if line.strip() else BLANK


class _JsonStream:
    """Takes values off the front of a text that is never in memory whole."""

    _decoder = json.JSONDecoder()
    _space = re.compile(r"\s*")

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pieces = _pieces(path, _CHUNK_CHARACTERS)
        self._text, self._at = "", 0
        self.line = 1  # of `_at`

    def peek(self) -> str:
        """The next character that is no space. Empty at the end."""
        while True:
            space = self._space.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def take(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # A fault before the last line is no mere lack of what follows.
                may_go_on = "\n" not in self._text[error.pos :].rstrip()
                if may_go_on and self._read_more():
                    continue
                raise self.fault(error.msg, self._text.count("\n", self._at, error.pos)) from None
            except (ValueError, RecursionError) as error:
                place = f"{self._path}, line {self.line}"
                raise InputError(f"{place}: unreadable JSON ({error}).") from None
            self._advance(end)
            return value

    def fault(self, cause: str, lines_on: int = 0) -> InputError:
        found = f", as line {self.line + lines_on} shows" * bool(lines_on)
        return InputError(
            f"{self._path}, line {self.line}: bad JSON ({cause}{found}). "
            "Write one whole object on each line, or one list of objects."
        )

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least as much again, so that a long value is parsed only a few times."""
        parts = [self._text[self._at :]]
        missing = len(parts[0])
        for piece in self._pieces:
            parts.append(piece)
            if (missing := missing - len(piece)) < 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def _read_json(path: Path, _: Reading) -> Records:
    stream = _JsonStream(path)
    if not stream.skip("["):
        while stream.peek():
            yield f"line {stream.line}", stream.take()
        return
    for number in itertools.count(1):
        if stream.skip("]"):
            break
        if number > 1 and not stream.skip(","):
            raise stream.fault("Expecting ',' or ']'")
        stream.peek()
        yield f"row {number} at line {stream.line}", stream.take()
    if stream.peek():
        raise stream.fault("Text after the list")


def _find_header(path: Path, reading: Reading) -> tuple[int, str]:
    """The lines before the first that names a known column, and the delimiter in that."""
    known = {*_COLUMNS.split(), reading.text_field.lower()}
    delimiters = "\t" if kind_of(path) == ".tsv" else ",;\t|"
    lines = list(itertools.islice(_pieces(path), _MOST_TITLE_LINES + 1))
    for index, line in enumerate(lines):
        delimiter = max(delimiters, key=line.count)
        cells = [cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)]
        # A title does not fill every column.
        above = [sum(map(bool, map(str.strip, other.split(delimiter)))) for other in lines[:index]]
        if known & set(cells) and max(above, default=0) < max(len(cells), 2):
            return index, delimiter
    return 0, max(delimiters, key=next(filter(str.strip, lines), "").count)


def _read_csv(path: Path, reading: Reading) -> Records:
    csv.field_size_limit(2**31 - 1)  # The default refuses a long document.
    skipped, delimiter = _find_header(path, reading)
    lines = _pieces(path)
    if titles := sum(
        bool(line.strip(f" \n{delimiter}")) for line in itertools.islice(lines, skipped)
    ):
        reading.notes.append(f"Lines above the header that are taken for a title: {titles}.")
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    header: list[str] = []
    number = skipped + 1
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
                yield f"line {number}", BLANK
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: bad CSV ({error}). Name each column once in the first line, "
            f"and put quotes around cells that hold {delimiter!r}, a line break or a doubled quote."
        ) from None


def _read_parquet(path: Path, _: Reading) -> Records:
    from pyarrow import ArrowException, parquet  # type: ignore[import-untyped, unused-ignore]

    try:
        with _open_bytes(path) as file:
            batches = (batch.to_pylist() for batch in parquet.ParquetFile(file).iter_batches(256))
            yield from numbered(map(without_nulls, itertools.chain.from_iterable(batches)))
    except ArrowException as error:
        raise InputError(f"{path}: bad Parquet ({error}). Write or fetch it again.") from error


_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zip": _open_zip,
}
_READERS: dict[str, Callable[[Path, Reading], Records]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
