"""Measures what further CPU ranks bring: longer samples in one budget, and speed.

`longest` trains a narrow model on the longest sample that fits each number of ranks. `long` trains
it on very long samples. `speed` times one and two ranks of one thread on a few layers of
SmolLM2-135M's shape, and `hybrid` does so once on a Qwen3.5 shape of 0.3B parameters.
"""

import argparse
import functools
import statistics
from dataclasses import replace
from typing import Any

import longtune
import workload
from workload import MIB, Model

NARROW = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2**20,
}
WINDOWED = NARROW | {"model_type": "mistral", "sliding_window": 1024}
RECURRENT = NARROW | {
    "model_type": "qwen3_5_text",
    "layer_types": 2 * ["linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
FEW_LAYERS = workload.SMOLLM2_135M | {"num_hidden_layers": 3, "vocab_size": 2048}
BUDGET: dict[str, Any] = {"device_memory": 16 * MIB, "offload": "none", "threads": 1}
RANKS = (1, 2, 4, 7)
SPEED_LENGTH = 2048
HYBRID_LENGTH = 4096
ROUNDS = 3


def train(model: Model, length: int, steps: int = 1, **options: Any) -> dict[str, Any]:
    step = functools.partial(workload.train_with_longtune, model, length, steps, **options)
    return workload.in_fresh_process(step)


def memory_text(result: dict[str, Any]) -> str:
    def spread(key: str) -> str:
        sizes = [rank[key] / MIB for rank in result["measured"]]
        return f"{min(sizes):,.1f} to {max(sizes):,.1f}"

    plan = result["plan"]
    host = (plan["host"]["arena_bytes"] + plan["host"]["reserve_bytes"]) / plan["devices"]
    arena = plan["device"]["arena_bytes"]
    return (
        f"arena {spread('arena_peak_bytes')} MiB (planned {arena / MIB:,.1f}), "
        f"process {spread('process_peak_bytes')} MiB (planned {(arena + host) / MIB:,.1f})"
    )


def longest() -> None:
    with workload.random_model(NARROW) as model:
        plan = functools.partial(
            longtune.plan, model_name_or_path=model.folder, batch_size=1, device="cpu", **BUDGET
        )
        lengths = {n: plan(max_length=2, devices=n)["longest_length"] for n in RANKS}
        for ranks, length in lengths.items():
            result = train(model, length, devices=ranks, **BUDGET)
            alone = "fits" if plan(max_length=length)["fits"] else "is refused"
            print(
                f"{ranks} ranks: {length:,} tokens, {length / lengths[1]:.2f} times one rank's, "
                f"where it {alone}; {memory_text(result)}"
            )


def long() -> None:
    for mixer, shape, length in (
        ("full attention", NARROW, 65_536),
        ("a sliding window", WINDOWED, 1_000_000),
        ("delta rules", RECURRENT, 1_000_000),
    ):
        with workload.random_model(shape) as model:
            result = train(model, length, devices=4, context_parallel=4)
        [line] = result["metrics"]
        print(
            f"{length:,} tokens on 4 ranks, with {mixer}: "
            f"loss {line['loss']:.3f} in {line['seconds']:.0f} s; {memory_text(result)}"
        )


def tokens_per_second(model: Model, length: int, steps: int, ranks: int, threads: int) -> float:
    """With LoRA. The ranks share one sample."""
    result = train(
        model, length, steps, devices=ranks, context_parallel=ranks, threads=threads, use_peft=True
    )
    return workload.tokens_per_second(length, [line["seconds"] for line in result["metrics"]])


def speed() -> None:
    """Two threads in one rank show what the second core can give at all."""
    ratios = []
    with workload.random_model(FEW_LAYERS) as model:
        for _ in range(ROUNDS):
            one, ranks, threads = (
                tokens_per_second(model, SPEED_LENGTH, 3, *n) for n in ((1, 1), (2, 1), (1, 2))
            )
            ratios.append(ranks / one)
            print(
                f"One rank of one thread: {one:.0f} tokens/s. Two such ranks: {ranks / one:.2f} "
                f"times as fast. One rank of two threads: {threads / one:.2f} times."
            )
    print(f"The median ratio of two ranks to one is {statistics.median(ratios):.2f}.")


def hybrid() -> None:
    with workload.random_model(workload.QWEN_3_5_300M) as model:
        adapted = replace(model, adapts_all_linear=True)
        one, two = (tokens_per_second(adapted, HYBRID_LENGTH, 2, ranks, 1) for ranks in (1, 2))
    print(
        f"One rank of one thread: {one:.1f} tokens/s. Two such ranks: {two:.1f} tokens/s, "
        f"{two / one:.2f} times as fast."
    )


def main() -> None:
    parts = {part.__name__: part for part in (longest, long, speed, hybrid)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
