"""Reads the YAML and JSON files in which users keep settings."""

import json
from pathlib import Path
from typing import Any

from longtune.errors import InputError


def read_mapping(path: Path, what: str) -> dict[Any, Any]:
    import yaml

    try:
        text = path.read_bytes()
        contents = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {what} {path}: {' '.join(str(error).split())}") from None
    if not isinstance(contents, dict):
        raise InputError(f"{what.capitalize()} {path} must hold names with their values.")
    return contents
