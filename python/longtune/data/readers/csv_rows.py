"""Reads a table of comma-separated values, as people and spreadsheets save them."""

import csv
import itertools
import re
import reprlib
from pathlib import Path
from typing import Any, NamedTuple

from longtune.data.readers import files
from longtune.data.readers.files import ReadContext, Records
from longtune.errors import InputError

_COLUMNS = (
    "text prompt completion messages conversations instruction output response question answer "
    "chosen real query"
)
_MOST_TITLE_LINES = 10
_NO_DELIMITER = "\0"  # No text file has it.


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    is_spaced: bool = False  # whether a space follows each delimiter, as people type it


def read(path: Path, context: ReadContext, delimiters: str) -> Records:
    csv.field_size_limit(2**31 - 1)  # The default refuses a long document.
    top = next(files.chunks(path), "").split("\n")[: _MOST_TITLE_LINES + 1]
    header = _find_header(top, context, delimiters)
    if titles := sum(
        bool(line.strip(f" {header.delimiter}")) for line in top[: header.lines_above]
    ):
        context.note(f"Lines above the header that are taken for a title: {titles}.")
    if header.is_spaced:
        context.note("Spaces before a cell are left out, as they are in the header.")
        context.differs_from_first_release = True
    table = _Table(path, context, header)
    yield from iter(table.next_record, None)
    if table.undivided:
        context.note(
            f"{path} has one column, so commas are text. Rows with one: {table.undivided:,}."
        )


def _find_header(lines: list[str], context: ReadContext, delimiters: str) -> _Header:
    """The header is the first line that names a known column."""
    known = {*_COLUMNS.split(), *map(str.lower, (context.text_field, *context.columns))}

    def names(line: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=max(delimiters, key=line.count)), [])
        return [cell.strip().strip('"').strip().lower() for cell in cells]

    def is_wider_header(line: str) -> bool:
        cells = names(line)
        is_prose = any(" " in cell for cell in cells) or re.search(r"[,;] |[.?!]$", line)
        return len(cells) > 1 and not known.isdisjoint(cells) and not is_prose

    for index, line in enumerate(lines):
        delimiter, cells = max(delimiters, key=line.count), names(line)
        # A title does not fill every column.
        above = [sum(map(bool, map(str.strip, other.split(delimiter)))) for other in lines[:index]]
        if known.isdisjoint(cells) or max(above, default=0) >= max(len(cells), 2):
            continue
        if len(cells) > 1:
            is_spaced = line.count(f"{delimiter} ") == len(cells) - 1
            return _Header(index, delimiter, is_spaced)
        if not is_wider_header(next(filter(str.strip, lines[index + 1 :]), "")):
            # Where the delimiter is a semicolon, a spreadsheet puts no quotes around commas.
            return _Header(index, _NO_DELIMITER if "," in delimiters else delimiter)
    return _Header(0, max(delimiters, key=next(filter(str.strip, lines), "").count))


class _Table:
    def __init__(self, path: Path, context: ReadContext, header: _Header) -> None:
        self._path = path
        self._context = context
        self._delimiter = header.delimiter
        self._is_spaced = header.is_spaced
        lines = files.parts(path, b"\n", context, keeps_separator=True)
        self._lines = itertools.starmap(
            self._counted, itertools.islice(lines, header.lines_above, None)
        )
        self._names: list[str] = []
        self._line = self._row_bytes = 0  # of the row that is being read
        self.undivided = 0  # rows of a lone column that have a comma outside quotes

    def next_record(self) -> tuple[str, Any] | None:
        try:
            while (cells := self._next_cells()) is not None:
                is_blank = all(not cell or cell.isspace() for cell in cells)
                if self._names:
                    return f"line {self._line}", files.BLANK if is_blank else self._fields(cells)
                if not is_blank:
                    self._take_names(cells)
        except csv.Error as error:
            delimiter = self._delimiter.replace(_NO_DELIMITER, ",")
            cause = str(error).replace(f"'{_NO_DELIMITER}'", "the line's end")
            raise InputError(
                f"{self._path}, line {self._line}: bad CSV ({cause}). Name each column once in the "
                f"first line, and put quotes around cells that hold {delimiter!r}, a line break or "
                "a doubled quote."
            ) from None
        return None

    def _next_cells(self) -> list[str] | None:
        """Each row gets a new reader, which keeps four bytes a character of its longest cell."""
        self._row_bytes = 0
        cells = next(
            csv.reader(
                self._lines,
                delimiter=self._delimiter,
                skipinitialspace=self._is_spaced,
                strict=True,
            ),
            None,
        )
        return cells and [cell.encode("latin-1").decode() for cell in cells]

    def _counted(self, number: int, line: bytearray) -> str:
        """Checks the row's size. Decodes as Latin-1, since one emoji would quadruple a string."""
        if self._row_bytes == 0:
            self._line = number
            is_bare = self._delimiter == _NO_DELIMITER and not line.startswith(b'"')
            if is_bare and b"," in line:
                self.undivided += 1
        self._row_bytes += len(line)
        self._context.check_size(self._path, f"line {self._line}", self._row_bytes)
        return line.decode("latin-1")

    def _take_names(self, cells: list[str]) -> None:
        self._names = [cell.strip() for cell in cells]
        if len(set(filter(None, self._names))) < sum(map(bool, self._names)):
            raise csv.Error(f"a column name occurs twice in {self._names}")

    def _fields(self, cells: list[str]) -> dict[str, str]:
        if len(cells) != len(self._names):
            raise csv.Error(f"{len(cells)} cells under the header {reprlib.repr(self._names)}")
        return {name: cell for name, cell in zip(self._names, cells, strict=True) if name or cell}
