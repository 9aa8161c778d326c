"""Writes each row with its answer, in order, to a file that a later run can go on with."""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from longtune import exchanges, shapes
from longtune.errors import InputError, MachineError
from longtune.fields import Fields
from longtune.rows import Row
from longtune.tokenizer import Tokenizer, decode

# What the answers depend on, beside their rows.
_SETTINGS = (
    "model_name_or_path model_revision subfolder adapter rope_scaling chat_template_path eos_token "
    "seed max_length max_new_tokens temperature top_p top_k min_p repetition_penalty "
    "dataset_text_field"
)
_ANSWER_KEYS = ("completion", "completion_ids", "generated")
_CONTEXT_TOKENS = 8


class AnswerFile:
    def __init__(
        self, options: Mapping[str, Any], get_tokenizer: Callable[[], Tokenizer | None]
    ) -> None:
        self._options = options
        self._tokenizer = get_tokenizer
        self._path = Path(options["output_file"] or "-")
        self._settings_path = self._path.parent / f".{self._path.name}.settings"
        self._rows: list[tuple[Row, list[int]]] = []
        self._file: BinaryIO | None = None
        self._written = 0

    def expect(self, row: Row, prompt: list[int]) -> None:
        self._rows.append((row, prompt[-_CONTEXT_TOKENS:]))

    def open(self) -> int:
        """Returns how many rows the file has already."""
        self._refuse_to_write_into_the_data()
        with self._writing():
            if self._path.exists() and not self._path.is_file():
                raise InputError(f"--output_file {self._path} must be a plain file.")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = file = self._path.open("a+b")
            self._lock(file)
            if not self._options["overwrite_output_file"]:
                file.truncate(self._check_lines(file))
                self._check_settings()
        return self._written

    def write(self, ids: list[int], ended: bool) -> None:
        assert self._file is not None
        (_, row), context = self._rows[self._written]
        with self._writing():
            if self._written == 0:  # What is overwritten stays until there is something new.
                self._file.truncate(0)
                self._settings_path.write_text(json.dumps(self._settings()))
            self._file.write(_as_line(self._answered(row, context, ids, ended)))
            self._file.flush()
            self._written += 1
            if self._written == len(self._rows):
                os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()

    def _answered(self, row: Fields, context: list[int], ids: list[int], ended: bool) -> Fields:
        present, said = self._standard(row), ids[: len(ids) - ended]
        if self._options["command"] == "spin":
            prompt, _ = exchanges.example_of(present)
            if isinstance(prompt, str):
                return self._question(row) | {"generated": decode(self._tokenizer(), said, context)}
            answer = exchanges.as_answer(decode(self._tokenizer(), said))
            return self._question(row) | {"generated": [*prompt, *answer]}
        if "input_ids" in present:
            tokenizer = self._tokenizer()
            text = said if tokenizer is None else decode(tokenizer, said, context)
            return self._question(row) | {"completion": text, "completion_ids": ids}
        plain = isinstance(exchanges.prompt_of(present, self._options["dataset_text_field"]), str)
        text = decode(self._tokenizer(), said, context if plain else None)
        return self._question(row) | {"completion": text}

    def _standard(self, row: Fields) -> Fields:
        def has_template() -> bool:
            return bool(getattr(self._tokenizer(), "chat_template", None))

        return shapes.standard(row, self._options["dataset_text_field"], has_template)

    def _question(self, row: Fields) -> dict[str, Any]:
        """All of a line but its answer."""
        if self._options["command"] != "spin":
            return dict(row)
        prompt, answer = exchanges.example_of(self._standard(row))
        extras = {key: row[key] for key in ("tools", "chat_template_kwargs") if key in row}
        if isinstance(prompt, str):
            return {"prompt": prompt, "real": answer} | extras
        return {"real": [*prompt, *answer]} | extras

    def _check_lines(self, file: BinaryIO) -> int:
        """Returns the bytes of the whole lines. A kill may have left part of another."""
        file.seek(0)
        whole = 0
        for line in file:
            is_cut = not line.endswith(b"\n") and self._settings_path.exists()
            if is_cut:
                break
            if self._written == len(self._rows) or not self._answers_next_row(line):
                raise InputError(
                    f"{self._path}, line {self._written + 1} is no answer to that row of the data. "
                    f"{self._way_out()}"
                )
            self._written += 1
            whole += len(line)
        return whole

    def _answers_next_row(self, line: bytes) -> bool:
        def question(written: bytes) -> bytes:
            row = json.loads(written)
            return _as_line({key: row[key] for key in row if key not in _ANSWER_KEYS})

        try:
            is_answered = line.endswith(b"\n") and json.loads(line).keys() & set(_ANSWER_KEYS)
            expected = _as_line(self._question(self._rows[self._written][0][1]))
            return bool(is_answered) and question(line) == question(expected)
        except (ValueError, AttributeError, RecursionError):
            return False

    def _refuse_to_write_into_the_data(self) -> None:
        source = self._options["dataset_name"]
        if isinstance(source, str) and self._path.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(
                f"{self._path} is the data itself, or in its folder. Name another place for it."
            )

    def _settings(self) -> dict[str, Any]:
        return {name: self._options[name] for name in _SETTINGS.split()}

    def _check_settings(self) -> None:
        earlier = settings = self._settings()
        with contextlib.suppress(FileNotFoundError, ValueError):
            earlier = settings | json.loads(self._settings_path.read_bytes())
        for name, value in settings.items():
            # Self-play has checked its own, and names its models by paths that may have moved.
            if self._written and earlier[name] != value and self._options["command"] != "spin":
                raise InputError(
                    f"{self._path} was begun with --{name} {earlier[name]!r}, and this run has "
                    f"{value!r}. {self._way_out()}"
                )

    def _way_out(self) -> str:
        if self._options["command"] == "spin":
            return "Resume with the same data, or name another --output_dir."
        return "Name another --output_file, or add --overwrite_output_file."

    def _lock(self, file: BinaryIO) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing {self._path}. Name another file.") from None
        except OSError:  # A file system without locks lets everyone in.
            pass

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MachineError(f"Cannot write {self._path}: {error.strerror or error}.") from error


def _as_line(row: Fields) -> bytes:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return (
        json.dumps(row, ensure_ascii=False, default=plain).encode(errors="backslashreplace") + b"\n"
    )
