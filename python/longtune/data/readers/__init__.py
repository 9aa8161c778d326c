"""Reads the rows of a data file, with the reader for its kind."""

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from longtune.data.readers import arrow_rows, csv_rows, files, json_rows, text_rows
from longtune.data.readers.files import ReadContext, Records
from longtune.errors import InputError

PLAIN_TEXT = (".txt", ".md")

_READERS: dict[str, Callable[[Path, ReadContext], Records]] = {
    ".jsonl": json_rows.read,
    ".ndjson": json_rows.read,
    ".json": json_rows.read,
    ".csv": lambda path, context: csv_rows.read(path, context, ",;\t|"),
    ".tsv": lambda path, context: csv_rows.read(path, context, "\t"),
    ".parquet": arrow_rows.read_parquet,
    ".arrow": arrow_rows.read_arrow,
    ".txt": lambda path, context: text_rows.read(path, context, "line"),
    ".md": lambda path, context: text_rows.read(path, context, "document"),
}


def kind_by_name(path: Path) -> str | None:
    """The file's extension, before that of any compression. None if no reader handles it."""
    ending = (path.with_suffix("") if files.is_compressed(path) else path).suffix.lower()
    return ending if ending in _READERS else None


def kind_of(path: Path) -> str | None:
    """As `kind_by_name`, but a zip file whose name does not tell has the kind of its one member."""
    if not kind_by_name(path) and path.suffix.lower() == ".zip":
        with contextlib.suppress(OSError, zipfile.BadZipFile):
            members = files.zip_members(path)
            return kind_by_name(Path(members[0])) if len(members) == 1 else None
    return kind_by_name(path)


def known_kinds() -> str:
    return f"{', '.join(_READERS)}, plain or as {', '.join(files.DECOMPRESSORS)}"


def read_file(path: Path, context: ReadContext) -> Records:
    try:
        if path.suffix.lower() == ".zip":
            files.refuse_lfs_pointer(path)
            files.only_member(path)
        if (kind := kind_of(path)) is None:
            raise InputError(f"{path}: unknown kind of file. longtune reads {known_kinds()}.")
        files.refuse_lfs_pointer(path)
        before = _stamp(path)
        yield from _READERS[kind](path, context)
        if _stamp(path) != before:
            raise InputError(f"{path} changed while it was read. Run again.")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}.") from error
    except UnicodeError as error:
        encoding = getattr(error, "encoding", "utf-16")
        raise InputError(f"{path}: not valid {encoding} text. Save it as UTF-8.") from error


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
