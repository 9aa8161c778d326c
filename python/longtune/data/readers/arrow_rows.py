"""Reads Parquet files, Arrow files and `datasets.Dataset` objects, one row at a time."""

import contextlib
import hashlib
import itertools
import json
import mmap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from longtune.data.readers import files
from longtune.data.readers.files import ReadContext, Records
from longtune.errors import InputError, one_line

Batch = Any  # A pyarrow.RecordBatch or Table. pyarrow is imported only once it is needed.

_BUFFER_BYTES = 1 << 20
_MOST_SPENT_BYTES = 16 << 20  # After so many bytes of rows, their memory is released.


def read_parquet(path: Path, context: ReadContext) -> Records:
    import pyarrow.parquet  # type: ignore[import-untyped, unused-ignore]

    with _as_input_errors(path, "Parquet"), files.open_bytes(path) as file:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        _check_sizes(path, file, table.metadata, context)
        # The first release read JSON values as strings, and maps as pairs.
        context.differs_from_first_release |= _has_json_or_map(table.schema_arrow)
        release = pyarrow.default_memory_pool().release_unused
        yield from _records(path, _parquet_rows(table), table.schema_arrow, context, release)


def read_arrow(path: Path, context: ReadContext) -> Records:
    import pyarrow

    def release() -> None:
        if mapped is not None:
            mapped.madvise(mmap.MADV_DONTNEED)

    with files.open_bytes(path) as file:
        start = file.read(6)
    with _as_input_errors(path, "Arrow"), files.open_bytes(path) as file:
        # A batch has a thousand rows as `datasets` writes it. Mapped, it need not be in memory.
        can_map = start and not files.is_compressed(path)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if can_map else None
        source = file if mapped is None else pyarrow.py_buffer(mapped)
        if start == b"ARROW1":
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(source)
        yield from _records(path, _rows(map(_validated, batches)), reader.schema, context, release)


def read_dataset(dataset: Any, context: ReadContext) -> Records:
    return numbered(map(_row_converter(dataset.data.schema, context), _rows(_batches(dataset))))


def dataset_digest(dataset: Any) -> str:
    """A hash of the contents. A `datasets` fingerprint covers the steps, and not what they read."""
    import pyarrow

    sink = _HashingSink()
    for table in _batches(dataset):
        table = table.replace_schema_metadata()  # noqa: PLW2901
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
    return sink.hash.hexdigest()


def numbered(rows: Iterable[Any]) -> Records:
    return map(lambda number, row: (f"row {number}", row), itertools.count(1), rows)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object every key of its column, which a template would print as null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


class _HashingSink:
    """As much of a file as pyarrow needs to write to."""

    closed = False

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.write = self.hash.update


@contextlib.contextmanager
def _as_input_errors(path: Path, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, json.JSONDecodeError, OverflowError, RecursionError) as error:
        cause = one_line(error)
        raise InputError(f"{path}: bad {kind} ({cause}). Write or fetch it again.") from error


