"""Rewrites other tools' preference pairs as a prompt with a chosen and a rejected answer."""

import re
from collections.abc import Mapping

from longtune.data import fields as read
from longtune.data.columns import Columns
from longtune.data.fields import shared_length
from longtune.data.turns import Messages, as_answer, read_messages
from longtune.errors import InputError

_PAIR_NAMES = (
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("chosen_messages", "rejected_messages"),  # LLaMA-Factory
    ("response", "rejected_response"),  # ms-swift
)
_QUESTION_NAMES = ("instruction", "question", "query", "problem", "input")


def find_answers(row: Columns) -> None:
    """Moves the two answers to the keys 'chosen' and 'rejected'."""
    for preferred, other in _PAIR_NAMES:
        if preferred in row and other in row:
            row.rename(preferred, "chosen")
            row.rename(other, "rejected")
            return
    if "messages" not in row:
        return
    if "rejected_messages" in row:  # ms-swift, where 'messages' ends in the chosen answer
        row["chosen"] = row.take("messages")
        row.rename("rejected_messages", "rejected")
    elif "rejected_response" in row:
        last = read_messages(row, "messages")[-1]
        if last["role"] != "assistant":
            raise read.bad_value("the last role in 'messages'", last["role"], "assistant")
        other = row["rejected_response"]
        row["chosen"], row["rejected"] = [last], as_answer(other) if type(other) is str else other


def unpack_request(row: Columns) -> None:
    """Unpacks 'input', the object in which OpenAI's format has the prompt and its tools."""
    if isinstance(request := row.peek("input"), Mapping):
        for key in row.take("input").keys() & {"messages", "tools"}:
            row[key] = request[key]


def without_the_chosen_answer(row: Columns, prompt: Messages) -> Messages:
    if prompt[-1]["role"] != "assistant":
        return prompt
    chosen = row["chosen"]
    said = chosen if type(chosen) is str else read_messages(row, "chosen")[0].get("content", "")
    if len(prompt) > 1 and prompt[-1].get("content", "").strip() == said.strip():
        return prompt[:-1]
    raise InputError(
        "the conversation before the answers ends in an assistant's turn that is not the chosen "
        "answer. Remove that turn, or give the conversation as 'prompt'."
    )


def drop_a_repeated_prompt(row: Columns) -> None:
    """Hides 'prompt' beside whole conversations. It counts as used if they contain it."""
    if isinstance(prompt := row.peek("prompt"), str):
        said = (message.get("content", "") for message in read_messages(row, "chosen"))
        if any(prompt.strip() in content for content in said):
            row.take("prompt")
        row.hide("prompt")


class QuestionColumn:
    """A column with the question is the prompt, unless the answers are transcripts that begin
    with it. The first row decides that for all, so that no data set is read in two ways."""

    def __init__(self) -> None:
        self._is_repeated: bool | None = None

    def key_in(self, row: Columns) -> str | None:
        """The key of the prompt. None if the prompt is the answers' common prefix."""
        key = next((key for key in _QUESTION_NAMES if not read.is_blank(row.peek(key))), None)
        if key is None or row.is_mapped(key):
            return key
        is_repeated = _answers_begin_with(row, row.peek(key))
        if self._is_repeated is None:
            self._is_repeated = is_repeated
        if self._is_repeated and not is_repeated:
            raise InputError(
                f"the first pair's answers both begin with its {key!r}, and this pair's do not. "
                f"Give --dataset_columns instruction={key} if that column is the prompt, or "
                f"--dataset_columns {key}= if the prompt is the start that the answers share."
            )
        return None if self._is_repeated else key


def _answers_begin_with(row: Columns, question: object) -> bool:
    """Whether the question's words occur in the answers' common prefix."""
    chosen, rejected = row.peek("chosen"), row.peek("rejected")
    if not (isinstance(question, str) and isinstance(chosen, str) and isinstance(rejected, str)):
        return False
    shared = chosen[: shared_length(chosen, rejected)]
    words, start = (re.sub(r"\W+", " ", f" {text} ") for text in (question, shared))
    return words in start
