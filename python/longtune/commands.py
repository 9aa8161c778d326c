"""The commands as Python functions. Their keywords are the command line's options."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longtune import _engine
from longtune.distributed.process_group import own_rank
from longtune.errors import InputError
from longtune.front import Front
from longtune.options.config_files import as_json, read_configs
from longtune.process import streams

if TYPE_CHECKING:
    import numpy

Result = dict[str, Any]
_PROGRAM_KEY = "from the command line"  # as in src/commands/run.cpp


def sft(**options: Any) -> Result:
    """Fine-tunes a model. `dataset` and `eval_dataset` may give the rows in memory.

    Returns what run.json holds, with `output_dir` and the logged `metrics`.
    """
    return run("sft", options)


def dpo(**options: Any) -> Result:
    """Trains on pairs of a chosen and a rejected answer. Otherwise as `sft`."""
    return run("dpo", options)


def spin(**options: Any) -> Result:
    """Trains on `real` and `generated` pairs, or with `iterations` makes them too. As `sft`."""
    return run("spin", options)


def embed(**options: Any) -> Result:
    """Trains a text encoder, on queries with their positives or by masking. Otherwise as `sft`."""
    return run("embed", options)


def encode(texts: Iterable[str] | None = None, **options: Any) -> "numpy.ndarray[Any, Any]":
    """A float32 row for each of the `texts`, or of the data set. `output_file` keeps them too.

    Under torchrun, only the first rank gets the rows.
    """
    import numpy

    if texts is not None:
        field = options.get("dataset_text_field", "text")
        options["dataset"] = [
            {field: text} for text in ([texts] if isinstance(texts, str) else texts)
        ]
    with tempfile.TemporaryDirectory(prefix="longtune-") as folder:
        path = run("encode", {"output_file": Path(folder, "vectors.npy")} | options)["output_file"]
        return numpy.load(path) if own_rank().number == 0 else numpy.empty((0, 0), numpy.float32)


def generate(**options: Any) -> Result:
    """Writes each row to `output_file`, with a completion. Returns the counts and the plan."""
    return run("generate", options)


def chat(**options: Any) -> Result:
    """Talks on standard input and output. Returns the `messages`, and the tokens of the `turns`."""
    return run("chat", options)


def plan(command: str = "sft", **options: Any) -> Result:
    """The plan that the command would run with. Its key `fits` says whether it would start."""
    return run(f"plan {command}", {"json": True, **options})


def merge(**options: Any) -> Result:
    """Folds `adapter` into its model, and saves that in `output_dir`."""
    return run("merge", options)


def doctor(**options: Any) -> Result:
    """What the device is, and in `problems` what keeps it from training."""
    return run("doctor", {"json": True, **options})


def explain(log: str | os.PathLike[str], **options: Any) -> Result:
    """The `cause` of another trainer's failed run, with its `evidence` and `fix`."""
    return run("explain", {"json": True, "log": log, **options})


@streams.tolerating_errors()
def run(command: str, keywords: Mapping[str, Any], *, as_program: bool = False) -> Result:
    options = dict(keywords)
    files = options.pop("config", None) or []
    rows = {}
    for key in ("dataset", "eval_dataset"):
        if key == "dataset" and _is_llama_recipes_name(options.get(key)):
            continue
        if (source := options.pop(key, None)) is not None:
            if options.get(f"{key}_name") is not None:
                raise InputError(f"Give {key} or {key}_name, not both.")
            rows[f"{key}_name"], options[f"{key}_name"] = source, key
    merged: dict[str, Any] = {}
    paths = files if isinstance(files, list | tuple) else [files]
    for later in [*read_configs(command, (Path(str(path)) for path in paths), options), options]:
        # An option may have several names, and then the last one wins.
        merged = {name: value for name, value in merged.items() if name not in later} | later
    if options.get("dataset_name") is not None and "dataset_mixer" not in options:
        merged.pop("dataset_mixer", None)
    if as_program:
        merged[_PROGRAM_KEY] = True
    result, wants_json = run_engine(command, as_json(merged), rows, as_program=as_program)
    if as_program and wants_json:
        streams.print_result(json.dumps(result, indent=2))
    return result


def run_engine(
    command: str, options: str, rows: Mapping[str, Any], *, as_program: bool
) -> tuple[Result, bool]:
    """The result, and whether this process was asked to print it as JSON."""
    with Front(rows, as_program=as_program) as front:
        result = json.loads(_engine.run(command, options, front)) | front.result_additions()
        return result, front.wants_json


def _is_llama_recipes_name(value: Any) -> bool:
    """Whether `dataset` names a built-in data set of llama-recipes, such as custom_dataset."""
    is_named_so = isinstance(value, str) and value.endswith("_dataset")
    return is_named_so and (value == "custom_dataset" or not os.path.exists(value))
