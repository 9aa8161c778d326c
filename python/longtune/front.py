"""What the engine asks of Python.

These are the methods of Front in include/longtune/run.h, and of Hub and Resumer in src/run.
"""

import datetime
import functools
import json
import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from longtune import data_source, pytorch
from longtune.data.sources import as_lists
from longtune.distributed import launcher, process_group
from longtune.errors import InputError, LongtuneError
from longtune.hub import pickle_weights
from longtune.hub.downloads import Hub
from longtune.output import answer_settings, preview
from longtune.output.answer_file import AnswerFile
from longtune.output.conversation import Conversation
from longtune.output.loggers import Loggers
from longtune.output.terminal import Terminal
from longtune.process import signals
from longtune.tokenization import embedding_encoder
from longtune.tokenization.tokenized_split import TokenizedSplit, answers_prompts, chosen_encoder
from longtune.tokenization.tokenizer import (
    TRANSFORMERS,
    has_another_class_now,
    has_tokenizer,
    load_tokenizer,
    require_template,
    save_tokenizer,
)


def today() -> str:
    return datetime.datetime.now().astimezone().date().isoformat()


class Front:
    def __init__(self, rows: Mapping[str, Any], *, as_program: bool) -> None:
        """`rows` are data sets in memory, under the names of the options that they stand for.

        A program ends with the run, and so keeps its signal handlers: a launcher that is dying, or
        that has seen a rank leave, sends signals while the message is still to be given.
        """
        self._rows = rows
        self._as_program = as_program
        self._options: dict[str, Any] = {}
        self._tokenizers: dict[Path, Any] = {}
        self._terminal = Terminal()
        self._handlers = signals.Handlers()
        self._stop = False
        self._parent = os.getppid()
        self._rank = process_group.own_rank()
        self._is_first_rank = self._rank.number == 0
        self._group: process_group.ProcessGroup | None = None
        self._error_is_shown = False
        self._answers: AnswerFile | None = None
        self._conversation: Conversation | None = None
        self._keyed_split: tuple[TokenizedSplit, str] | None = (
            None  # It is read next, if not cached.
        )
        self._loggers: Loggers | None = None
        self._template_date = today()
        self._model_type: str | None = None
        self._bypasses_cache = False
        self._was_mended: dict[bool, bool] = {}  # For the splits that were read, by `evaluation`.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._as_program and self._group is not None:
            self._handlers.set((signal.SIGTERM,), self._request_stop)
        for part in (self._answers, self._terminal, self._conversation, self._loggers):
            if part is not None:
                part.close()
        if isinstance(error, LongtuneError):
            error.shown = self._error_is_shown
        if self._group is not None:
            self._group.close(orderly=error is None)
            self._group = None  # A handler that is kept would hold it until Python's very end.
        if not self._as_program:
            self._handlers.restore()

    def begin(self, options: str) -> None:
        self._options = json.loads(options)
        self._keyed_split = None
        self._was_mended.clear()
        self.set_template_date(self._date_of_earlier_answers() or self._template_date)
        if self._loggers is not None:
            self._loggers.close()
            self._loggers = None
        runs_others_code = (
            self._options["trust_remote_code"] or self._options["custom_dataset.file"]
        )
        TRANSFORMERS.is_only_for_tokenizers = self._as_program and not runs_others_code
        if self._options["iterations"]:  # Every iteration reads them.
            self._rows = as_lists(self._rows)
        self._options |= {name: rows for name, rows in self._rows.items() if self._options[name]}

    def say(self, text: str) -> None:
        if self._is_first_rank and not self.wants_json:
            self._terminal.say(text)

    def warn(self, text: str) -> None:
        self._terminal.warn(text if self._rank.ranks == 1 else f"Rank {self._rank.number}: {text}")

    def progress(self, step: int, steps: int, loss: float, speed: float, left: float) -> None:
        if self._is_first_rank:
            self._terminal.progress(step, steps, loss, speed, left)

    def download(self, name: str, revision: str, subfolder: str, wanted: str) -> Path:
        return self._hub.download(name, revision, subfolder, wanted)

    def has_model_weights(self, name: str, revision: str, subfolder: str) -> bool:
        return self._hub.has_model_weights(name, revision, subfolder)

    def set_model_type(self, name: str) -> None:
        self._model_type = name

    @functools.cached_property
    def _hub(self) -> Hub:
        trusts = self._options["trust_remote_code"]
        return Hub(self.say, trust_remote_code=trusts, shows_progress=self._is_first_rank)

    @property
    def wants_json(self) -> bool:
        return self._is_first_rank and bool(self._options["json"])

    def convert_weights(self, source: Path, cache: Path) -> Path:
        self.say(f"The weights of {source} are pickles. A copy as safetensors is kept in {cache}.")
        return pickle_weights.converted(source, cache)

    def template_date(self) -> str:
        return self._template_date

    def set_template_date(self, date: str) -> None:
        try:
            self._template_date = datetime.date.fromisoformat(date).isoformat()
        except ValueError:
            raise InputError(
                f"The run to resume is damaged: its template date is {date!r}, not YYYY-MM-DD."
            ) from None
        self._options["template_date"] = self._template_date

    def bypass_token_cache(self, bypasses: bool) -> None:
        self._bypasses_cache = bypasses

    def was_mended(self, evaluation: bool) -> bool:
        return self._was_mended.get(evaluation, self._was_mended.get(False, False))

    def rows_key(self, evaluation: bool, folder: Path) -> str:
        split = self._open_split(evaluation, folder)
        self._keyed_split = (
            split,
            "" if self._bypasses_cache else split.key(folder, self._model_type),
        )
        return self._keyed_split[1]

    def read_rows(self, evaluation: bool, folder: Path, add: Callable[..., None]) -> str | None:
        keyed, self._keyed_split = self._keyed_split, None
        split, key = keyed or (self._open_split(evaluation, folder), "")
        if not split.exists():
            return None
        if self._answers is not None:
            self._answers.close()
        self._answers = AnswerFile(self._options, lambda: self._tokenizer_if_any(folder), self.warn)
        with signals.stopping_at_once():
            # The user's own objects and code stay in the user's process, unless they are stored.
            is_users = not key and bool(self._rows or self._options["custom_dataset.file"])
            items = (
                split.tokenized() if is_users else data_source.read_in_child(split, self._options)
            )
            summary = data_source.hand_over(items, add, self._answers, self._terminal)
        if key and split.key(folder, self._model_type) != key:
            raise InputError("The data or the tokenizer changed while it was read. Run again.")
        self._was_mended[evaluation] = summary.differs_from_first_release or (
            self._bypasses_cache and has_another_class_now(folder, self._model_type)
        )
        return summary.as_text()

    def show_sample(self, ids: bytes, labels: bytes, folder: Path) -> None:
        tokens = (memoryview(some).cast("i") for some in (ids, labels))
        self.say(preview.marked(self._tokenizer_if_any(folder), *tokens))

    def report(self, line: str) -> None:
        if self._loggers is not None:
            self._loggers.log(json.loads(line))

    def mask_words(self, folder: Path) -> tuple[int, int]:
        return embedding_encoder.mask_token_and_vocabulary_size(
            self._tokenizer(folder), self._options["mask_token_type"]
        )

    def save_changed_tokenizer(self, source: Path, folder: Path) -> bool:
        if not self._changes_tokenizer():
            return False
        save_tokenizer(self._tokenizer(source), folder)
        return True

    def end_token(self, folder: Path) -> int | None:
        if self._options["command"] == "chat":  # This comes before the weights are read.
            require_template(self._tokenizer(folder))
        tokenizer = self._tokenizer_if_any(folder)
        return None if tokenizer is None else tokenizer.eos_token_id

    def open_answers(self) -> int:
        if self._answers is None:
            return 0
        return self._answers.open(differs_from_first_release=any(self._was_mended.values()))

    def hold_answers_to(self, model: str) -> None:
        if self._answers is not None:
            self._answers.check_model(json.loads(model))

    def take_answer(self, ids: list[int], ended: bool) -> None:
        if self._conversation is not None:
            self._conversation.end_answer(ended)
        elif self._answers is not None:
            self._answers.write(ids, ended)

    def next_prompt(self, folder: Path) -> list[int]:
        if self._conversation is None:
            encoder = chosen_encoder(self._options, lambda: self._tokenizer(folder))
            parts = self._tokenizer(folder), encoder, self._terminal
            self._conversation = Conversation(*parts, self._options["system_prompt"])
        return self._conversation.next_prompt()

    def take_token(self, token: int) -> None:
        if self._conversation is not None:
            self._conversation.show_token(token)

    def additions(self) -> dict[str, Any]:
        """To the engine's result."""
        return {} if self._conversation is None else {"messages": self._conversation.messages}

    def stop_requested(self) -> bool:
        """The first call is the start of the work: from then on, a signal saves it.

        So does the death of torchrun, which some signals end before it can pass them on.
        """
        if self._options["command"] == "chat":
            return self._conversation is not None and self._conversation.interrupted
        if not self._handlers:
            self._handlers.set(signals.STOP_SIGNALS, self._request_stop)
        return self._stop or ("TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent)

    def torch_library(self) -> Path:
        return pytorch.backend_library()

    def torch_cuda_release(self) -> str | None:
        return pytorch.cuda_release()

    def launch(self, command: str, options: str, ranks: int) -> str:
        return launcher.launch(command, options, self._rows, ranks)

    def rank(self) -> list[int]:
        return list(self._rank)

    def open_group(self) -> str:
        self._group = process_group.ProcessGroup(self._rank)
        return self._group.name

    def connect_group(self) -> None:
        if self._group is not None:
            self._group.connect(cuda=self._options["device"] == "cuda")

    def error_is_shown(self) -> None:
        self._error_is_shown = True

    def _request_stop(self, *_: object) -> None:
        self._stop = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _date_of_earlier_answers(self) -> str | None:
        path = self._options["output_file"]
        goes_on = (
            self._options["command"] == "generate" and not self._options["overwrite_output_file"]
        )
        return answer_settings.first_date(Path(path)) if goes_on and path else None

    def _open_split(self, evaluation: bool, folder: Path) -> TokenizedSplit:
        options = self._options
        if self._changes_tokenizer():
            self._tokenizer(folder)  # Saving needs it, and a fault must not wait until then.
        elif options["preview"] or options["objective"] == "mntp" or answers_prompts(options):
            self._tokenizer_if_any(folder)  # It is used later, so the plan must count it.
        if self._loggers is None and not options["preview"]:
            self._loggers = Loggers(options, self.warn)
        return TokenizedSplit(
            options, self.say, lambda: self._tokenizer(folder), evaluation=evaluation
        )

    def _tokenizer_if_any(self, folder: Path) -> Any:
        """Rows of ids need none."""
        if folder in self._tokenizers or has_tokenizer(folder):
            return self._tokenizer(folder)
        return None

    def _changes_tokenizer(self) -> bool:
        return bool(self._options["eos_token"] or self._options["chat_template_path"])

    def _tokenizer(self, folder: Path) -> Any:
        if folder not in self._tokenizers:
            names = ("eos_token", "chat_template_path", "trust_remote_code")
            settings = {name: self._options[name] for name in names}
            self._tokenizers[folder] = load_tokenizer(
                str(folder), model_type=self._model_type, **settings
            )
        return self._tokenizers[folder]