def _check_sizes(path: Path, file: IO[bytes], metadata: Any, context: ReadContext) -> None:
    """Refuses rows and pages that are too large, before anything is decompressed."""
    first_row = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.num_rows:
            place = f"row {first_row}" + (" or one after it" if group.num_rows > 1 else "")
            context.check_size(path, place, group.total_byte_size // group.num_rows)
        for column in map(group.column, range(group.num_columns)):
            if column.total_uncompressed_size <= context.most_page_bytes:
                continue
            if (size := _first_page_bytes(file, column)) > context.most_page_bytes:
                raise InputError(
                    f"{path}, row {first_row}: {column.path_in_schema!r} is stored in a page of "
                    f"{files.in_mib(size)}, which can only be read whole, and the memory allows "
                    f"{files.in_mib(context.most_page_bytes)}. Raise --host_memory, or write the "
                    "file again with a smaller row_group_size."
                )
        first_row += group.num_rows


def _first_page_bytes(file: IO[bytes], column: Any) -> int:
    """pyarrow does not tell. A page's header starts with its type and its unpacked size, each as a
    byte for the field and a zigzag varint (Thrift's compact protocol)."""
    file.seek(column.dictionary_page_offset or column.data_page_offset)
    value = 0
    for index, byte in enumerate(file.read(8)[3:]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            break
    return value >> 1


def _batches(dataset: Any) -> Iterator[Batch]:
    """Views of the rows and columns that the data set shows, in its order."""
    shown = dataset.format
    columns = None if shown["output_all_columns"] else shown["columns"]
    batches: Iterator[Batch] = dataset.with_format("arrow", columns=columns).iter(batch_size=1000)
    return batches


def _rows(batches: Iterable[Batch]) -> Iterator[Batch]:
    return (batch.slice(index, 1) for batch in batches for index in range(batch.num_rows))


def _parquet_rows(table: Any) -> Iterator[Batch]:
    """No number in the file tells how long the next rows are, so only a batch of one is safe."""
    for group in range(table.num_row_groups):
        batches = table.iter_batches(batch_size=1, row_groups=[group], use_threads=False)
        yield from itertools.islice(batches, max(table.metadata.row_group(group).num_rows - 1, 0))
        last = list(batches)  # This ends the reader, which holds two more copies of the row.
        while last:
            yield last.pop()


def _validated(batch: Batch) -> Batch:
    """Validates the batch, but not fully if it is large: that would load all of it into memory."""
    batch.validate(full=batch.get_total_buffer_size() <= _MOST_SPENT_BYTES)
    return batch


def _records(
    path: Path,
    rows: Iterable[Batch],
    schema: Any,
    context: ReadContext,
    release: Callable[[], None],
) -> Records:
    convert = _row_converter(schema, context)
    spent = 0

    def fields(number: int, row: Batch) -> Any:
        nonlocal spent
        spent += (size := row.get_total_buffer_size())  # The batch's size is quick to find.
        if size > context.most_row_bytes:
            context.check_size(path, f"row {number}", row.nbytes)
        return convert(row)

    def released(row: Any) -> Any:
        nonlocal spent
        if spent > _MOST_SPENT_BYTES:
            release()
            spent = 0
        return row

    return numbered(map(released, map(fields, itertools.count(1), rows)))


def _row_converter(schema: Any, context: ReadContext) -> Callable[[Batch], Any]:
    import pyarrow

    convert = _converter(pyarrow.struct(schema), context.keeps_nulls)
    may_keep_nulls = _has_json_or_map(schema)

    def fields(row: Batch) -> Any:
        found = convert(row.to_pylist()[0])
        if may_keep_nulls and not context.differs_from_first_release:
            context.differs_from_first_release = found != without_nulls(found)
        return found

    return fields


def _converter(kind: Any, keeps_nulls: bool) -> Callable[[Any], Any]:
    """Turns what pyarrow gives for a value of this type into what JSON would hold.

    Arrow may have added a struct's nulls. Those in a JSON value or a map are meant, so they stay.
    """
    from pyarrow import types

    def unless_null(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda value: None if value is None else convert(value)

    if _is_json(kind):
        return unless_null(json.loads)
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type, keeps_nulls) for field in kind}
        return unless_null(
            lambda row: {
                key: fields[key](item)
                for key, item in row.items()
                if keeps_nulls or item is not None
            }
        )
    if types.is_map(kind):
        item = _converter(kind.item_type, keeps_nulls)
        return unless_null(lambda pairs: {key: item(value) for key, value in pairs})
    if (
        kind.num_fields == 1
        and not types.is_union(kind)
        and not types.is_primitive(kind.value_type)
    ):
        item = _converter(kind.value_type, keeps_nulls)
        return unless_null(lambda values: list(map(item, values)))
    return lambda value: value


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _has_json_or_map(fields: Iterable[Any]) -> bool:
    from pyarrow import types

    return any(
        _is_json(kind)
        or types.is_map(kind)
        or _has_json_or_map(map(kind.field, range(kind.num_fields)))
        for kind in (field.type for field in fields)
    )
