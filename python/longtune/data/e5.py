"""Reads LLM2Vec's E5 folder: a JSON Lines file for each task, each with its instruction."""

import ast
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from longtune.data.readers.files import ReadContext
from longtune.data.sources import Row, Rows, open_files
from longtune.errors import InputError
from longtune.options.config_files import read_mapping
from longtune.options.settings import DataSettings

NAME = "E5"
MARKER = "!@#$%^&*()"  # Before it stands an instruction, which is attended to and not pooled.


def read_files(data: DataSettings, say: Callable[[str], None], context: ReadContext) -> list[Rows]:
    """The rows of each file."""
    if data.sample_by:
        raise InputError(f"--sample_by divides only .txt and .md files, and {NAME} has none.")
    folder, named = data.dataset_file_path, data.instructions
    if not (files := folder and sorted(Path(folder).glob("[!.]*.jsonl"))):
        raise InputError(
            f"--dataset_name {NAME} needs a folder of .jsonl files in --dataset_file_path"
            + (f", and {folder} has none." if folder else ".")
        )
    found = read_mapping(Path(named), "the instructions") if named else _installed_instructions()
    instructions = {str(name).removesuffix(".jsonl"): found[name] for name in found}
    unknown = [file.name for file in files if file.stem not in instructions]
    if unknown and (named or len(unknown) == len(files)):
        raise InputError(
            f"{named or 'llm2vec'} has no instruction for {', '.join(unknown)}. Give each file "
            "one with --instructions, or take it out of the folder."
        )
    if unknown:
        say(f"Left out, as by llm2vec, which has no instruction for them: {', '.join(unknown)}.")
    return [
        _rows_of(file, instructions[file.stem], context)
        for file in files
        if file.name not in unknown
    ]


def _rows_of(file: Path, instruction: Any, context: ReadContext) -> Rows:
    """The file's rows, with an instruction before each query. Several are used in rotation."""
    turns = instruction if isinstance(instruction, list) else [instruction]
    if not turns or not all(isinstance(turn, str) for turn in turns):
        raise InputError(f"The instruction for {file.name} must be a string, or a list of them.")
    rows = open_files([file], context)

    def read() -> Iterator[Row]:
        for index, (place, fields) in enumerate(rows):
            query = fields.get("query")
            if isinstance(query, str):
                query = f"{turns[index % len(turns)]}; {MARKER}{query}"
            yield place, {**fields, "query": query, "instruction": None}

    return Rows(read, lambda: [rows.key(), turns])


def _installed_instructions() -> dict[str, Any]:
    """Parses them from llm2vec's source. Importing it would need a much older Transformers."""
    spec = importlib.util.find_spec("llm2vec")
    for package in (spec and spec.submodule_search_locations) or []:
        source = Path(package, "dataset", "E5Data.py")
        for statement in ast.parse(source.read_bytes()).body if source.exists() else []:
            match statement:
                case ast.Assign(targets=[ast.Name(id="E5_EMBEDDING_PROMPTS")], value=value):
                    return dict(ast.literal_eval(value))
    raise InputError(
        f"--dataset_name {NAME} needs each file's instruction. Give --instructions FILE, or run "
        "`pip install --no-deps llm2vec`."
    )
