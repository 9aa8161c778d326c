"""Downloads models and adapters from the Hugging Face hub."""

import errno
import sys
from pathlib import Path

from longtune.errors import InputError, MachineError, one_line
from longtune.tokenizer import FILE_ENDINGS

_DESCRIPTION = [f"*{ending}" for ending in FILE_ENDINGS]  # The configs end so too.
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]
_OTHER_FORMATS = ["original/*", "onnx/*", "runs/*", "checkpoint-*/*"]


def download(name: str, revision: str, with_weights: bool, *, shows_progress: bool) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError, HFValidationError
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    # Only weights take long enough for a bar, and a log file wants none.
    wants_bar = shows_progress and with_weights and sys.stderr.isatty()
    (enable_progress_bars if wants_bar else disable_progress_bars)()

    def fetch(patterns: list[str]) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=patterns,
                ignore_patterns=_OTHER_FORMATS,
            )
        )

    try:
        folder = fetch(_DESCRIPTION + _WEIGHTS * with_weights)
        lacks_weights = with_weights and not any(folder.glob("*.safetensors"))
        return fetch(["pytorch_model*.bin"]) if lacks_weights else folder
    except GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its licence on its page at the hub, and log in with "
            "`hf auth login` or set HF_TOKEN."
        ) from None
    except HFValidationError:
        raise InputError(f"There is no folder {name!r} (seen from {Path.cwd()}).") from None
    except Exception as error:  # The client raises its HTTP library's errors too.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise MachineError(f"No room to download {name}. Set HF_HOME elsewhere.") from error
        raise InputError(
            f"{name!r} is no folder, and the hub did not give it: {one_line(error)}"
        ) from error
