"""Finds the assistant's turns, and the start of an answer, in what a chat template wrote.

A template without generation markers is probed for the text that opens and the token that ends
an assistant's turn. These are then looked up in one rendering of the whole conversation, since
a template may write a turn differently once others follow it (Qwen3 drops its reasoning).
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from longtune.data.fields import shared_length
from longtune.data.turns import REASONING_KEYS, ROLES, Messages, is_excluded
from longtune.errors import InputError
from longtune.tokenization.chat_template import (
    ANSWER,
    HIDDEN_THOUGHT_END,
    PROBE,
    QUESTION,
    THOUGHT_END,
    Template,
    TemplateError,
    calling,
)
from longtune.tokenization.long_text import Span
from longtune.tokenization.tokenizer import Tokenizer

_RESULT = {"role": "tool", "name": PROBE, "tool_call_id": PROBE, "content": PROBE}


def assistant_spans(template: Template, messages: Messages, text: str) -> list[Span]:
    """The characters of `text`, the rendered messages, that the assistant wrote."""
    if template.has_markers():
        return template.marked_spans(messages)
    marks = _marks_of(template)
    # Once the row's own strings hold no marks, any that remain are the template's.
    given = template.variables, messages
    variables, messages = _unmarked(given, [mark.strip() for mark in (*marks.openings, marks.end)])
    template = replace(template, variables=variables)
    unmarked_text = text if (variables, messages) == given else template.render(messages)
    turns = list(marks.turns_in(unmarked_text))
    answers = [message for message in messages if message["role"] == "assistant"]
    if len(unmarked_text) != len(text) or len(turns) != len(answers):
        raise _uncertain(f"{len(turns)} of them were found, and the row has {len(answers)}")
    for turn, answer in zip(turns, answers, strict=True):
        content = answer.get("content", "").replace(HIDDEN_THOUGHT_END, THOUGHT_END)
        said = content.rpartition(THOUGHT_END)[2].strip()
        if unmarked_text.find(said, *turn) < 0 and not answer.get("tool_calls"):
            raise _uncertain("it rewrites or moves an answer")
    tagged = template.render(
        [m if m["role"] == "assistant" else {**m, "content": PROBE} for m in messages]
    )
    if any(tagged.find(PROBE, *turn) >= 0 for turn in marks.turns_in(tagged)):
        raise _uncertain("one of them runs on into the next message")
    return turns


def excluded_turns(spans: list[Span], messages: Messages) -> list[bool]:
    """For each of the assistant's spans, whether its message says not to be trained on."""
    excluded = [is_excluded(message) for message in messages if message["role"] == "assistant"]
    if not any(excluded):
        return [False] * len(spans)
    if len(spans) != len(excluded):
        raise InputError(
            "a turn is marked not to be trained on, but cannot be told from the others: the chat "
            f"template marks {len(spans)} spans for the assistant's {len(excluded)} turns. Give a "
            "template with one {% generation %} block a turn through --chat_template_path."
        )
    return excluded


def answer_start(template: Template, prompt: Messages, answer: Messages, text: str) -> int:
    """Where the model begins to write in `text`, the rendering of both.

    That is after the prompt's last message, and after as much of the generation prompt as stands
    there. It is never after the first character that comes from the answer.
    """
    first = {key: value for key, value in answer[0].items() if key not in REASONING_KEYS}
    probed = template.render_if_it_can([*prompt, first | {"content": PROBE}, *answer[1:]])
    starts = [min(probed.find(PROBE), shared_length(probed, text))] if PROBE in probed else []
    del probed
    asked = [*prompt[:-1], {**prompt[-1], "content": PROBE}]
    _, prompted, header = template.render_if_it_can(asked, as_prompt=True).rpartition(PROBE)
    _, answered, rest = template.render_if_it_can([*asked, *answer]).rpartition(PROBE)
    if prompted and answered and text.endswith(rest):
        starts.append(len(text) - len(rest) + shared_length(header, rest))
    if not starts:
        raise InputError(
            "the answer cannot be found in what the chat template wrote. Give another template "
            "with --chat_template_path."
        )
    return min(starts)


