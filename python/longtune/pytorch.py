"""What the engine needs to know of the installed PyTorch."""

import importlib.util
import runpy
import warnings
from pathlib import Path

from longtune import _engine
from longtune.errors import MachineError


def backend_library() -> Path:
    """The path of the PyTorch back end. Also loads LibTorch, which that library links to."""
    import torch

    from longtune._build import TORCH_VERSION

    if torch.__version__.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
        raise MachineError(
            f"longtune was built for PyTorch {TORCH_VERSION}, and {torch.__version__} is "
            "installed. Install longtune again, with pip's --no-build-isolation."
        )
    _load_flash_attention_3()
    return Path(_engine.__file__).with_name("liblongtune_torch.so")


def _load_flash_attention_3() -> None:
    """Importing it registers its operators, which is where the CUDA back end looks for them."""
    module = "flash_attn_interface"
    if importlib.util.find_spec(module) is None:
        return
    try:
        importlib.import_module(module)
    except Exception as error:  # One that was built for another PyTorch fails in many ways.
        warnings.warn(f"FlashAttention-3 is installed, but cannot be used: {error}", stacklevel=1)


def cuda_release() -> str | None:
    """Reads PyTorch's CUDA release from its files, since importing it would take seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda") or ""
