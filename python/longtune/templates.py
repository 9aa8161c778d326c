"""Renders conversations, and finds the assistant's turns in what a chat template wrote.

A template without generation markers is probed for the text that opens and the token that ends
an assistant's turn. These are then looked up in one rendering of the whole conversation, since
a template may write a turn differently once others follow it (Qwen3 drops its reasoning).
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from longtune.errors import InputError
from longtune.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

_PROBE = "Zq7probe9"  # Nine letters and digits, as Mistral demands of a call's id.
_QUESTION = {"role": "user", "content": _PROBE}
_ANSWER = {"role": "assistant", "content": _PROBE}
_CALL = {"id": _PROBE, "type": "function", "function": {"name": _PROBE, "arguments": {}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": _PROBE, "tool_call_id": _PROBE, "content": _PROBE}


@dataclass(frozen=True)
class Template:
    """A tokenizer's chat template, with one row's tools and other template variables."""

    tokenizer: Tokenizer
    variables: Mapping[str, Any]

    def source(self) -> str:
        chosen, tools = self.variables.get("chat_template"), self.variables.get("tools")
        return str(self.tokenizer.get_chat_template(chosen, tools))

    def render(self, messages: Messages, **options: Any) -> Any:
        try:
            options = {**self.variables, "tokenize": False, **options}
            return self.tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(
                f"the chat template failed on this row: {str(error)!r}. "
                "Correct the row, or give another template with --chat_template_path."
            ) from error

    def assistant_mask(self, messages: Messages, text: str) -> list[int]:
        """For each token of `text`, the rendered messages: whether the assistant wrote it."""
        if re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source()):
            options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
            return list(self.render(messages, **options)["assistant_masks"])
        written = bytearray(len(text))
        for start, end in self._assistant_spans(messages, text):
            written[start:end] = b"\1" * (end - start)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        if "offset_mapping" not in encoded:
            raise _uncertain("the tokenizer does not tell where its tokens stand in the text")
        # A token of spaces can have its offsets trimmed to nothing, just after its text.
        return [any(written[min(start, end - 1) : end]) for start, end in encoded["offset_mapping"]]

    def _assistant_spans(self, messages: Messages, text: str) -> list[tuple[int, int]]:
        pattern, marks = self._turn_pattern()
        # Once the row's own strings hold no marks, any that remain are the template's.
        template = Template(self.tokenizer, _defused(self.variables, marks))
        messages = _defused(messages, marks)
        defused_text = template.render(messages)
        turns = list(pattern.finditer(defused_text))
        answers = [message for message in messages if message["role"] == "assistant"]
        if len(defused_text) != len(text) or len(turns) != len(answers):
            raise _uncertain(f"{len(turns)} of them were found, and the row has {len(answers)}")
        for turn, answer in zip(turns, answers, strict=True):
            said = answer.get("content", "").rpartition("</think>")[2].strip()
            if said not in turn["turn"] and not answer.get("tool_calls"):
                raise _uncertain("it rewrites or moves an answer")
        tagged = [m if m["role"] == "assistant" else {**m, "content": _PROBE} for m in messages]
        if any(_PROBE in turn["turn"] for turn in pattern.finditer(template.render(tagged))):
            raise _uncertain("one of them runs on into the next message")
        return [turn.span("turn") for turn in turns]

    def _turn_pattern(self) -> tuple[re.Pattern[str], list[str]]:
        """A pattern whose group "turn" is an assistant's turn, and the marks that it looks for."""
        opening, prompt = self._opening([_QUESTION])
        pieces = self.render([_QUESTION, _ANSWER, _QUESTION, _ANSWER]).split(_PROBE)
        after_answers = _common_start(pieces[2], pieces[4]) if len(pieces) == 5 else ""
        end, *further = _added_token(self.tokenizer).findall(after_answers) or [""]
        if (
            not end
            or opening.strip() in ("", end)
            or any(token not in opening for token in further)
        ):
            raise _uncertain("it gives them no header, or no single end-of-turn token")
        openings = [opening]
        if not prompt:  # With no header of its own, a turn opens where a tool's result closes.
            with suppress(InputError):
                openings += filter(str.strip, self._opening([_QUESTION, _CALLING, _RESULT])[:1])
        opens = "|".join(map(re.escape, openings))
        # The model never writes what the generation prompt fills in, such as an empty thought.
        start = f"{re.escape(prompt)}|{opens}" if prompt.startswith(opening) else opens
        pattern = rf"(?:{start})(?P<turn>(?:(?!{opens}).)*?{re.escape(end)}\n?)"
        return re.compile(pattern, re.DOTALL), [mark.strip() for mark in (*openings, end)]

    def _opening(self, history: Messages) -> tuple[str, str]:
        """What stands before every answer to `history`, and the generation prompt, if any."""
        closed = self.render(history).rpartition(_PROBE)[2]
        prompted = self.render(history, add_generation_prompt=True).rpartition(_PROBE)[2]
        pieces = self.render([*history, _ANSWER, _QUESTION]).split(_PROBE)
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
    while not other.startswith(text):
        text = text[:-1]
    return text


def _defused(value: Any, marks: list[str]) -> Any:
    """A copy in which each mark is overwritten by as many characters, so positions still hold."""
    if isinstance(value, Mapping):
        return {_defused(key, marks): _defused(item, marks) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_defused(item, marks) for item in value]
    if isinstance(value, str):
        for mark in marks:
            value = value.replace(mark, re.sub("[A-Za-z]", "x", mark))
    return value


def _uncertain(reason: str) -> InputError:
    return InputError(
        "--assistant_only_loss cannot find the assistant's turns under this chat template: "
        f"{reason}. Give a template with {{% generation %}} markers through --chat_template_path."
    )
