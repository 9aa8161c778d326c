"""Reads a LoraConfig of PEFT as longtune's options."""

import dataclasses
import reprlib
from typing import Any

from longtune.errors import InputError

_OPTIONS = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "use_rslora": "use_rslora",
    "target_modules": "lora_target_modules",
    "target_parameters": "lora_target_parameters",
    "modules_to_save": "lora_modules_to_save",
    "trainable_token_indices": "trainable_token_indices",
    "ensure_weight_tying": "ensure_weight_tying",
}
# PEFT fills these in by itself, and they change nothing that is trained.
_RECORDS = ("peft_type", "peft_version", "base_model_name_or_path", "revision", "auto_mapping")


def options_of(config: Any, command: str) -> dict[str, Any]:
    """Refuses every other field that is not at its default, also one of a later PEFT."""
    if not dataclasses.is_dataclass(config) or getattr(config, "peft_type", None) != "LORA":
        raise InputError(f"peft_config is a {type(config).__name__}. Give a peft.LoraConfig.")
    options: dict[str, Any] = {"use_peft": True}
    refused = []
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name in _OPTIONS:
            if value is not None and value != set():
                options[_OPTIONS[field.name]] = value
        elif not _changes_nothing(field, value, command):
            refused.append(f"{field.name}={reprlib.repr(value)}")
    if refused:
        raise InputError(
            f"peft_config has {', '.join(refused)}, which longtune does not support. It takes "
            f"{', '.join(_OPTIONS)}."
        )
    return options


def _changes_nothing(field: dataclasses.Field[Any], value: Any, command: str) -> bool:
    if field.name == "task_type":
        return value in (None, "FEATURE_EXTRACTION" if command == "embed" else "CAUSAL_LM")
    factory = field.default_factory
    default = field.default if factory is dataclasses.MISSING else factory()
    return field.name in _RECORDS or value == default or (value is None and default == {})
