"""Writes each row with its answer, in order, to a file that a later run can go on with."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from longtune.data.fields import Fields
from longtune.data.turns import as_answer
from longtune.errors import InputError, LongtuneError, MachineError
from longtune.output import answer_settings
from longtune.output.growing_file import GrowingFile
from longtune.tokenization.pending_answer import Question, as_line
from longtune.tokenization.tokenizer import Tokenizer, decode

_ANSWER_KEYS = ("completion", "completion_ids", "generated")


class AnswerFile:
    def __init__(
        self,
        options: Mapping[str, Any],
        get_tokenizer: Callable[[], Tokenizer | None],
        warn: Callable[[str], None],
    ) -> None:
        self._options = options
        self._tokenizer = get_tokenizer
        self._warn = warn
        self._plays = options["command"] == "spin"
        self._path = Path(options["output_file"] or os.devnull)
        self._questions: IO[bytes] | None = None  # A line for each row, so that none is in memory.
        self._output: GrowingFile | None = None
        self._rows = 0
        self._written = 0
        self._earlier: answer_settings.Settings = {}
        self._settings: answer_settings.Settings = {}
        self._has_begun = False
        self._is_unfinished = False  # with answers of this run, and no failure of the file's

    def expect(self, question: bytes) -> None:
        if self._path == Path(os.devnull):  # The prompts are only checked.
            return
        with self._writing():
            self._questions = self._questions or _scratch_file_near(self._path)
            self._questions.write(question)
        self._rows += 1

    def open(self, *, was_mended: bool) -> int:
        """Returns how many rows the file has already."""
        self._refuse_to_write_into_the_data()
        with self._writing():
            if self._path.exists() and not self._path.is_file():
                raise InputError(f"--output_file {self._path} must be a plain file.")
            self._output = GrowingFile(self._path)
            if self._questions is not None:
                self._questions.seek(0)
            if not self._options["overwrite_output_file"]:
                self._take_up_earlier_lines(self._output, was_mended)
        return self._written

    def hold_to(self, model: dict[str, str]) -> None:
        """Comes before the first new answer, with a fingerprint of each part of the model."""
        contents = model | {"chat template": self._given_template()}
        self._settings = answer_settings.of_run(self._options, contents)
        if self._written == 0:
            return
        self._refuse_a_change(answer_settings.changed_contents(self._earlier, contents))
        if "contents" not in self._earlier and not self._plays:
            self._warn(
                f"Nothing records the weights that wrote the answers in {self._path}. They are "
                "taken to be this model's. If they are not, add --overwrite_output_file."
            )
        with self._writing():
            self._keep_in_place()

    def write(self, ids: list[int], ended: bool) -> None:
        assert self._output is not None
        self._is_unfinished = False
        with self._writing():
            line = as_line(self._answered(self._next_question(), ids, ended))
            self._keep_in_place()
            if not self._has_begun:  # What is overwritten stays until there is something new.
                self._output.keep(self._output.size)
                answer_settings.write(self._path, self._settings)
                self._has_begun = True
            self._output.append(line)
            self._written += 1
            if self._written == self._rows:
                os.fsync(self._output.file.fileno())
                self._keep_in_place()
        self._is_unfinished = self._written < self._rows

    def close(self) -> None:
        if self._is_unfinished:  # A stopped run says that its answers are in the file.
            try:
                with self._writing():
                    self._keep_in_place()
            except LongtuneError as error:
                self._warn(str(error))
        for file in (self._output, self._questions):
            if file is not None:
                with contextlib.suppress(OSError):
                    file.close()

    def _next_question(self) -> Question:
        assert self._questions is not None
        return Question(**json.loads(self._questions.readline()))

    def _answered(self, question: Question, ids: list[int], ended: bool) -> Fields:
        tokenizer, said = self._tokenizer(), ids[: len(ids) - ended]
        answer: Any = said if tokenizer is None else decode(tokenizer, said, question.context)
        if question.history is not None:
            answer = [*question.history, *as_answer(answer)]
        line = question.fields | {"generated" if self._plays else "completion": answer}
        return line | {"completion_ids": ids} if question.has_ids else line

    def _take_up_earlier_lines(self, output: GrowingFile, was_mended: bool) -> None:
        """A kill may have left part of a line after the whole ones."""
        self._earlier = answer_settings.read(self._path)
        # Self-play's files are our own, and the first release may have made other pairs of a row.
        may_drop_lines = self._plays and was_mended and "contents" not in self._earlier
        whole = 0
        output.file.seek(0)
        for line in output.file:
            if not line.endswith(b"\n") and answer_settings.path_of(self._path).exists():
                break
            if not self._answers_next_row(line):
                if may_drop_lines:
                    break
                raise InputError(
                    f"{self._path}, line {self._written + 1} is no answer to that row of the data. "
                    f"{self._way_out()}"
                )
            self._written += 1
            whole += len(line)
        if self._written > 0 and not self._plays:  # Self-play has checked its own options.
            self._refuse_a_change(answer_settings.changed_option(self._earlier, self._options))
        output.keep(whole)

    def _answers_next_row(self, line: bytes) -> bool:
        """If not, that row stays the next."""

        def without_answer(row: Fields) -> bytes:
            return as_line({key: row[key] for key in row if key not in _ANSWER_KEYS})

        if self._questions is None or self._written == self._rows:
            return False
        place = self._questions.tell()
        expected = without_answer(self._next_question().fields)
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            row = json.loads(line)
            is_answered = line.endswith(b"\n") and row.keys() & set(_ANSWER_KEYS)
            if is_answered and without_answer(row) == expected:
                return True
        self._questions.seek(place)
        return False

    def _given_template(self) -> str:
        """The tokenizer's files stand for its own."""
        tokenizer = self._tokenizer() if self._options["chat_template_path"] else None
        if tokenizer is None:
            return "the tokenizer's"
        parts = [tokenizer.chat_template, tokenizer.eos_token]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def _keep_in_place(self) -> None:
        """The open file still has every answer after it was removed, moved or replaced."""
        output = self._output
        assert output is not None
        if output.was_edited():
            raise MachineError(
                f"Another program has changed {self._path} while its answers were written. "
                "Run again, to go on from the lines that it still has."
            )
        if not output.is_in_place():
            if not output.put_back():
                raise MachineError(f"{self._path} was replaced, or is gone. {self._put_aside()}")
            self._warn(f"{self._path} was removed or moved, and has been written again.")
        if self._written > 0 and not answer_settings.path_of(self._path).exists():
            answer_settings.write(self._path, self._settings)

    def _put_aside(self) -> str:
        """Returns what the user can do."""
        assert self._output is not None
        if self._written == 0:
            return "It had no answers yet. Run again."
        self._output.put_aside()
        answer_settings.write(self._output.path, self._settings)
        how = "move it back and resume" if self._plays else "give that as --output_file"
        return f"Its answers are kept in {self._output.path}. To go on, {how}."

    def _refuse_to_write_into_the_data(self) -> None:
        source = self._options["dataset_name"]
        if isinstance(source, str) and self._path.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(
                f"{self._path} is the data itself, or in its folder. Name another place for it."
            )

    def _refuse_a_change(self, change: str | None) -> None:
        if change is not None:
            raise InputError(f"{self._path} was begun with {change}. {self._way_out()}")

    def _way_out(self) -> str:
        if self._plays:
            return "Resume with the same data and model, or name another --output_dir."
        return "Name another --output_file, or add --overwrite_output_file."

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MachineError(f"Cannot write {self._path}: {error.strerror or error}.") from error


def _scratch_file_near(path: Path) -> IO[bytes]:
    """That disk must have room for the rows anyway, and the usual temporary files may be in RAM."""
    folder = next(filter(os.path.isdir, path.absolute().parents))
    return tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None)
