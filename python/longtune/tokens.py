"""Turns data rows into token ids and labels, as TRL's trainers do."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from longtune import exchanges, shapes
from longtune import fields as read
from longtune.errors import InputError
from longtune.exchanges import Exchange, Speech
from longtune.fields import Fields
from longtune.rows import Row
from longtune.templates import Messages, Template, Tokenizer

NO_LOSS = -100

Encoded = tuple[list[int], list[int]]

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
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


def load_tokenizer(
    folder: str, *, eos_token: str | None, chat_template_path: str | None, trust_remote_code: bool
) -> Tokenizer:
    """The model's own tokenizer, with another EOS or chat template if asked. No token is added."""
    tokenizer = _from_pretrained(folder, trust_remote_code)
    if chat_template_path is not None:
        _replace_template(tokenizer, chat_template_path, trust_remote_code)
    if eos_token is not None:
        if eos_token not in tokenizer.get_vocab():
            raise InputError(
                f"--eos_token {eos_token!r} is not in the vocabulary of {folder}. "
                f"Choose a token that is, such as {tokenizer.eos_token!r}."
            )
        tokenizer.eos_token = eos_token
    return tokenizer


def _from_pretrained(name: str, trust_remote_code: bool) -> Tokenizer:
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust_remote_code
        )
        # Given only config.json, Transformers makes up a tokenizer that drops all text.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
            raise ValueError("it has no vocabulary")
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        if "trust_remote_code" in str(error) and not trust_remote_code:
            raise InputError(
                f"The tokenizer of {name} is defined by its own code. If you have read and trust "
                "that, add --trust_remote_code."
            ) from error
        raise InputError(
            f"The tokenizer of {name} is missing or broken ({' '.join(str(error).split())}). "
            "Check the name, and that tokenizer.json and tokenizer_config.json are there and whole."
        ) from error
    if (
        type(tokenizer).__name__ == "QWenTokenizer"
    ):  # Its model's code knows these, and it does not.
        tokenizer.chat_template = tokenizer.chat_template or _CHATML
        tokenizer.eos_token = tokenizer.eos_token or "<|endoftext|>"
    return tokenizer


def _replace_template(tokenizer: Tokenizer, name: str, trust_remote_code: bool) -> None:
    option = f"--chat_template_path {name}"
    if os.path.isfile(name) or name.endswith((".jinja", ".j2")):
        try:
            tokenizer.chat_template = Path(name).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"{option} cannot be read as a UTF-8 file: {error}.") from error
        return
    source = _from_pretrained(name, trust_remote_code)
    if not source.chat_template:
        raise InputError(f"{option} has no chat template. Name a chat model or a Jinja file.")
    if source.eos_token not in tokenizer.get_vocab():
        raise InputError(
            f"{option} ends its turns with {source.eos_token!r}, which the model's vocabulary "
            "lacks, and longtune adds no tokens. Choose a template made for this vocabulary."
        )
    tokenizer.chat_template, tokenizer.eos_token = source.chat_template, source.eos_token


class Encoder:
    """Encodes rows one by one, and counts what the user should hear of afterwards."""

    def __init__(
        self,
        get_tokenizer: Callable[[], Tokenizer],
        *,
        text_field: str,
        completion_only_loss: bool | None,
        assistant_only_loss: bool,
        answers_only: bool = False,
        append_eos: bool = True,
    ) -> None:
        """With `answers_only`, an answer of several messages counts only the assistant's."""
        self._answers_only = answers_only
        self._append_eos = append_eos
        self._tokenizer = cache(get_tokenizer)
        self._text_field = text_field
        self._completion_only = completion_only_loss is not False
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
        raise InputError(
            f"the row has the keys {list(fields)}. longtune takes {self._text_field!r} (or the "
            "key that --dataset_text_field names), 'prompt' with 'completion', 'messages', "
            "'conversations', 'instruction' with 'output', or 'input_ids'."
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


def tokenize(tokenizer: Tokenizer, text: str, *, special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{text[error.start]!r} is half a character. Remove it.") from None
    return list(tokenizer(text, add_special_tokens=special_tokens)["input_ids"])


def plain_ids(fields: Fields) -> Encoded:
    """A row's `input_ids`, with its `labels` or else themselves."""
    ids = read.integers(fields, "input_ids")
    if "attention_mask" in fields and 0 in read.integers(fields, "attention_mask"):
        raise InputError("'attention_mask' has zeros. Tokenize the rows without padding.")
    return ids, read.integers(fields, "labels") if "labels" in fields else ids


def require_template(tokenizer: Tokenizer) -> None:
    if not tokenizer.chat_template:
        raise InputError("the model has no chat template. Give one with --chat_template_path.")


@contextlib.contextmanager
def reading(row: Row) -> Iterator[Fields]:
    """The fields that are not null. An error gets the row's place."""
    try:
        yield read.present(row[1])
    except InputError as error:
        raise InputError(f"{row[0]}: {error}") from error


def _labelled(ids: list[int], masks: list[list[int]]) -> Encoded:
    return ids, [token if all(bits) else NO_LOSS for token, *bits in zip(ids, *masks, strict=True)]
