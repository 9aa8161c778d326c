"""The keywords that a reward function is called with, as in TRL. All of them can be pickled."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from longtune.data.notes import list_keys
from longtune.errors import InputError
from longtune.rewards.prompt_rows import PromptRows
from longtune.tokenization.prompt_row import PromptRow
from longtune.tokenization.tokenizer import Tokenizer

_OWN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass
class TrainerState:
    """The fields of Transformers' TrainerState that tell how far training has come."""

    global_step: int  # the optimizer steps that are finished
    max_steps: int
    epoch: float
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass
class ExtraRecorder:
    """`log_extra`, which adds a column to the log of completions."""

    calls: list[tuple[Any, Any]] = field(default_factory=list)

    def __call__(self, column: str, values: Sequence[Any]) -> None:
        self.calls.append((column, list(values)))


@dataclass
class MetricRecorder:
    """`log_metric`, which adds a number to the run's metrics."""

    calls: list[tuple[Any, Any]] = field(default_factory=list)

    def __call__(self, name: str, value: float) -> None:
        self.calls.append((name, float(value)))


def keywords_for(
    rows: Sequence[PromptRow],
    columns: Sequence[str],
    completions: Sequence[Any],
    ids: Sequence[Sequence[int]],
    state: TrainerState,
) -> dict[str, Any]:
    """A row that lacks one of the `columns` has None there, as in a `datasets.Dataset`."""
    own = ([row.prompt for row in rows], completions, ids, state, ExtraRecorder(), MetricRecorder())
    others = {name: [row.columns.get(name) for row in rows] for name in columns}
    return dict(zip(_OWN, own, strict=True)) | others


def completion_of(row: PromptRow, ids: list[int], tokenizer: Tokenizer | None) -> Any:
    """The text, or after messages a list of one message. Without a tokenizer the text is empty."""
    if tokenizer is None:
        return ""
    if row.is_chat and (message := _parsed_message(row, ids, tokenizer)):
        return [message]
    text = tokenizer.decode(ids, skip_special_tokens=True)
    return [{"role": "assistant", "content": text}] if row.is_chat else text


def _parsed_message(row: PromptRow, ids: list[int], tokenizer: Tokenizer) -> dict[str, Any] | None:
    """Some tokenizers can tell an answer's reasoning and tool calls from its content."""
    if getattr(tokenizer, "response_template", None) is None:
        return None
    try:
        message = dict(tokenizer.parse_response(ids, prefix=list(row.ids)))
    except (ValueError, TypeError):  # The model has written a broken tool call, or was cut short.
        return None
    content = message.get("content") or ""
    if isinstance(content, str):
        content = content.removesuffix(tokenizer.eos_token or "")
    return message | {"content": content}


def refuse_clashing_columns(rows: PromptRows) -> None:
    for name in _OWN:
        if name in rows.columns:
            raise InputError(
                f"{rows.columns[name]}: the column {name!r} has the name of a keyword that reward "
                f"functions get from longtune. Rename it, or hide it with --dataset_columns {name}="
            )


def check_signature(name: str, function: Callable[..., Any], rows: PromptRows, data: str) -> None:
    """Refuses a function that cannot take these rows, so that this does not wait for a round."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Python does not know every callable's signature.
        return
    try:
        signature.bind(**dict.fromkeys([*_OWN, *rows.columns]))
    except TypeError as error:
        raise InputError(
            f"The reward function {name} cannot be called on the {data}: {error}. It gets the "
            f"keywords {list_keys([*_OWN, *rows.columns])}. Let it take those that it does not "
            "need as **kwargs, and give the data a column for each other one that it needs."
        ) from None