def end_of_turn(template: Template) -> str:
    """The added token that follows an answer, a special one if there is any. Empty if none."""
    _, answered, after = template.render_if_it_can([QUESTION, ANSWER]).rpartition(PROBE)
    tokens: list[str] = _added_token(template.tokenizer).findall(after) if answered else []
    added = template.tokenizer.added_tokens_decoder.values()
    special = {token.content for token in added if token.special}
    return next(iter([token for token in tokens if token in special] + tokens), "")


def ends_with_an_added_token(tokenizer: Tokenizer, text: str, span: Span) -> bool:
    longest_tail = 200
    tail = text[max(span[0], span[1] - longest_tail) : span[1]].rstrip()
    return any(found.end() == len(tail) for found in _added_token(tokenizer).finditer(tail))


@dataclass(frozen=True)
class _Marks:
    """What stands around an assistant's turn."""

    openings: list[str]
    generation_prompt: str
    end: str

    def turns_in(self, text: str) -> Iterator[Span]:
        opens = re.compile("|".join(map(re.escape, self.openings)))
        at = 0
        while (opening := opens.search(text, at)) and (
            end := text.find(self.end, opening.end())
        ) >= 0:
            start = at = opening.end()
            # The model never writes what the generation prompt fills in, such as an empty thought.
            if text.startswith(self.generation_prompt, opening.start()):
                start = max(start, min(opening.start() + len(self.generation_prompt), end))
            end += len(self.end)
            if not ((other := opens.search(text, start)) and other.start() < end - len(self.end)):
                at = end + 1 if text.startswith("\n", end) else end
                yield start, at


def _marks_of(template: Template) -> _Marks:
    opening, prompt = _opening(template, [QUESTION])
    pieces = template.render([QUESTION, ANSWER, QUESTION, ANSWER]).split(PROBE)
    after_answers = _common_start(pieces[2], pieces[4]) if len(pieces) == 5 else ""
    end, *further = _added_token(template.tokenizer).findall(after_answers) or [""]
    if not end or opening.strip() in ("", end) or any(token not in opening for token in further):
        raise _uncertain("it gives them no header, or no single end-of-turn token")
    openings = [opening]
    # With no header of its own, a turn opens where a tool's result closes.
    if not prompt:
        with suppress(TemplateError):
            openings += filter(str.strip, _opening(template, [QUESTION, calling({}), _RESULT])[:1])
    return _Marks(openings, prompt, end)


def _opening(template: Template, history: Messages) -> tuple[str, str]:
    """What stands before every answer to `history`, and the generation prompt, if any."""
    closed = template.render(history).rpartition(PROBE)[2]
    prompted = template.render(history, as_prompt=True).rpartition(PROBE)[2]
    pieces = template.render([*history, ANSWER, QUESTION]).split(PROBE)
    answered = pieces[-3] if len(pieces) > 3 else ""
    if prompted == closed:
        return answered.rstrip(" "), ""
    skipped = len(closed) if prompted.startswith(closed) else 0
    return _common_start(prompted, answered)[skipped:].lstrip(), prompted[skipped:].lstrip()


@lru_cache(maxsize=1)
def _added_token(tokenizer: Tokenizer) -> re.Pattern[str]:
    tokens = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _common_start(text: str, other: str) -> str:
    return text[: shared_length(text, other)]


def _unmarked(value: Any, marks: list[str]) -> Any:
    """A copy in which each mark is overwritten by as many characters, so positions still hold."""
    if isinstance(value, Mapping):
        copy = {_unmarked(key, marks): _unmarked(item, marks) for key, item in value.items()}
        is_message = "role" in value and value["role"] in ROLES  # A role may be a mark itself.
        return copy | {"role": value["role"]} if is_message else copy
    if isinstance(value, list | tuple):
        return [_unmarked(item, marks) for item in value]
    if isinstance(value, str):
        for mark in marks:
            value = value.replace(mark, re.sub("[A-Za-z]", "x", mark))
    return value


def _uncertain(reason: str) -> InputError:
    return InputError(
        f"longtune cannot find the assistant's turns under this chat template: {reason}. It needs "
        "them for --assistant_only_loss, and for rows that train only some turns. Give a template "
        "with {% generation %} markers through --chat_template_path."
    )
