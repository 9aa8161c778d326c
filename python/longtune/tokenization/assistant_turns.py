"""Finds the assistant's turns, and the start of an answer, in what a chat template wrote.

A template without generation markers is probed for the text that opens and the token that ends
an assistant's turn. These are then looked up in one rendering of the whole conversation, since
a template may write a turn differently once others follow it (Qwen3 drops its reasoning).
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from longtune.data.fields import Fields, shared_length
from longtune.data.turns import REASONING_KEYS, ROLES, Messages, is_excluded
from longtune.errors import InputError
from longtune.tokenization.chat_template import HIDDEN_THOUGHT_END, PROBE, THOUGHT_END, Template
from longtune.tokenization.long_text import Span
from longtune.tokenization.turn_marks import marks_of, uncertain


def assistant_spans(template: Template, messages: Messages, text: str) -> list[Span]:
    """The characters of `text`, the rendered messages, that the assistant wrote."""
    if template.has_markers():
        return template.marked_spans(messages)
    marks = marks_of(template)
    # Once the row's own strings hold no marks, any that remain are the template's.
    given = template.variables, messages
    variables, messages = _unmarked(given, marks.all())
    template = replace(template, variables=variables)
    unmarked_text = text if (variables, messages) == given else template.render(messages)
    turns = list(marks.turns_in(unmarked_text))
    answers = [message for message in messages if message["role"] == "assistant"]
    is_one_each = not (marks.results and _share_spans(messages))
    if len(unmarked_text) != len(text) or (is_one_each and len(turns) != len(answers)):
        raise uncertain(f"{len(turns)} of them were found, and the row has {len(answers)}")
    if not is_one_each and any(map(is_excluded, answers)):
        raise uncertain("it joins two of them, so that one cannot be left out alone")
    for index, answer in enumerate(answers):
        places = turns[index : index + 1] if is_one_each else turns
        if not answer.get("tool_calls") and not _stands_in(answer, unmarked_text, places):
            raise uncertain("it rewrites or moves an answer")
    tagged = template.render(
        [m if m["role"] == "assistant" else {**m, "content": PROBE} for m in messages]
    )
    if any(tagged.find(PROBE, *turn) >= 0 for turn in marks.turns_in(tagged)):
        raise uncertain("one of them runs on into the next message")
    return turns


def _stands_in(answer: Fields, text: str, places: list[Span]) -> bool:
    """Whether what follows the answer's reasoning is in one of these places of the text."""
    content = answer.get("content", "").replace(HIDDEN_THOUGHT_END, THOUGHT_END)
    said = content.rpartition(THOUGHT_END)[2].strip()  # a copy, which must not outlive the check
    return any(text.find(said, *place) >= 0 for place in places)


def with_closing_eos(template: Template, spans: list[Span], text: str) -> list[Span]:
    """Adds the EOS that Phi-3 writes after a conversation to the answer that it follows."""
    (start, end), eos = spans[-1], template.tokenizer.eos_token
    is_followed = eos and len(text) == end + len(eos) and text.endswith(eos)
    return (
        [*spans[:-1], (start, len(text))] if is_followed and not template.has_markers() else spans
    )


def _share_spans(messages: Messages) -> bool:
    """Whether the assistant's messages and spans do not pair up, if results are inside its turn.

    Text beside a call is then written after the results, and messages in a row may be one turn.
    """
    roles = [message["role"] for message in messages]
    return (
        ("assistant", "assistant") in itertools.pairwise(roles)
        or ("tool", "user") in itertools.pairwise(roles)
        or any(
            m.get("tool_responses") or (m.get("tool_calls") and m.get("content")) for m in messages
        )
    )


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
