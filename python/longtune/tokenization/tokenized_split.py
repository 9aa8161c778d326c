"""Reads and tokenizes one split of a command's data."""

import datetime
import hashlib
import importlib.metadata
import json
import os
import pickle
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from longtune.data import e5, folder_splits, selection
from longtune.data.columns import mapped_columns
from longtune.data.readers.files import ReadContext
from longtune.data.sources import Row, Rows, digest
from longtune.errors import InputError
from longtune.options.config_files import Options
from longtune.tokenization.chat_template import DATE_FUNCTION
from longtune.tokenization.embedding_encoder import EmbeddingEncoder
from longtune.tokenization.labels import Encoded
from longtune.tokenization.pending_answer import pending_answer_of
from longtune.tokenization.row_encoder import RowEncoder
from longtune.tokenization.tokenizer import FILE_ENDINGS, Tokenizer

# Raise it when the same rows are to give other tokens, so that cached ones are not used.
_RULES_VERSION = 2
_TOKEN_OPTIONS = (
    "command dataset_text_field completion_only_loss assistant_only_loss append_eos eos_token "
    "objective text_template trust_remote_code dataset_columns sample_by"
)


class DataRow(NamedTuple):
    """As in include/longtune/data_row.h. A prompt also has its line for the file of answers."""

    samples: list[tuple[Any, Any]]  # buffers of int32. Labels are None where they are the ids.
    place: str
    group: int | None
    is_masked: bool
    pending: bytes | None


class SplitSummary(NamedTuple):
    """Of a split whose rows have all been read."""

    notes: list[str]
    stop_tokens: list[int]  # that its samples teach
    differs_from_first_release: bool  # whether the first release gave other tokens

    def as_text(self) -> str:
        """As src/format/token_file.h stores it."""
        stops = "\0" + " ".join(map(str, self.stop_tokens)) if self.stop_tokens else ""
        return "\n".join(dict.fromkeys(self.notes)).replace("\0", "") + stops


Tokenized = Generator[DataRow | SplitSummary, None, None]


def answers_prompts(options: Options) -> bool:
    command = options["command"]
    return bool(command == "generate" or (command == "spin" and options["output_file"]))


def chosen_encoder(options: Options, get_tokenizer: Callable[[], Tokenizer]) -> RowEncoder:
    return RowEncoder(
        get_tokenizer,
        text_field=options["dataset_text_field"],
        completion_only_loss=options["completion_only_loss"],
        assistant_only_loss=options["assistant_only_loss"],
        reads_pairs=options["command"] in ("dpo", "spin"),
        append_eos=options["append_eos"],
        columns=options["dataset_columns"] or [],
        date=datetime.date.fromisoformat(options["template_date"]),
    )


def _tokenizer_files(place: Path) -> list[Path] | None:
    """None for a hub name."""
    if not place.is_dir():
        return [place] if place.is_file() else None
    others = ("checkpoint.json", "run.json", "adapter_config.json", "longtune.json")
    return [
        path
        for path in sorted([*place.iterdir(), *place.glob("*chat_templates/*")])
        if path.suffix in FILE_ENDINGS and path.name not in others and path.is_file()
    ]


def _writes_the_date(path: Path) -> bool:
    has_templates = not path.name.startswith(("tokenizer.", "vocab.", "merges."))
    return has_templates and DATE_FUNCTION.encode() in path.read_bytes()


