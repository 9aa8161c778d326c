"""Python's typed settings agree with the engine's option table."""

import dataclasses
import json
import re
import types
import typing

import pytest

import longtune
from longtune import _engine
from longtune.front import Front
from longtune.options.settings import Settings

GROUPS = [
    field.type for field in dataclasses.fields(Settings) if dataclasses.is_dataclass(field.type)
]
FIELDS = [field for group in GROUPS for field in dataclasses.fields(group)]


def test_every_field_is_an_option_and_in_one_group():
    listed = re.findall(r"^\| `(?:--)?([\w.]+)", _engine.options_page(), re.MULTILINE)
    names = [field.name for field in FIELDS]
    assert set(names) <= {name.replace(".", "_") for name in listed}
    assert len(set(names)) == len(names)


def test_every_default_has_the_type_of_its_field(monkeypatch):
    given = {}

    def begin(_, options):
        given.update(json.loads(options))
        raise longtune.StoppedError("Enough.")

    monkeypatch.setattr(Front, "begin", begin)
    with pytest.raises(longtune.StoppedError):
        longtune.merge(adapter="unread", output_dir="unwritten")
    defaults = {name.replace(".", "_"): value for name, value in given.items()}
    for field in FIELDS:
        is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
        kinds = typing.get_args(field.type) if is_union else [field.type]
        allowed = [typing.get_origin(kind) or kind for kind in kinds]
        assert type(defaults[field.name]) in allowed, field.name
