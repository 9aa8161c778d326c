"""Reads the YAML and JSON files in which users keep settings."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from longtune import _engine
from longtune.errors import InputError, one_line
from longtune.options.settings import Options

_PART_KEY = "a part, from"  # as in src/options/settings_json.cpp
_FILES_KEY = "from config files"  # as in src/options/overrides.cpp


def read_mapping(path: Path, what: str) -> dict[Any, Any]:
    import yaml

    from longtune.options import bounded_yaml

    load = json.loads if path.suffix.lower() == ".json" else bounded_yaml.load
    try:
        contents = load(path.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {what} {path}: {one_line(error)}") from None
    if not isinstance(contents, dict):
        raise InputError(f"{what.capitalize()} {path} must hold names with their values.")
    return contents


def over_configs(command: str, paths: Iterable[Path], keywords: Options) -> dict[str, Any]:
    """The files' options, the keywords, and a list that lets the engine tell them apart."""
    merged: dict[str, Any] = {}
    for later in [*_read_configs(command, paths, keywords), dict(keywords)]:
        # An option may have several names, and then the last one wins.
        merged = {name: value for name, value in merged.items() if name not in later} | later
    from_files = [name for name in merged if name not in keywords]
    return merged | {_FILES_KEY: from_files} if from_files else merged


def _read_configs(command: str, paths: Iterable[Path], keywords: Options) -> list[dict[str, Any]]:
    """Each file's options. One error lists every refused option, the keywords' included."""
    configs: list[dict[str, Any]] = []
    refusals = []
    for path in paths:
        try:
            options = read_mapping(path, "the config")
        except InputError as error:
            refusals.append(str(error))
            continue
        options = {name: _with_home(value) for name, value in options.items()}
        refusals += _refusals(command, options, str(path))
        configs.append({str(name).replace("-", "_"): value for name, value in options.items()})
    if refusals:
        raise InputError("\n".join(refusals + _refusals(command, keywords)))
    return configs


def _refusals(command: str, options: Options, file: str = "") -> list[str]:
    try:
        text = as_json({**options, _PART_KEY: file.encode(errors="replace").decode()})
    except InputError as error:
        return [f"{file}: {error}" if file else str(error)]
    try:
        _engine.check_options(command, text)
    except InputError as error:
        return [str(error)]
    return []


def _with_home(value: Any) -> Any:
    """Expands a leading ~/, since no shell has expanded a config's paths."""
    return os.path.expanduser(value) if isinstance(value, str) and value[:2] == "~/" else value


def as_json(options: Options) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, set | frozenset):
            return sorted(value)
        return value.tolist() if hasattr(value, "tolist") else str(value).removeprefix("torch.")

    texts = []
    for name, value in options.items():
        try:
            texts.append(json.dumps({name: value}, default=plain, allow_nan=False)[1:-1])
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"--{name} has a value that is not allowed: {error}.") from None
    return "{" + ",".join(texts) + "}"


def stays_inside(path: object) -> bool:
    """Whether a path that a config gives leads to a file within the config's folder."""
    return isinstance(path, str) and not {"", ".", ".."} & set(path.split("/"))
