"""What the engine asks of Python: the methods of longtune::Front in include/longtune/run.h."""

import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from longtune import _engine, group, hub, launch
from longtune.errors import InputError, LongtuneError, MachineError
from longtune.rows import Row, open_split
from longtune.terminal import Terminal
from longtune.tokens import Encoder, load_tokenizer


class Front:
    def __init__(self, rows: Mapping[str, Any]) -> None:
        """`rows` are data sets in memory, under the names of the options that they stand for."""
        self._rows = rows
        self._options: dict[str, Any] = {}
        self._tokenizers: dict[Path, Any] = {}
        self._terminal = Terminal()
        self._handlers_before: dict[int, Any] | None = None
        self._stop = False
        self._rank = group.own_rank()
        self._leads = self._rank.number == 0
        self._group: group.Group | None = None
        self._error_is_shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._terminal.close()
        if isinstance(error, LongtuneError):
            error.shown = self._error_is_shown
        if self._group is not None:
            self._group.close(orderly=error is None)
        for number, handler in (self._handlers_before or {}).items():
            signal.signal(number, handler or signal.SIG_DFL)

    def begin(self, options: str) -> None:
        self._options = json.loads(options) | dict(self._rows)

    def say(self, text: str) -> None:
        if self._leads and not self.wants_json:
            self._terminal.say(text)

    def warn(self, text: str) -> None:
        self._terminal.warn(text if self._rank.ranks == 1 else f"Rank {self._rank.number}: {text}")

    def progress(self, step: int, steps: int, loss: float, speed: float, left: float) -> None:
        if self._leads:
            self._terminal.progress(step, steps, loss, speed, left)

    def download(self, name: str, revision: str, with_weights: bool) -> Path:
        return hub.download(name, revision, with_weights, shows_progress=self._leads)

    @property
    def wants_json(self) -> bool:
        return self._leads and bool(self._options["json"])

    def read_samples(
        self, evaluation: bool, folder: Path, add: Callable[[list[int], list[int], str], None]
    ) -> bool:
        rows = self._evaluation_rows() if evaluation else self._training_rows()
        if rows is None:
            return False
        encoder = Encoder(
            lambda: self._tokenizer(folder),
            text_field=self._options["dataset_text_field"],
            completion_only_loss=self._options["completion_only_loss"],
            assistant_only_loss=self._options["assistant_only_loss"],
        )
        if self._changes_tokenizer():
            self._tokenizer(folder)  # Saving needs it, and a fault must not wait until then.
        files = {}
        for row in rows:
            place = row[0].encode(errors="replace").decode()
            add(*encoder.encode(row), place)
            files[place.rpartition(", ")[0]] = True
        if not evaluation and not self._rows and os.path.isdir(self._options["dataset_name"]):
            self.say(f"Of the folder's files, these are training data: {', '.join(files)}.")
        for note in encoder.notes():
            self.say(note)
        return True

    def save_changed_tokenizer(self, source: Path, folder: Path) -> bool:
        if not self._changes_tokenizer():
            return False
        try:
            self._tokenizer(source).save_pretrained(folder)
            _stop_generation_at(self._tokenizer(source).eos_token_id, folder)
        except OSError as error:
            raise MachineError(f"Cannot save the tokenizer in {folder}: {error}.") from error
        return True

    def stop_requested(self) -> bool:
        """The first call is the start of training: from then on, a signal saves the work."""
        if self._handlers_before is None and threading.current_thread() is threading.main_thread():
            self._handlers_before = {
                n: signal.signal(n, self._request_stop) for n in launch.STOP_SIGNALS
            }
        return self._stop

    def torch_library(self) -> Path:
        import torch

        from longtune._build import TORCH_VERSION

        if torch.__version__.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
            raise MachineError(
                f"longtune was built for PyTorch {TORCH_VERSION}, and {torch.__version__} is "
                "installed. Install longtune again, with pip's --no-build-isolation."
            )
        return Path(_engine.__file__).with_name("liblongtune_torch.so")

    def launch(self, command: str, options: str, ranks: int) -> str:
        return launch.launch(command, options, self._rows, ranks)

    def rank(self) -> list[int]:
        return list(self._rank)

    def open_group(self) -> str:
        self._group = group.Group(self._rank)
        return self._group.name

    def connect_group(self) -> None:
        if self._group is not None:
            self._group.connect(cuda=self._options["device"] == "cuda")

    def error_is_shown(self) -> None:
        self._error_is_shown = True

    def _request_stop(self, *_: object) -> None:
        self._stop = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _open(self, option: str, splits: list[str], required: bool) -> Iterator[Row] | None:
        config = self._options["dataset_config"] if option == "dataset_name" else None
        for split in splits:
            if (rows := open_split(self._options[option], split, config)) is not None:
                return rows
        if required:
            raise InputError(f"--{option} has no split named {' or '.join(map(repr, splits))}.")
        return None

    def _training_rows(self) -> Iterator[Row] | None:
        if self._options["dataset_name"] is None:
            return None
        return self._open("dataset_name", [self._options["dataset_train_split"]], required=True)

    def _evaluation_rows(self) -> Iterator[Row] | None:
        asked = self._options["dataset_test_split"]
        splits = [asked] if asked else ["test", "validation"]
        if self._options["eval_dataset_name"] is not None:
            return self._open("eval_dataset_name", [*splits, "train"], required=True)
        return self._open("dataset_name", splits, required=asked not in (None, "test"))

    def _changes_tokenizer(self) -> bool:
        return bool(self._options["eos_token"] or self._options["chat_template_path"])

    def _tokenizer(self, folder: Path) -> Any:
        if folder not in self._tokenizers:
            names = ("eos_token", "chat_template_path", "trust_remote_code")
            settings = {name: self._options[name] for name in names}
            self._tokenizers[folder] = load_tokenizer(str(folder), **settings)
        return self._tokenizers[folder]


def _stop_generation_at(token: int, folder: Path) -> None:
    path = folder / "generation_config.json"
    config = json.loads(path.read_bytes()) if path.exists() else {}
    known = config.get("eos_token_id")
    stops = known if isinstance(known, list) else [known]
    config["eos_token_id"] = [stop for stop in dict.fromkeys([token, *stops]) if stop is not None]
    path.write_text(json.dumps(config, indent=2))
