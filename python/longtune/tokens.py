"""Turns data rows into token ids and labels, as TRL's SFTTrainer does."""

import json
import os
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from longtune.errors import InputError
from longtune.rows import Row
from longtune.templates import Messages, Template, Tokenizer

NO_LOSS = -100

_Fields = Mapping[str, Any]
_Encoded = tuple[list[int], list[int]]

_ROLES = ("system", "user", "assistant", "tool")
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
        raise InputError(
            f"The tokenizer of {name} is missing or broken ({' '.join(str(error).split())}). "
            "Check the name, and that tokenizer.json and tokenizer_config.json are there and whole."
        ) from error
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
    ) -> None:
        self._tokenizer = cache(get_tokenizer)
        self._text_field = text_field
        self._completion_only = completion_only_loss is not False
        self._assistant_only = assistant_only_loss
        self._counts: Counter[str] = Counter()

    def encode(self, row: Row) -> _Encoded:
        """The row's token ids and unshifted labels, which are NO_LOSS where nothing is trained."""
        place, fields = row
        try:
            return self._encode_fields(_present(fields))
        except InputError as error:
            raise InputError(f"{place}: {error}") from error

    def notes(self) -> list[str]:
        """Lines for the user about the rows encoded so far."""
        return [note.format(count) for note, count in self._counts.items() if count]

    def _encode_fields(self, fields: _Fields) -> _Encoded:
        if "input_ids" in fields:
            return self._encode_ids(fields)
        if "prompt" in fields and "completion" in fields:
            if isinstance(fields["prompt"], str):
                return self._encode_text(fields["prompt"], _string(fields, "completion"))
            prompt = _messages(fields, "prompt")
            return self._encode_chat(fields, prompt, _messages(fields, "completion"))
        if "messages" in fields:
            return self._encode_chat(fields, [], _messages(fields, "messages"))
        if self._text_field in fields:
            return self._encode_text(None, _string(fields, self._text_field))
        raise InputError(
            f"the row has the keys {list(fields)}. longtune takes {self._text_field!r} (or the "
            "key that --dataset_text_field names), 'prompt' with 'completion', 'messages', "
            "or 'input_ids'."
        )

    def _encode_ids(self, fields: _Fields) -> _Encoded:
        ids = _integers(fields, "input_ids")
        if "attention_mask" in fields and 0 in _integers(fields, "attention_mask"):
            raise InputError("'attention_mask' has zeros. Tokenize the rows without padding.")
        if "labels" in fields:
            return ids, _integers(fields, "labels")
        if self._assistant_only and "assistant_masks" not in fields:
            raise InputError("--assistant_only_loss needs 'labels' or 'assistant_masks' here.")
        keys = ["assistant_masks"] + ["completion_mask"] * self._completion_only
        return _labelled(ids, [_integers(fields, key) for key in keys if key in fields])

    def _encode_text(self, prompt: str | None, text: str) -> _Encoded:
        if self._assistant_only:
            raise InputError("--assistant_only_loss needs messages, and this row is plain text.")
        eos = self._tokenizer().eos_token
        if eos is None:
            raise InputError("the tokenizer has no EOS to end the text. Name one with --eos_token.")
        ids = self._tokenize((prompt or "") + text.removesuffix(eos) + eos, special_tokens=True)
        if prompt is None or not self._completion_only:
            return _labelled(ids, [])
        return _labelled(ids, [self._after(self._tokenize(prompt, special_tokens=True), ids)])

    def _encode_chat(self, fields: _Fields, prompt: Messages, rest: Messages) -> _Encoded:
        if not self._tokenizer().chat_template:
            raise InputError("the model has no chat template. Give one with --chat_template_path.")
        template = Template(self._tokenizer(), _template_variables(fields))
        messages = [*prompt, *rest]
        text = template.render(messages)
        ids = self._tokenize(text, special_tokens=False)
        self._count_dropped(template, messages, text)
        masks = []
        if prompt and self._completion_only:
            prompt_text = template.render(prompt, add_generation_prompt=True)
            masks.append(self._after(self._tokenize(prompt_text, special_tokens=False), ids))
        if self._assistant_only:
            masks.append(template.assistant_mask(messages, text))
            if not any(masks[-1]):
                raise InputError("--assistant_only_loss finds no assistant turn here to train on.")
        return _labelled(ids, masks)

    def _tokenize(self, text: str, *, special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{text[error.start]!r} is half a character. Remove it.") from None
        return list(self._tokenizer()(text, add_special_tokens=special_tokens)["input_ids"])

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


def _labelled(ids: list[int], masks: list[list[int]]) -> _Encoded:
    return ids, [token if all(bits) else NO_LOSS for token, *bits in zip(ids, *masks, strict=True)]


def _present(fields: _Fields) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _wrong(name: str, value: Any, wanted: str) -> InputError:
    found = "missing" if value is None else reprlib.repr(value)
    return InputError(f"{name} is {found}, and must be {wanted}.")


def _string(fields: _Fields, key: str) -> str:
    if not isinstance(value := fields[key], str):
        raise _wrong(repr(key), value, "a string")
    return value


def _integers(fields: _Fields, key: str) -> list[int]:
    values = fields[key].tolist() if hasattr(fields[key], "tolist") else fields[key]
    if not isinstance(values, list | tuple):
        raise _wrong(repr(key), values, "a list of integers")
    types = (int, bool) if "mask" in key else (int,)
    for index, value in enumerate(values):
        if type(value) not in types or not -(2**31) <= value < 2**31:
            raise _wrong(f"{key}[{index}]", value, "an integer of 32 bits")
    if len(values) != (length := len(fields["input_ids"])):
        raise _wrong(f"the length of {key!r}", len(values), f"that of 'input_ids', {length}")
    return list(values)


def _messages(fields: _Fields, key: str) -> Messages:
    if not isinstance(fields[key], list | tuple) or not fields[key]:
        raise _wrong(repr(key), fields[key], "a list of one or more messages")
    return [_message(message, f"{key}[{index}]") for index, message in enumerate(fields[key])]


def _message(message: Any, name: str) -> _Fields:
    if not isinstance(message, Mapping):
        raise _wrong(name, message, "an object with 'role' and 'content'")
    fields = _present(message)
    role, calls = fields.get("role"), fields.get("tool_calls", [])
    if role not in _ROLES:
        raise _wrong(f"{name}.role", role, f"one of {', '.join(_ROLES)}")
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        raise _wrong(f"{name}.tool_calls", calls, "a list of calls, each with a function's name")
    # Templates write other types as nothing, or as Python prints them.
    for key, default in (("content", "" if calls else None), ("reasoning_content", "")):
        if not isinstance(value := fields.get(key, default), str):
            raise _wrong(f"{name}.{key}", value, "a string")
    return fields


def _is_call(call: Any) -> bool:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and bool(function.get("name"))


def _template_variables(fields: _Fields) -> _Fields:
    tools, variables = fields.get("tools") or [], fields.get("chat_template_kwargs", {})
    if isinstance(tools, str):
        try:
            tools = json.loads(tools) or []
        except ValueError as error:
            raise _wrong("'tools'", tools, f"valid JSON ({error})") from None
    if not isinstance(tools, list):
        raise _wrong("'tools'", tools, "a list, or a list written as JSON")
    if not isinstance(variables, Mapping):
        raise _wrong("'chat_template_kwargs'", variables, "an object")
    return {"tools": tools or None, **variables}  # Llama 3 writes its tool preamble even for [].
