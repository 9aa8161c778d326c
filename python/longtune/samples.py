"""Reads and tokenizes one split of a command's data."""

import hashlib
import importlib.metadata
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from longtune import data, e5
from longtune.answers import AnswerFile
from longtune.configs import Options
from longtune.errors import InputError
from longtune.files import Reading
from longtune.labels import Encoded
from longtune.rows import Row, Rows, digest
from longtune.texts import TextEncoder
from longtune.tokenizer import FILE_ENDINGS, Tokenizer
from longtune.tokens import Encoder

# Raise it when the same rows are to give other tokens, so that cached ones are not used.
_RULES_VERSION = 1
_TOKEN_OPTIONS = (
    "command dataset_text_field completion_only_loss assistant_only_loss append_eos eos_token "
    "objective text_template trust_remote_code dataset_columns sample_by"
)


class DataRow(NamedTuple):
    """As in include/longtune/data_row.h."""

    samples: list[Encoded]
    place: str
    group: int | None
    is_masked: bool


def chosen_encoder(options: Options, get_tokenizer: Callable[[], Tokenizer]) -> Encoder:
    return Encoder(
        get_tokenizer,
        text_field=options["dataset_text_field"],
        completion_only_loss=options["completion_only_loss"],
        assistant_only_loss=options["assistant_only_loss"],
        answers_only=options["command"] != "sft",
        append_eos=options["append_eos"],
    )


def _tokenizer_key(place: Path) -> Any:
    """None for a hub name."""
    if not place.is_dir():
        return digest(place) if place.is_file() else None
    others = ("checkpoint.json", "run.json", "adapter_config.json", "longtune.json")
    paths = [*place.iterdir(), *place.glob("*chat_templates/*")]
    return {
        path.name: digest(path)
        for path in sorted(paths)
        if path.suffix in FILE_ENDINGS and path.name not in others and path.is_file()
    }


class Split:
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
        self._reading = Reading(
            text_field=options["dataset_text_field"],
            without_gaps=options["command"] == "encode",
            keeps_line_breaks=not options["append_eos"],
            sample_by=options["sample_by"],
        )
        self._is_e5 = options["command"] == "embed" and options["dataset_name"] == e5.NAME
        self._groups = self._open(say, evaluation)
        source = options["dataset_name"]
        if not evaluation and isinstance(source, str) and os.path.isdir(source) and self._groups:
            paths = ", ".join(map(str, self._groups[0].paths)) or "all"
            say(f"Of the folder's files, these are training data: {paths}.")

    def exists(self) -> bool:
        return bool(self._groups)

    def key(self, tokenizer_folder: Path) -> str:
        """Of all that its tokens depend on. Empty if that is not known."""
        options = self._options
        places = [tokenizer_folder, *map(Path, filter(None, [options["chat_template_path"]]))]
        parts = [group.key() for group in self._groups] + list(map(_tokenizer_key, places))
        if not self._groups or None in parts:
            return ""
        parts += [options[name] for name in _TOKEN_OPTIONS.split()]
        parts += [options["iterations"] is None, _RULES_VERSION]
        parts.append(importlib.metadata.version("transformers"))
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def tokenized(self, answers: AnswerFile) -> Iterator[DataRow]:
        """Prompts are also made known to `answers`."""
        encoder = chosen_encoder(self._options, self._tokenizer)
        samples_of = self._sampler(encoder, answers)
        masks = self._options["objective"] == "mntp"
        for group, rows in enumerate(self._groups):
            for row in rows:
                place = row[0].encode(errors="replace").decode()
                is_masked = masks and row[1].get("labels") is not None and "input_ids" in row[1]
                yield DataRow(samples_of(row), place, group if self._is_e5 else None, is_masked)
        self._reading.notes += encoder.notes()

    def notes(self) -> str:
        """About the rows that were read."""
        return "\n".join(dict.fromkeys(self._reading.notes))

    def was_mended(self) -> bool:
        """Whether the first release gave other tokens for the rows that were read."""
        return self._reading.was_mended

    def _open(self, say: Callable[[str], None], evaluation: bool) -> list[Rows]:
        options = self._options
        if not self._is_e5 and (options["dataset_file_path"] or options["instructions"]):
            raise InputError(
                f"--dataset_file_path and --instructions go with --dataset_name {e5.NAME}."
            )
        has_own = evaluation and options["eval_dataset_name"] is not None
        if self._is_e5 and not has_own:
            return [] if evaluation else e5.read_files(options, say)
        if options["custom_dataset.file"] and not has_own:
            rows = data.custom_rows(
                options, "validation" if evaluation else "train", self._tokenizer
            )
        else:
            choose = data.evaluation_rows if evaluation else data.training_rows
            rows = choose(options, self._reading)
        return [] if rows is None else [rows]

    def _sampler(self, encoder: Encoder, answers: AnswerFile) -> Callable[[Row], list[Encoded]]:
        options, command = self._options, self._options["command"]

        def prompt_of(row: Row) -> list[Encoded]:
            prompt = encoder.encode_prompt(row, of_example=command == "spin")
            answers.expect(row, prompt)
            return [(prompt, prompt)]

        if command in ("embed", "encode"):
            field, template = options["dataset_text_field"], options["text_template"]
            texts = TextEncoder(self._tokenizer, field, template)
            if command == "encode":
                return texts.encode_text
            return texts.encode_to_mask if options["objective"] == "mntp" else texts.encode_contrast
        if command == "generate" or options["output_file"]:
            return prompt_of
        if command == "sft":
            return lambda row: [encoder.encode(row)]
        return lambda row: encoder.encode_pair(row, may_be_silent=options["iterations"] is not None)
