"""Trains from the disk, in budgets far below what the job holds.

`model` fully trains a model that is several times its budgets, and again in memory. `length` trains
SmolLM2-135M-Instruct with LoRA inside 128 MiB at two lengths. The files go where TMPDIR says.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import workload
from longtune.hub import downloads
from workload import KIB, MIB, Model

LARGE = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 8,
    "max_position_embeddings": 1024,
}
BUDGETS = {"device_memory": 80 * MIB, "host_memory": 320 * MIB}
LENGTHS = (1024, 16384)


def train(model: Model, length: int, steps: int, **options: Any) -> dict[str, Any]:
    step = functools.partial(workload.train_with_longtune, model, length, steps, **options)
    result = workload.in_fresh_process(step)
    plan, [measured] = result["plan"], result["measured"]
    print(
        f"{length:,} tokens with {plan['layout']}: "
        f"device {measured['arena_peak_bytes'] / MIB:,.1f} MiB, "
        f"process {measured['process_peak_bytes'] / MIB:,.1f} MiB, disk "
        f"{plan['disk']['bytes'] / MIB:,.0f} MiB, losses {[m['loss'] for m in result['metrics']]}"
    )
    return result


def model() -> None:
    with workload.random_model(LARGE) as large:
        plan = train(large, 64, 2, offload="disk", **BUDGETS)["plan"]
        sizes = {key: plan["layout"][key] for key in ("tile_tokens", "row_tokens")}
        train(large, 64, 2, offload="none", layout=sizes)
    state = sum(
        plan[place]["parts"][part]
        for place in ("device", "host", "disk")
        for part in ("weights", "optimizer")
    )
    print(
        f"Weights and optimizer state are {state / MIB:,.0f} MiB, "
        f"{state / sum(BUDGETS.values()):.1f} times the two budgets."
    )


def length() -> None:
    download = functools.partial(
        downloads.Hub().download, "HuggingFaceTB/SmolLM2-135M-Instruct", "", "", "model"
    )
    folder: Path = workload.in_fresh_process(download)
    real = Model(folder, workload.SMOLLM2_135M, "cpu", "float32")
    layout = {"homes": "disk", "keep": "attention", "tile_tokens": 128, "query_tiles": 8}
    runs = [
        train(real, n, 1, use_peft=True, device_memory=128 * MIB, layout=layout) for n in LENGTHS
    ]
    short, long = (run["measured"][0]["process_peak_bytes"] for run in runs)
    print(f"Each further token takes {(long - short) / (LENGTHS[1] - LENGTHS[0]) / KIB:.2f} KiB.")


def main() -> None:
    parts = {part.__name__: part for part in (model, length)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
