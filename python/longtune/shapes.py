"""Rewrites the rows of other tools in the shapes that the rest of longtune reads."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from longtune import fields as read
from longtune.fields import Fields

ASSISTANT_ONLY = "\0assistant only"  # The key by which a row asks for that.

_OWN_SHAPES = ("input_ids", "messages", "chosen", "real")
_MESSAGE_LISTS = ("messages", "conversations")


def standard(row: Fields, text_field: str, has_template: Callable[[], bool]) -> dict[str, Any]:
    """The fields that are not null."""
    fields = read.present(row)
    if text_field != "text" and text_field in fields:  # The user has named it.
        return {text_field: fields[text_field]}
    for key in _MESSAGE_LISTS:
        if isinstance(fields.get(key), str):  # A table's cell.
            try:
                fields[key] = json.loads(fields[key])
            except (ValueError, RecursionError):
                raise read.wrong(repr(key), fields[key], "a list of messages") from None
    is_other = "conversations" in fields or {"instruction", "output"} <= fields.keys()
    if any(key in fields for key in _OWN_SHAPES) or (
        "prompt" in fields and ("completion" in fields or not is_other)
    ):
        return fields
    if "conversations" in fields:
        fields.pop("prompt", None)
        return fields | {"messages": _from_sharegpt(fields), ASSISTANT_ONLY: True}
    if "instruction" in fields and text_field not in fields:
        return fields | _from_alpaca(fields, has_template())
    return fields


def _opening(fields: Fields) -> list[Mapping[str, Any]]:
    system = read.string(fields, "system") if "system" in fields else ""
    return [{"role": "system", "content": system}] if system else []


def _from_sharegpt(fields: Fields) -> list[Mapping[str, Any]]:
    messages = read.messages(fields, "conversations")
    return [*_opening(fields) * (messages[0]["role"] != "system"), *messages]


def _from_alpaca(fields: Fields, has_template: bool) -> dict[str, Any]:
    if fields.get("history"):
        raise read.wrong("'history'", fields["history"], "empty. Write such rows as 'messages'")
    instruction = read.string(fields, "instruction")
    given = read.string(fields, "input") if "input" in fields else ""
    prompt: Any
    if has_template:
        question = "\n".join(filter(None, (instruction, given)))
        prompt = [*_opening(fields), {"role": "user", "content": question}]
    else:
        parts = [message["content"] for message in _opening(fields)]
        parts += [f"### Instruction:\n{instruction}", *[f"### Input:\n{given}"] * bool(given)]
        prompt = "\n\n".join([*parts, "### Response:\n"])
    answer = {"completion": read.string(fields, "output")} if "output" in fields else {}
    return {"prompt": prompt, **answer}
