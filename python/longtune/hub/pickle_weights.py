"""Converts pytorch_model.bin and adapter_model.bin files to safetensors, once, in the cache.

The work is done in a subprocess, so that the trainer's process never loads PyTorch for it.
"""

import contextlib
import fcntl
import hashlib
import json
import subprocess
import sys
from pathlib import Path

from longtune.data.readers.files import refuse_lfs_pointer
from longtune.data.sources import digest
from longtune.errors import BY_EXIT_CODE, InputError, LongtuneError, MachineError
from longtune.options.config_files import read_mapping, stays_inside

_INDEX = "model.safetensors.index.json"


def converted(source: Path, cache: Path) -> Path:
    """`source` is a model's folder, or an adapter's file."""
    files = _files_in(source) if source.is_dir() else [source]
    target = cache / "weights" / _key_of(files)
    try:
        target.mkdir(parents=True, exist_ok=True)
        with (target / ".lock").open("a") as lock:
            with contextlib.suppress(OSError):  # The file system may have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (target / _INDEX).exists():
                return target
            arguments = [sys.executable, "-P", "-m", __name__, str(target), *map(str, files)]
            done = subprocess.run(arguments, capture_output=True, text=True, check=False)
            if _key_of(files) != target.name:
                (target / _INDEX).unlink(missing_ok=True)
                raise InputError(f"{source} changed while it was read. Run again.")
    except OSError as error:
        raise MachineError(
            f"Cannot write {target}: {error.strerror}. Set XDG_CACHE_HOME."
        ) from error
    if done.returncode == 0:
        return target
    cause = done.stdout or f"Converting the weights of {source} ended with {done.returncode}."
    raise BY_EXIT_CODE.get(done.returncode, LongtuneError)(cause.strip())


def _key_of(files: list[Path]) -> str:
    return hashlib.sha256("".join(map(digest, files)).encode()).hexdigest()


def _files_in(folder: Path) -> list[Path]:
    if (lone := folder / "pytorch_model.bin").exists():
        return [lone]
    index = folder / "pytorch_model.bin.index.json"
    names = read_mapping(index, "the index").get("weight_map")
    if not isinstance(names, dict) or not names:
        raise InputError(f"{index} has no weight_map.")
    for name in names.values():
        if not stays_inside(name) or not (folder / name).is_file():
            raise InputError(
                f"{index} lists {name!r}, which is not inside its folder. Download it again."
            )
    return [folder / name for name in sorted(set(names.values()))]


def _convert(file: Path, target: Path) -> list[str]:
    """Returns the names of its tensors."""
    import pickle
    import zipfile

    import safetensors.torch
    import torch

    refuse_lfs_pointer(file)
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(f"{file} holds code beside its weights, and is not opened.") from error
        raise InputError(f"{file} is not a whole PyTorch file. Download it again.") from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise InputError(f"{file} holds something else than named tensors.")
    storages = set()
    for name, tensor in tensors.items():  # Tied weights share theirs, which safetensors forbids.
        is_shared = tensor.untyped_storage().data_ptr() in storages
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[name] = (tensor.clone() if is_shared else tensor).contiguous()
    try:
        safetensors.torch.save_file(tensors, target)
    except (OSError, safetensors.SafetensorError) as error:
        raise MachineError(f"Cannot write {target}: {error}. Set XDG_CACHE_HOME.") from error
    return list(tensors)


def _main(target: Path, files: list[Path]) -> None:
    places: dict[str, str] = {}
    for number, file in enumerate(files):
        shard = f"{number}.safetensors"
        places |= dict.fromkeys(_convert(file, target / shard), shard)
    (target / "index").write_text(json.dumps({"weight_map": places}))
    (target / "index").rename(target / _INDEX)


if __name__ == "__main__":
    try:
        _main(Path(sys.argv[1]), [Path(argument) for argument in sys.argv[2:]])
    except LongtuneError as failure:
        print(failure)
        sys.exit(failure.exit_code)
