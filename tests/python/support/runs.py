"""Runs longtune as a user does, and reads what it leaves behind."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch

import longtune

DOCS = Path(__file__).parents[3] / "docs"
PROGRAM = [sys.executable, "-m", "longtune"]
DEFAULTS = {"threads": 1, "shuffle": False, "logging_steps": 1, "save_strategy": "no"}


@dataclass
class Run:
    result: dict

    @property
    def folder(self):
        return Path(self.result["output_dir"])

    @property
    def weights(self):
        return read_weights(self.folder)

    def logged(self, key):
        return logged(self.folder, key)


def sft(**options):
    return train("sft", **options)


def train(command, **options):
    return Run(getattr(longtune, command)(**DEFAULTS | options))


def example_in(page, text):
    """The Python block of a page of the docs that holds the text."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return next(block for block in blocks if text in block)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def completions(path):
    return [row.get("completion_ids", row["completion"]) for row in read_rows(path)]


def read_weights(folder):
    files = [*folder.glob("model*.safetensors"), *folder.glob("adapter_model.safetensors")]
    assert files, f"{folder} holds no weights"
    return {name: w for file in files for name, w in safetensors.torch.load_file(file).items()}


def logged(folder, key):
    """The values of `key` in metrics.jsonl, in order."""
    return [line[key] for line in read_rows(folder / "metrics.jsonl") if key in line]


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint*"))


def changes(before, after):
    return {name: after[name].detach().double() - before[name].double() for name in after}


def words(**options):
    """The options as a command line."""
    return [
        f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
        for name, value in options.items()
    ]


def assert_peak_is_the_plan(run):
    plan, [measured] = run.result["plan"], run.result["measured"]
    assert measured["arena_peak_bytes"] == plan["device"]["arena_bytes"]
    assert measured["host_arena_peak_bytes"] == plan["host"]["arena_bytes"]
