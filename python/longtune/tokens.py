"""Turns data rows into token ids and labels, as TRL's trainers do."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

from longtune import exchanges, shapes
from longtune import fields as read
from longtune.errors import InputError
from longtune.exchanges import Exchange, Speech
from longtune.fields import Fields
from longtune.rows import Row
from longtune.templates import Messages, Template
from longtune.tokenizer import Tokenizer, require_template, tokenize

NO_LOSS = -100

Encoded = tuple[list[int], list[int]]

_LOST_REASONING = (
    "Assistant turns whose reasoning the chat template dropped: {:,}. "
    "To train on it, give a template that keeps it with --chat_template_path."
)
_LOST_CALLS = (
    "Tool calls that the chat template dropped: {:,}. "
    "To train on them, give a template that writes them with --chat_template_path."
)
_BLURRED_PROMPTS = (
    "Rows whose prompt has other tokens once the completion follows it: {:,}. The start of their "
    "completion may go untrained. Usually a prompt's last space belongs before the completion."
)


class Encoder:
    """Encodes rows one by one, and counts what the user should hear of afterwards."""

    def __init__(
        self,
        get_tokenizer: Callable[[], Tokenizer],
        *,
        text_field: str,
        completion_only_loss: bool,
        assistant_only_loss: bool,
        answers_only: bool = False,
        append_eos: bool = True,
    ) -> None:
        """With `answers_only`, an answer of several messages counts only the assistant's."""
        self._answers_only = answers_only
        self._append_eos = append_eos
        self._tokenizer = cache(get_tokenizer)
        self._text_field = text_field
        self._completion_only = completion_only_loss
        self._assistant_only = assistant_only_loss
        self._counts: Counter[str] = Counter()

    def encode(self, row: Row) -> Encoded:
        """The row's token ids and unshifted labels, which are NO_LOSS where nothing is trained."""
        with self._reading(row) as fields:
            return self._encode_fields(fields)

    def encode_pair(self, row: Row, *, may_be_silent: bool = False) -> list[Encoded]:
        """The same for a prompt with its chosen answer, and with its rejected one."""
        with self._reading(row) as fields:
            if "prompt_ids" in fields:
                prompt = read.integers(fields, "prompt_ids")
                answers = [read.integers(fields, key) for key in ("chosen_ids", "rejected_ids")]
                return [(prompt + ids, [NO_LOSS] * len(prompt) + ids) for ids in answers]
            pair = exchanges.pair_of(fields)
            for key, exchange in pair.items():
                if not (may_be_silent and key == "generated"):
                    self._require_answer(fields, exchange, repr(key))
            return [self._encode_exchange(fields, exchange) for exchange in pair.values()]

    def encode_prompt(self, row: Row, *, of_example: bool = False) -> list[int]:
        """The ids up to where a model answers. An example must have an answer of its own."""
        with self._reading(row) as fields:
            if of_example:
                example = exchanges.example_of(fields)
                self._require_answer(fields, example, "the answer")
                self._encode_exchange(fields, example)  # A fault must not wait until training.
                return self._prompt_ids(fields, example.prompt)
            if "input_ids" in fields:
                return self._encode_ids(fields)[0]
            return self._prompt_ids(fields, exchanges.prompt_of(fields, self._text_field))

    def notes(self) -> list[str]:
        """Lines for the user about the rows encoded so far."""
        return [note.format(count) for note, count in self._counts.items() if count]

    @contextlib.contextmanager
    def _reading(self, row: Row) -> Iterator[Fields]:
        with reading(row) as fields:
            yield shapes.standard(
                fields, self._text_field, lambda: bool(self._tokenizer().chat_template)
            )

    def _encode_fields(self, fields: Fields) -> Encoded:
        if "input_ids" in fields:
            return self._encode_ids(fields)
        if "prompt" in fields and "completion" in fields:
            return self._encode_exchange(fields, exchanges.example_of(fields))
        if "messages" in fields:
            return self._encode_chat(fields, [], read.messages(fields, "messages"))
        if self._text_field in fields:
            return self._encode_text(None, read.string(fields, self._text_field))
        raise read.lacking(
            fields,
            f"{self._text_field!r} (or the key that --dataset_text_field names), 'prompt' with "
            "'completion', 'messages', 'conversations', 'instruction' with 'output', "
            "or 'input_ids'",
        )

    def _encode_ids(self, fields: Fields) -> Encoded:
        ids, labels = plain_ids(fields)
        if "labels" in fields:
            return ids, labels
        if self._assistant_only and "assistant_masks" not in fields:
            raise InputError("--assistant_only_loss needs 'labels' or 'assistant_masks' here.")
        keys = ["assistant_masks"] + ["completion_mask"] * self._completion_only
        return _labelled(ids, [read.integers(fields, key) for key in keys if key in fields])

    def _encode_exchange(self, fields: Fields, exchange: Exchange) -> Encoded:
        prompt, answer = exchange
        if isinstance(prompt, str) or isinstance(answer, str):
            return self._encode_text(str(prompt), str(answer))
        return self._encode_chat(fields, prompt, answer)

    def _require_answer(self, fields: Fields, exchange: Exchange, name: str) -> None:
        if exchange.is_empty():
            count = len(self._prompt_ids(fields, exchange.prompt))
            raise InputError(
                f"{name} is empty: it has 0 tokens after the prompt's {count:,}. "
                "Fill it in, or remove the row."
            )

    def _prompt_ids(self, fields: Fields, prompt: Speech) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenize(prompt, special_tokens=True)
        text = self._template(fields).render(prompt, add_generation_prompt=True)
        return self._tokenize(text, special_tokens=False)

    def _template(self, fields: Fields) -> Template:
        require_template(self._tokenizer())
        return Template(self._tokenizer(), read.template_variables(fields))

    def _encode_text(self, prompt: str | None, text: str) -> Encoded:
        if self._assistant_only:
            raise InputError("--assistant_only_loss needs messages, and this row is plain text.")
        eos = self._tokenizer().eos_token if self._append_eos else ""
        if eos is None:
            raise InputError("the tokenizer has no EOS to end the text. Name one with --eos_token.")
        ids = self._tokenize((prompt or "") + text.removesuffix(eos) + eos, special_tokens=True)
        if prompt is None or not self._completion_only:
            return _labelled(ids, [])
        return _labelled(ids, [self._after(self._tokenize(prompt, special_tokens=True), ids)])

    def _encode_chat(self, fields: Fields, prompt: Messages, rest: Messages) -> Encoded:
        template = self._template(fields)
        messages = [*prompt, *rest]
        text = template.render(messages)
        ids = self._tokenize(text, special_tokens=False)
        self._count_dropped(template, messages, text)
        masks = []
        if prompt and self._completion_only:
            masks.append(self._after(self._prompt_ids(fields, prompt), ids))
        asked = self._assistant_only or (shapes.ASSISTANT_ONLY in fields and not prompt)
        if asked or (self._answers_only and len(rest) > 1):
            masks.append(template.assistant_mask(messages, text))
            if not any(masks[-1]):
                raise InputError("--assistant_only_loss finds no assistant turn here to train on.")
        return _labelled(ids, masks)

    def _tokenize(self, text: str, *, special_tokens: bool) -> list[int]:
        return tokenize(self._tokenizer(), text, special_tokens=special_tokens)

    def _after(self, prompt_ids: list[int], ids: list[int]) -> list[int]:
        self._counts[_BLURRED_PROMPTS] += ids[: len(prompt_ids)] != prompt_ids
        return [position >= len(prompt_ids) for position in range(len(ids))]

    def _count_dropped(self, template: Template, messages: Messages, text: str) -> None:
        for message in messages:
            if message["role"] == "assistant":
                thought = message.get("content", "").rpartition("</think>")[0]
                reasoning = message.get("reasoning_content", thought.rpartition("<think>")[2])
                self._counts[_LOST_REASONING] += reasoning.strip() not in text
            if message.get("tool_calls") and "tool_calls" not in template.source():
                self._counts[_LOST_CALLS] += len(message["tool_calls"])


def plain_ids(fields: Fields) -> Encoded:
    """A row's `input_ids`, with its `labels` or else themselves."""
    ids = read.integers(fields, "input_ids")
    if "attention_mask" in fields and 0 in read.integers(fields, "attention_mask"):
        raise InputError("'attention_mask' has zeros. Tokenize the rows without padding.")
    return ids, read.integers(fields, "labels") if "labels" in fields else ids


@contextlib.contextmanager
def reading(row: Row) -> Iterator[Fields]:
    """The fields that are not null. An error gets the row's place."""
    try:
        yield read.present(row[1])
    except InputError as error:
        raise InputError(f"{row[0]}: {error}") from error


def _labelled(ids: list[int], masks: list[list[int]]) -> Encoded:
    return ids, [token if all(bits) else NO_LOSS for token, *bits in zip(ids, *masks, strict=True)]
