"""A training run whose steps the user's own loop takes."""

import json
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack, overload

from longtune.errors import InputError
from longtune.options import keywords, objects
from longtune.options.config_files import as_json
from longtune.options.objects import AnyPath, Metrics
from longtune.options.signatures import spelled_out
from longtune.paused_run import PausedRun
from longtune.tokenization.pending_answer import as_line

# A text to continue, a conversation to answer, or a row as the command `generate` reads it.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]

_COMMANDS = [
    name for name, kind in objects.BY_COMMAND.items() if "callbacks" in kind.__annotations__
]


class Sampling(TypedDict, total=False):
    """As the options of the command `generate`, whose defaults are the model's own."""

    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    seed: int


class Trainer:
    """Plans and loads as the command does, and then takes one optimizer step for each iteration.

    Use it in a `with` block, or call `close`. Ctrl-C saves a checkpoint, ends the run and raises
    KeyboardInterrupt.
    """

    @overload
    def __init__(
        self, command: Literal["sft"] = "sft", **options: Unpack[keywords.Sft]
    ) -> None: ...
    @overload
    def __init__(self, command: Literal["dpo"], **options: Unpack[keywords.Dpo]) -> None: ...
    @overload
    def __init__(self, command: Literal["grpo"], **options: Unpack[keywords.Grpo]) -> None: ...
    @overload
    def __init__(self, command: Literal["spin"], **options: Unpack[keywords.Spin]) -> None: ...
    @overload
    def __init__(self, command: Literal["embed"], **options: Unpack[keywords.Embed]) -> None: ...
    @spelled_out
    def __init__(self, command: str = "sft", **options: Any) -> None:
        if command not in _COMMANDS:
            raise InputError(f"A Trainer runs {', '.join(_COMMANDS)}, and not {command!r}.")
        self._run = PausedRun(command, options)
        weakref.finalize(self, self._run.end, keeps_result=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        was_running = self._run.ending is None
        self._run.end(keeps_result=error is None)
        if error is not None and was_running:
            error.add_note(f"longtune: {self._run.ending}")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Metrics:
        if self.finished_steps == self.steps:
            raise StopIteration
        return self.step()

    @property
    def finished_steps(self) -> int:
        """A resumed run counts those of its checkpoint."""
        return self._run.step

    @property
    def steps(self) -> int:
        """The number of the last step."""
        return self._run.steps

    @property
    def result(self) -> dict[str, Any] | None:
        """What the command's function returns, once the run has ended and saved its result."""
        return self._run.result

    def step(self) -> Metrics:
        """Takes one step, with the log line, evaluation and checkpoint that are due after it."""
        if self.finished_steps == self.steps:
            raise InputError(
                f"Step {self.steps:,} was the last. For more, raise max_steps or num_train_epochs."
            )
        return dict(self._run.order({"do": "step"}))

    def evaluate(self) -> Metrics:
        """`eval_loss` and the like, on the evaluation data or else on some of the training rows."""
        return dict(self._run.order({"do": "evaluate"}))

    @spelled_out
    def generate(self, prompts: Iterable[Prompt], **sampling: Unpack[Sampling]) -> list[str]:
        """The current model's answer to each prompt."""
        if unknown := sampling.keys() - Sampling.__annotations__.keys():
            raise InputError(
                f"generate takes {', '.join(Sampling.__annotations__)}, and not {min(unknown)}."
            )
        options = {name: value for name, value in sampling.items() if value is not None}
        order = {"prompts": _as_rows(prompts), "options": json.loads(as_json(options))}
        return list(self._run.order({"do": "generate"} | order))

    def save(self, folder: AnyPath) -> None:
        """Writes the current model or adapter with its tokenizer, in place of one that is there."""
        path = os.path.abspath(os.path.expanduser(os.fsdecode(folder)))
        if "\0" in path:
            raise InputError(f"The folder {path!r} has a null character. Name another.")
        self._run.order({"do": "save", "folder": path})

    def close(self) -> None:
        """Ends the run after its last finished step, and saves the result in `output_dir`."""
        self._run.end(keeps_result=True)


def _as_rows(prompts: Iterable[Prompt]) -> list[Any]:
    """As plain JSON, which a rank can read. A lone text or conversation is one prompt."""
    all_prompts: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if all_prompts and all(isinstance(each, Mapping) and "role" in each for each in all_prompts):
        all_prompts = [all_prompts]
    rows = (dict(each) if isinstance(each, Mapping) else {"prompt": each} for each in all_prompts)
    return [json.loads(as_line(row)) for row in rows]