class TokenizedSplit:
    def __init__(
        self,
        options: Options,
        say: Callable[[str], None],
        get_tokenizer: Callable[[], Tokenizer],
        *,
        evaluation: bool,
    ) -> None:
        self._options = options
        self._tokenizer = get_tokenizer
        self._context = ReadContext(
            text_field=options["dataset_text_field"],
            without_gaps=options["command"] == "encode",
            keeps_line_breaks=not options["append_eos"],
            sample_by=options["sample_by"],
            columns=tuple(filter(None, mapped_columns(options["dataset_columns"] or []).values())),
        )
        self._is_e5 = options["command"] == "embed" and options["dataset_name"] == e5.NAME
        self._groups = self._open(say, evaluation)
        source = options["dataset_name"]
        if not evaluation and isinstance(source, str) and os.path.isdir(source) and self._groups:
            paths = folder_splits.list_paths([*self._groups[0].paths]) or "all"
            say(f"Of the folder's files, these are training data: {paths}.")

    def exists(self) -> bool:
        return bool(self._groups)

    def key(self, tokenizer_folder: Path, model_type: str | None) -> str:
        """Of all that its tokens depend on. Empty if that is not known."""
        options = self._options
        places = [tokenizer_folder, *map(Path, filter(None, [options["chat_template_path"]]))]
        parts = [group.key() for group in self._groups]
        if not parts or None in parts:
            return ""
        for files in map(_tokenizer_files, places):
            if files is None:
                return ""
            parts.append({path.name: digest(path) for path in files})
            parts.append(any(map(_writes_the_date, files)) and options["template_date"])
        parts += [options[name] for name in _TOKEN_OPTIONS.split()]
        parts += [options["iterations"] is None, model_type, _RULES_VERSION]
        parts += map(importlib.metadata.version, ("transformers", "tokenizers"))
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def keep_within(self, room_bytes: int) -> None:
        """Has a file that cannot be read in so much memory refused for what it is."""
        context = self._context
        context.most_page_bytes = min(context.most_page_bytes, room_bytes // 2)

    def tokenized(self, set_place: Callable[[str], None] = lambda _: None) -> Tokenized:
        """The rows, and last their summary. `tell` gets each row's place before it is tokenized."""
        options = self._options
        encoder: RowEncoder | EmbeddingEncoder = chosen_encoder(options, self._tokenizer)
        if options["command"] in ("embed", "encode"):
            settings = options["dataset_text_field"], options["text_template"]
            encoder = EmbeddingEncoder(self._tokenizer, *settings, options["dataset_columns"] or [])
        for group, rows in enumerate(self._groups):
            for row in rows:
                set_place(row[0])
                yield from self._data_rows(row, encoder, group if self._is_e5 else None)
                del row  # A long one must not stay while the next is read.
        encoder.columns.finish()
        yield SplitSummary(
            self._context.notes + encoder.notes.lines(),
            sorted(encoder.stop_tokens) if isinstance(encoder, RowEncoder) else [],
            self._context.differs_from_first_release or encoder.notes.differs_from_first_release,
        )

    def _open(self, say: Callable[[str], None], evaluation: bool) -> list[Rows]:
        options = self._options
        if not self._is_e5 and (options["dataset_file_path"] or options["instructions"]):
            raise InputError(
                f"--dataset_file_path and --instructions go with --dataset_name {e5.NAME}."
            )
        has_own = evaluation and options["eval_dataset_name"] is not None
        if self._is_e5 and not has_own:
            return [] if evaluation else e5.read_files(options, say, self._context)
        if options["custom_dataset.file"] and not has_own:
            rows = selection.custom_rows(
                options, "validation" if evaluation else "train", self._tokenizer
            )
        else:
            choose = selection.evaluation_rows if evaluation else selection.training_rows
            rows = choose(options, self._context)
        return [] if rows is None else [rows]

    def _data_rows(
        self, row: Row, encoder: RowEncoder | EmbeddingEncoder, group: int | None
    ) -> Iterator[DataRow]:
        """One, or none if the row says not to be trained on."""
        samples, pending = self._encoded(row, encoder), None
        if not samples:
            return
        if isinstance(encoder, RowEncoder) and answers_prompts(self._options):
            standard = encoder.standardized(row[1])
            pending = pending_answer_of(self._options, row[1], standard, samples[0][0])
        masks = self._options["objective"] == "mntp"
        is_masked = masks and row[1].get("labels") is not None and "input_ids" in row[1]
        place = row[0].encode(errors="replace").decode()
        yield DataRow([*map(_as_buffers, samples)], place, group, is_masked, pending)

    def _encoded(self, row: Row, encoder: RowEncoder | EmbeddingEncoder) -> list[Encoded]:
        options, command = self._options, self._options["command"]
        if isinstance(encoder, EmbeddingEncoder):
            if command == "encode":
                return encoder.encode_text(row)
            masks = options["objective"] == "mntp"
            return encoder.encode_to_mask(row) if masks else encoder.encode_contrast(row)
        if answers_prompts(self._options):
            prompt = (
                encoder.encode_example(row) if command == "spin" else encoder.encode_prompt(row)
            )
            return [] if prompt is None else [(prompt, prompt)]
        if command == "sft":
            return encoder.encode(row)
        return encoder.encode_pair(row, may_be_empty=options["iterations"] is not None)


def _as_buffers(sample: Encoded) -> tuple[Any, Any]:
    """These reach another process without a copy."""
    ids = pickle.PickleBuffer(sample[0])
    return ids, None if sample[1] is sample[0] else pickle.PickleBuffer(sample[1])
