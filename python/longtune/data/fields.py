"""Reads the fields of a data row, and refuses those of the wrong type by name."""

import json
import reprlib
from array import array
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from longtune.errors import InputError

Fields = Mapping[str, Any]
# Tokens, at 32 bits each. A list would take nine times as much.
if TYPE_CHECKING:
    Ids = array[int]
else:
    Ids = array


class MissingKeysError(InputError):
    """The row has no format that the command reads. The message lists the keys that would do."""


def non_null(fields: Fields) -> dict[str, Any]:
    """The non-null fields. Each is also found under its lower-case key, if that is unique."""
    found = {key: value for key, value in fields.items() if value is not None}
    lowered: dict[str, list[Any]] = {}
    for key, value in found.items():
        if isinstance(key, str) and not key.islower():
            lowered.setdefault(key.lower(), []).append(value)
    return {key: values[0] for key, values in lowered.items() if len(values) == 1} | found


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def bad_value(name: str, value: Any, wanted: str) -> InputError:
    found = "missing" if value is None else reprlib.repr(value)
    return InputError(f"{name} is {found}, and must be {wanted}.")


def string(fields: Fields, key: str) -> str:
    if not isinstance(value := fields.get(key), str):
        raise bad_value(repr(key), value, "a string")
    return value


def parsed(name: str, value: Any, wanted: str) -> Any:
    """Parses a string as JSON, which is how a table's cell holds a list or an object."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise bad_value(name, value, f"{wanted}, or valid JSON ({error})") from None


def without_numpy(value: Any) -> Any:
    """An array, a tensor or one of their scalars in Python's own types; any other value as is."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_bool(value: Any) -> bool | None:
    """Reads true, false, 1 or 0, as JSON or a table writes it. None for any other value."""
    if isinstance(value, str):
        words = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
        return words.get(value.strip().lower()) if len(value) < 10 else None
    value = without_numpy(value)
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def is_truth_value(value: Any) -> bool:
    """Whether it is a Boolean or a word, and not a number."""
    value = without_numpy(value)
    return isinstance(value, bool) or (isinstance(value, str) and value.strip().isalpha())


def integers(fields: Fields, key: str) -> Ids:
    values = without_numpy(fields.get(key))
    if not isinstance(values, list | tuple):
        raise bad_value(repr(key), values, "a list of integers")
    if "mask" in key:
        values = [int(value) if value in (0, 1) else value for value in values]
    for index, value in enumerate(values):
        if type(value) is not int or not -(2**31) <= value < 2**31:
            raise bad_value(f"{key}[{index}]", value, "an integer of 32 bits")
    if "input_ids" in fields and len(values) != (length := len(fields["input_ids"])):
        raise bad_value(f"the length of {key!r}", len(values), f"that of 'input_ids', {length}")
    return array("i", values)


def shared_length(one: Ids | str, other: Ids | str) -> int:
    """The length of their common prefix."""
    length, step = 0, 1 << 16
    while step:
        part = one[length : length + step]
        if len(part) == step and part == other[length : length + step]:
            length += step
        else:
            step //= 2
    return length
