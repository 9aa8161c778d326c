"""Reads plain text by lines, paragraphs or documents, as `datasets` does."""

import itertools
from pathlib import Path
from typing import Any

from longtune.data.readers import files
from longtune.data.readers.files import ReadContext, Records

_SEPARATORS = {"line": b"\n", "paragraph": b"\n\n", "document": None}


def read(path: Path, context: ReadContext, usual_unit: str) -> Records:
    unit = context.sample_by or usual_unit

    def record(line: int, part: bytearray) -> tuple[str, Any] | None:
        text = part.decode()
        if text and (context.keeps_line_breaks or not text.isspace()):
            return f"line {line}", {context.text_field: text}
        return (f"line {line}", files.BLANK) if unit == "line" else None

    texts = files.parts(path, _SEPARATORS[unit], context, keeps_separator=context.keeps_line_breaks)
    return filter(None, itertools.starmap(record, texts))
