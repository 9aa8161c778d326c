"""Recognizes images, audio and video in a row. longtune reads text alone, and refuses them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from longtune.data.fields import Fields, is_blank
from longtune.errors import InputError

# Of a column, of a message's key, and of a content part's type.
_NAME = re.compile(
    r"(input_)?(image|audio|video)(s|_urls?|_paths?)?|pixel_values|input_features", re.IGNORECASE
)
_FILE = re.compile(
    r"\Adata:(image|audio|video)/"
    r"|\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4|mov|avi|mkv|webm)(\?|\Z)",
    re.IGNORECASE,
)
_DECODERS = ("PIL", "torchcodec", "datasets")  # the packages of decoded images, sounds and videos


def refusal(what: str, remedy: str = "") -> InputError:
    return InputError(
        f"{what} holds an image, audio or video, and longtune reads text alone. "
        f"Remove such rows{remedy}."
    )


def is_media_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def refuse_in(fields: Fields, place: str) -> None:
    """`fields` are those of a message, or of a part of its content."""
    if is_media_name(kind := fields.get("type")):
        raise refusal(f"{place}, of the type {kind!r},")
    for key, value in fields.items():
        is_a_label = "role" in fields and isinstance(value, str | int | float)
        if is_media_name(key) and (is_surely_media(value) if is_a_label else _items(value)):
            raise refusal(f"{place}.{key}")


def may_be_media(name: object, value: Any) -> bool:
    """By the column's name, or because the value is a feature of `datasets` such as an Image."""
    if is_media_name(name):
        return bool(_items(value))
    return _is_feature(value[0] if isinstance(value, list | tuple) and value else value)


def is_surely_media(value: Any) -> bool:
    """A column named 'image' may as well hold a number, or the name of a container."""
    return any(map(_is_media, _items(value)))


def _is_media(item: Any) -> bool:
    if isinstance(item, str):
        return bool(_FILE.search(item))
    if isinstance(item, Mapping):
        return _is_feature(item) or is_surely_media(list(item.values()))
    return not isinstance(item, int | float)


def _items(value: Any) -> list[Any]:
    """What a cell holds, without the ways in which a table says that it has nothing."""
    if isinstance(value, Mapping):
        return [value] if any(map(_items, value.values())) else []
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if not _is_nothing(item)]


def _is_nothing(item: Any) -> bool:
    if isinstance(item, str):
        return item.strip() in ("", "[]", "null")
    return is_blank(item) or item is False or (isinstance(item, float) and math.isnan(item))


def _is_feature(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return type(value).__module__.partition(".")[0] in _DECODERS
    if value.keys() <= {"bytes", "path"}:
        return isinstance(value.get("bytes"), bytes) or bool(_FILE.search(str(value.get("path"))))
    return {"array", "sampling_rate"} <= value.keys()
