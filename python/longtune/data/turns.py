"""Reads a conversation's messages, in whichever tool's form, as chat templates expect them."""

from collections.abc import Mapping, Sequence
from typing import Any

from longtune.data import fields as read
from longtune.data import media
from longtune.data.fields import Fields
from longtune.errors import InputError

Messages = Sequence[Fields]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
LOSS_KEYS = ("weight", "loss", "loss_weight", "loss_mask", "train", "training")

_CALLING_ROLES = ("function_call", "tool_call")  # Their content is a call, as JSON.
_ROLE_NAMES = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "bot", "model", *_CALLING_ROLES),
    "tool": (
        "ipython",
        "observation",
        "environment",
        "function",
        "function_response",
        "tool_response",
    ),
}
ROLES = tuple(_ROLE_NAMES)
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in (role, *names)}
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(fields: Fields, key: str) -> Messages:
    """A lone message counts as a list of one."""
    given = [fields[key]] if isinstance(fields[key], Mapping) else fields[key]
    if not isinstance(given, list | tuple) or not given:
        raise read.bad_value(repr(key), given, "a list of one or more messages")
    messages: list[Fields] = []
    for index, entry in enumerate(given):
        message, only_calls = _message(entry, f"{key}[{index}]")
        if only_calls and messages and messages[-1]["role"] == "assistant":
            message = _joined(messages.pop(), message, f"{key}[{index}]")
        messages.append(message)
    return messages


def as_question(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def as_answer(text: str) -> Messages:
    return [{"role": "assistant", "content": text}]


def is_excluded(message: Fields) -> bool:
    """Whether the message is marked not to be trained on."""
    is_masked = message.get("masked") is True or message.get("label") is False
    return is_masked or any(read.as_bool(message.get(key)) is False for key in LOSS_KEYS)


def has_another_weight(message: Fields) -> bool:
    """Whether the message has a loss weight other than 0 or 1."""
    return any(key in message and read.as_bool(message[key]) is None for key in LOSS_KEYS)


def function_of(call: Fields) -> Fields:
    """The function of a call or a tool, with or without OpenAI's wrapper around it."""
    function: Fields = call.get("function") or call
    return function


def with_function(call: Fields, **changes: Any) -> Fields:
    function = {**function_of(call), **changes}
    return {**call, "function": function} if call.get("function") else function


def wrapped(function: Any) -> Any:
    is_bare = isinstance(function, Mapping) and "function" not in function
    return {"type": "function", "function": function} if is_bare else function


def _message(entry: Any, name: str) -> tuple[Fields, bool]:
    """The message in standard form, and whether its role holds nothing but tool calls."""
    if not isinstance(entry, Mapping):
        raise read.bad_value(name, entry, "an object with 'role' and 'content'")
    message = read.non_null(entry)
    if "role" not in message and "from" in message:  # As ShareGPT has it.
        names = {"from": "role", "value": "content"}
        message = {names.get(key, key): value for key, value in message.items()}
    role = message.get("role")
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise read.bad_value(f"{name}.role", role, f"one of {', '.join(ROLES)}")
    message["role"] = _ROLES[role.lower()]
    media.refuse_in(message, name)
    if message.get("function_calls"):  # OLMo 3's calls, as text that its template writes
        message.setdefault("content", "")
    if isinstance(message.get("content"), list | tuple):
        _unpack_parts(message, name)
    if only_calls := role.lower() in _CALLING_ROLES:
        call, message["content"] = message.get("content"), ""
        if isinstance(call, str) and call.lstrip().startswith("<think>"):
            thought, end, call = call.partition("</think>")
            message["content"] = thought + end
        _add_calls(message, call, f"{name}.content")
    if not read.is_blank(call := message.pop("function_call", None)):  # OpenAI's older form
        _add_calls(message, call, f"{name}.function_call")
    _check(message, name)
    return message, only_calls


def _unpack_parts(message: dict[str, Any], name: str) -> None:
    parts, texts = message["content"], []
    for index, given in enumerate(parts):
        part = given if isinstance(given, Mapping) else {"text": given}
        kind, place = part.get("type") or "text", f"{name}.content[{index}]"
        media.refuse_in(part, place)
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS, *_CALLING_ROLES):
            raise read.bad_value(
                f"the type of {place}", kind, "'text': longtune trains on text alone"
            )
        text = next((part[key] for key in ("text", "value", kind) if part.get(key)), "")
        if kind in _CALLING_ROLES:
            _add_calls(message, text, place)
        elif not isinstance(text, str) or not {"text", "value", kind} & part.keys():
            raise read.bad_value(place, given, "an object with a string as its 'text'")
        elif kind in REASONING_KEYS:
            message["reasoning_content"] = f"{message.get('reasoning_content', '')}{text}"
        else:
            texts.append(text)
    message["content"] = "".join(texts)


def _add_calls(message: dict[str, Any], given: Any, name: str) -> None:
    wanted = "a call with a function's name"
    found = read.parsed(name, given, wanted)
    calls = found if isinstance(found, list) else [found]
    if not calls or not all(map(_is_call, calls)):
        raise read.bad_value(name, given, wanted)
    message["tool_calls"] = [*(message.get("tool_calls") or []), *map(wrapped, calls)]


def _joined(turn: Fields, calling: Fields, name: str) -> Fields:
    """Calls that follow an assistant's message are part of its turn."""
    if is_excluded(turn) != is_excluded(calling):
        raise InputError(f"{name} is one turn with the message before it. Give both one weight.")
    content = turn.get("content", "") + calling["content"]
    return {
        **turn,
        "content": content,
        "tool_calls": [*turn.get("tool_calls", []), *calling["tool_calls"]],
    }


def _check(message: Fields, name: str) -> None:
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        wanted = "a list of calls, each with a function's name"
        raise read.bad_value(f"{name}.tool_calls", calls, wanted)
    # Templates write other types as nothing, or as Python prints them.
    for key, default in (("content", "" if calls else None), ("reasoning_content", "")):
        if not isinstance(value := message.get(key, default), str):
            raise read.bad_value(f"{name}.{key}", value, "a string")


def _is_call(call: Any) -> bool:
    function = function_of(call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and bool(function.get("name"))
