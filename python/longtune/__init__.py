"""Fine-tunes Hugging Face language models on long samples, in exactly the memory planned."""

from longtune.commands import (
    chat,
    doctor,
    dpo,
    embed,
    encode,
    explain,
    generate,
    merge,
    plan,
    sft,
    spin,
)
from longtune.errors import (
    DoesNotFitError,
    InputError,
    LongtuneError,
    MachineError,
    StoppedError,
)

__all__ = [
    "DoesNotFitError",
    "InputError",
    "LongtuneError",
    "MachineError",
    "StoppedError",
    "chat",
    "doctor",
    "dpo",
    "embed",
    "encode",
    "explain",
    "generate",
    "merge",
    "plan",
    "sft",
    "spin",
]
