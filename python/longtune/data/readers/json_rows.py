"""Reads JSON Lines, or one JSON list of rows."""

import itertools
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from longtune.data.readers import files
from longtune.data.readers.files import ReadContext, Records
from longtune.errors import InputError

_SPACE = re.compile(r"\s*")
_LONGEST_WORD = len(r"\ud83d\ude00")  # An error this near the end may be a word cut short.
# Python needs many times the bytes that a small object has in the file, so they are counted too.
_BYTES_PER_OBJECT = 64


def read(path: Path, context: ReadContext) -> Records:
    stream = _JsonStream(path, context)
    if stream.skip("["):
        yield from _items(stream)
    else:
        while stream.peek():
            yield f"line {stream.line}", stream.take()
    if stream.first_repeat:
        context.note(stream.first_repeat)


class _JsonStream:
    """Takes values off the front of a text that is never in memory whole."""

    def __init__(self, path: Path, context: ReadContext) -> None:
        self._path = path
        self._context = context
        self._chunks = files.chunks(path)
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object)
        self._objects = 0  # in the value that is being taken
        self._text, self._at = "", 0
        self._is_all_read = False
        self.line = 1  # the line that `_at` is in
        self.first_repeat = ""  # a note about an object that has a key twice

    def peek(self) -> str:
        """The next character that is no space. Empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self._at += 1
        return found

    def take(self) -> Any:
        self.peek()
        while (found := self._decode()) is None:
            self._read_more()
        value, end = found
        self._check_size(_utf8_size(self._text, self._at, end))
        self._advance(end)
        return value

    def syntax_error(self, cause: str, lines_on: int = 0) -> InputError:
        found = f", as line {self.line + lines_on} shows" if lines_on else ""
        return InputError(
            f"{self._path}, line {self.line}: bad JSON ({cause}{found}). "
            "Write one whole object on each line, or one list of objects."
        )

    def _decode(self) -> tuple[Any, int] | None:
        """The next value and its end. None if it goes on in text that is still to be read."""
        self._objects = 0
        try:
            return self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_cut = "Unterminated" in error.msg or len(self._text) - error.pos <= _LONGEST_WORD
            if is_cut and not self._is_all_read:
                return None
            raise self.syntax_error(
                error.msg, self._text.count("\n", self._at, error.pos)
            ) from None
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            place = f"{self._path}, line {self.line}"
            raise InputError(f"{place}: unreadable JSON ({error}).") from None

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        self._objects += 1
        if self._objects > (most := self._context.most_row_bytes // _BYTES_PER_OBJECT):
            raise InputError(
                f"{self._path}, line {self.line}: the row holds more than {most:,} JSON objects, "
                "which is the limit for one row. Write each row on a line of its own."
            )
        fields = dict(pairs)
        if len(fields) < len(pairs) and not self.first_repeat:
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            self.first_repeat = (
                f"{self._path}, line {self.line}: an object has the key {key!r} twice. "
                "Wherever a key is repeated, its last value is used."
            )
        return fields

    def _check_size(self, row_bytes: int) -> None:
        self._context.check_size(self._path, f"line {self.line}", row_bytes)

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to
        if to > len(self._text) // 2:  # The text of a long row must not stay beside its value.
            self._text, self._at = self._text[to:], 0

    def _read_more(self) -> bool:
        """Doubles the text, so that a long value is parsed few times, or reads to the newline."""
        pieces = [self._text[self._at :]]
        size = _utf8_size(self._text, self._at, len(self._text))
        self._check_size(size)
        enough, is_one_line = min(2 * size, self._context.most_row_bytes), "\n" not in pieces[0]
        for chunk in self._chunks:
            pieces.append(chunk)
            size += len(chunk.encode())
            if size > enough or (is_one_line and "\n" in chunk):
                break
        self._text, self._at = "".join(pieces), 0
        self._is_all_read = len(pieces) == 1
        return not self._is_all_read


def _utf8_size(text: str, start: int, end: int) -> int:
    """The UTF-8 size of text[start:end], without copying it whole."""
    if text.isascii():
        return end - start
    step = 1 << 16
    return sum(len(text[at : min(at + step, end)].encode()) for at in range(start, end, step))


def _items(stream: _JsonStream) -> Records:
    for number in itertools.count(1):
        if stream.skip("]"):
            break
        if number > 1 and not stream.skip(","):
            raise stream.syntax_error("Expecting ',' or ']'")
        stream.peek()
        yield f"row {number} at line {stream.line}", stream.take()
    if stream.peek():
        raise stream.syntax_error("Text after the list")
