"""Finds the prompt and the answers in a data row."""

from typing import Any, NamedTuple

from longtune.data import fields
from longtune.data.fields import Fields, MissingKeysError
from longtune.data.turns import Messages, as_answer, as_question, is_excluded, read_messages
from longtune.errors import InputError

# Plain text, or messages for the chat template.
TextOrMessages = str | Messages

_PAIR_KEYS = (("chosen", "rejected"), ("real", "generated"))


class Exchange(NamedTuple):
    """A prompt and its answer. Both are plain text, or both are messages."""

    prompt: TextOrMessages
    answer: TextOrMessages

    def is_excluded(self) -> bool:
        """Whether all of the answer is marked not to be trained on."""
        turns = [] if isinstance(self.answer, str) else self.answer
        said = [message for message in turns if message["role"] == "assistant"]
        return bool(said) and all(map(is_excluded, said))

    def is_empty(self) -> bool:
        if isinstance(self.answer, str):
            return not self.answer.strip()
        said = [message for message in self.answer if message["role"] == "assistant"]
        calls = any(m.get("tool_calls") or m.get("function_calls") for m in said)
        return not calls and not any(m.get("content", "").strip() for m in said)


def is_whole_conversation(row: Fields, key: str) -> bool:
    """Whether an answer's messages begin with their own prompt."""
    value = _text_or_messages(row, key)
    return not isinstance(value, str) and value[0]["role"] in ("system", "user")


def prompt_of(row: Fields, text_field: str) -> TextOrMessages:
    """What a model would answer. An answer that the row has already is left out."""
    if "prompt" in row and not (isinstance(row["prompt"], str) and "messages" in row):
        return _text_or_messages(row, "prompt")
    if "messages" in row:
        return _before_the_last_answer(row, "messages").prompt
    if text_field in row:
        return fields.string(row, text_field)
    raise MissingKeysError(f"'prompt', 'messages', {text_field!r} or 'input_ids'")


def example_of(row: Fields) -> Exchange:
    """A prompt with the answer to learn from."""
    if "prompt" in row and "completion" in row:
        return _after(_text_or_messages(row, "prompt"), row, "completion")
    for key in ("messages", "real", "chosen"):
        if key in row and "prompt" in row and not is_whole_conversation(row, key):
            return _after(_prompt_for(row, key), row, key)
        if key in row and not isinstance(row[key], str):
            return _before_the_last_answer(row, key)
    raise MissingKeysError("'messages', 'prompt' with 'completion', or 'real'")


def pair_of(row: Fields) -> dict[str, Exchange]:
    """The preferred and the other answer under their keys, each with the prompt."""
    keys = next((keys for keys in _PAIR_KEYS if any(key in row for key in keys)), None)
    if keys is None:
        raise MissingKeysError(
            "'chosen' with 'rejected', or 'real' with 'generated'; from plain examples, "
            "spin --iterations makes such pairs",
        )
    first, second = (_text_or_messages(row, key) for key in keys)
    if isinstance(first, str) != isinstance(second, str):
        raise InputError(f"{keys[0]!r} and {keys[1]!r} must both be strings, or both messages.")
    # Some data sets repeat the first message as a string beside whole conversations.
    if "prompt" in row and not (
        isinstance(row["prompt"], str) and is_whole_conversation(row, keys[0])
    ):
        return {key: _after(_prompt_for(row, key), row, key) for key in keys}
    shared = _shared_start(first, second)
    if shared == 0:
        raise InputError(f"there is no 'prompt', and {keys[0]!r} and {keys[1]!r} share no start.")
    return {
        key: Exchange(s[:shared], s[shared:]) for key, s in zip(keys, (first, second), strict=True)
    }


def _shared_start(first: Any, second: Any) -> int:
    """The length of the common prompt.

    Each answer keeps at least its last message or character. A space at the prompt's end goes to
    the answers.
    """
    both = list(zip(first[:-1], second[:-1], strict=False))
    shared = next((index for index, (one, other) in enumerate(both) if one != other), len(both))
    return shared - 1 if first[shared - 1 : shared] == " " else shared


def _text_or_messages(row: Fields, key: str) -> TextOrMessages:
    if key not in row or isinstance(row[key], str):
        return fields.string(row, key)
    return read_messages(row, key)


def _prompt_for(row: Fields, key: str) -> TextOrMessages:
    """A string becomes the user's turn where the answer is messages."""
    prompt = _text_or_messages(row, "prompt")
    is_mixed = isinstance(prompt, str) and not isinstance(row[key], str)
    return as_question(str(prompt)) if is_mixed else prompt


def _after(prompt: TextOrMessages, row: Fields, key: str) -> Exchange:
    if isinstance(prompt, str):
        return Exchange(prompt, fields.string(row, key))
    answer = _text_or_messages(row, key)
    if isinstance(answer, str):
        return Exchange(prompt, as_answer(answer))
    return Exchange(prompt, answer[len(prompt) :] if answer[: len(prompt)] == prompt else answer)


def _before_the_last_answer(row: Fields, key: str) -> Exchange:
    messages = read_messages(row, key)
    end = len(messages) - 1 if messages[-1]["role"] == "assistant" else len(messages)
    if end == 0:
        raise InputError(f"{key!r} has no message before the assistant's.")
    return Exchange(messages[:end], messages[end:])
