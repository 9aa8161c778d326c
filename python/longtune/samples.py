"""Reads and tokenizes one split of a command's data."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from longtune import data, e5
from longtune.answers import AnswerFile
from longtune.data import Options
from longtune.errors import InputError
from longtune.rows import Row
from longtune.templates import Tokenizer
from longtune.texts import TextEncoder
from longtune.tokens import Encoded, Encoder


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
    )


class Split:
    def __init__(self, options: Options, say: Callable[[str], None], *, evaluation: bool) -> None:
        self._options = options
        self._say = say
        self._evaluation = evaluation
        self._is_e5 = options["command"] == "embed" and options["dataset_name"] == e5.NAME
        self._groups = self._open()

    def exists(self) -> bool:
        return bool(self._groups)

    def tokenized(
        self, get_tokenizer: Callable[[], Tokenizer], answers: AnswerFile
    ) -> Iterator[DataRow]:
        """Prompts are also made known to `answers`."""
        encoder = chosen_encoder(self._options, get_tokenizer)
        samples_of = self._sampler(encoder, get_tokenizer, answers)
        masks = self._options["objective"] == "mntp"
        files = {}
        for group, rows in enumerate(self._groups):
            for row in rows:
                place = row[0].encode(errors="replace").decode()
                is_masked = masks and row[1].get("labels") is not None and "input_ids" in row[1]
                yield DataRow(samples_of(row), place, group if self._is_e5 else None, is_masked)
                files[place.rpartition(", ")[0]] = True
        source = self._options["dataset_name"]
        if not self._evaluation and isinstance(source, str) and os.path.isdir(source):
            self._say(f"Of the folder's files, these are training data: {', '.join(files)}.")
        for note in encoder.notes():
            self._say(note)

    def _open(self) -> list[Iterator[Row]]:
        options = self._options
        if not self._is_e5 and (options["dataset_file_path"] or options["instructions"]):
            raise InputError(
                f"--dataset_file_path and --instructions go with --dataset_name {e5.NAME}."
            )
        if self._is_e5 and not self._evaluation:
            return e5.read_files(options, self._say)
        if self._is_e5 and options["eval_dataset_name"] is None:
            return []
        rows = (data.evaluation_rows if self._evaluation else data.training_rows)(options)
        return [] if rows is None else [rows]

    def _sampler(
        self, encoder: Encoder, get_tokenizer: Callable[[], Tokenizer], answers: AnswerFile
    ) -> Callable[[Row], list[Encoded]]:
        options, command = self._options, self._options["command"]

        def prompt_of(row: Row) -> list[Encoded]:
            prompt = encoder.encode_prompt(row, of_example=command == "spin")
            answers.expect(row, prompt)
            return [(prompt, prompt)]

        if command in ("embed", "encode"):
            field, template = options["dataset_text_field"], options["text_template"]
            texts = TextEncoder(get_tokenizer, field, template)
            if command == "encode":
                return texts.encode_text
            return texts.encode_to_mask if options["objective"] == "mntp" else texts.encode_contrast
        if command == "generate" or options["output_file"]:
            return prompt_of
        if command == "sft":
            return lambda row: [encoder.encode(row)]
        return lambda row: encoder.encode_pair(row, may_be_silent=options["iterations"] is not None)
