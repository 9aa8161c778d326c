"""Reads the fields of a data row, and refuses those of the wrong type by name."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from longtune.errors import InputError
from longtune.templates import Messages

Fields = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_OTHER_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def present(fields: Fields) -> dict[str, Any]:
    """Those that are not null. A key also answers in lower case, unless two would."""
    found = {key: value for key, value in fields.items() if value is not None}
    others = [key for key in found if isinstance(key, str) and not key.islower()]
    lowered = [key.lower() for key in others]
    return {
        low: found[key] for key, low in zip(others, lowered, strict=True) if lowered.count(low) == 1
    } | found


def wrong(name: str, value: Any, wanted: str) -> InputError:
    found = "missing" if value is None else reprlib.repr(value)
    return InputError(f"{name} is {found}, and must be {wanted}.")


def lacking(fields: Fields, wanted: str) -> InputError:
    return InputError(f"the row has the keys {list(fields)}. Here longtune takes {wanted}.")


def string(fields: Fields, key: str) -> str:
    if not isinstance(value := fields.get(key), str):
        raise wrong(repr(key), value, "a string")
    return value


def integers(fields: Fields, key: str) -> list[int]:
    values = fields[key].tolist() if hasattr(fields.get(key), "tolist") else fields.get(key)
    if not isinstance(values, list | tuple):
        raise wrong(repr(key), values, "a list of integers")
    types = (int, bool) if "mask" in key else (int,)
    for index, value in enumerate(values):
        if type(value) not in types or not -(2**31) <= value < 2**31:
            raise wrong(f"{key}[{index}]", value, "an integer of 32 bits")
    if "input_ids" in fields and len(values) != (length := len(fields["input_ids"])):
        raise wrong(f"the length of {key!r}", len(values), f"that of 'input_ids', {length}")
    return list(values)


def messages(fields: Fields, key: str) -> Messages:
    if not isinstance(fields[key], list | tuple) or not fields[key]:
        raise wrong(repr(key), fields[key], "a list of one or more messages")
    return [_message(message, f"{key}[{index}]") for index, message in enumerate(fields[key])]


def _message(message: Any, name: str) -> Fields:
    if not isinstance(message, Mapping):
        raise wrong(name, message, "an object with 'role' and 'content'")
    fields = present(message)
    if "role" not in fields and "from" in fields:  # As ShareGPT has it.
        fields = present({"role": fields["from"], "content": fields.get("value")})
    if isinstance(role := fields.get("role"), str) and role.lower() in (*_ROLES, *_OTHER_ROLES):
        role = fields["role"] = _OTHER_ROLES.get(role.lower(), role.lower())
    calls = fields.get("tool_calls", [])
    if role not in _ROLES:
        raise wrong(f"{name}.role", role, f"one of {', '.join(_ROLES)}")
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        raise wrong(f"{name}.tool_calls", calls, "a list of calls, each with a function's name")
    # Templates write other types as nothing, or as Python prints them.
    for key, default in (("content", "" if calls else None), ("reasoning_content", "")):
        if not isinstance(value := fields.get(key, default), str):
            raise wrong(f"{name}.{key}", value, "a string")
    return fields


def _is_call(call: Any) -> bool:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and bool(function.get("name"))


def template_variables(fields: Fields) -> Fields:
    tools, variables = fields.get("tools") or [], fields.get("chat_template_kwargs", {})
    if isinstance(tools, str):
        try:
            tools = json.loads(tools) or []
        except ValueError as error:
            raise wrong("'tools'", tools, f"valid JSON ({error})") from None
    if not isinstance(tools, list):
        raise wrong("'tools'", tools, "a list, or a list written as JSON")
    if not isinstance(variables, Mapping):
        raise wrong("'chat_template_kwargs'", variables, "an object")
    return {"tools": tools or None, **variables}  # Llama 3 writes its tool preamble even for [].
