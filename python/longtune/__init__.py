"""Fine-tunes Hugging Face language models on long samples, in exactly the memory planned."""

from longtune.commands import doctor, merge, plan, sft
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
    "doctor",
    "merge",
    "plan",
    "sft",
]
