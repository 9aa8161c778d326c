"""The jobs that are compared, and longtune's turn at one."""

import os
import resource
import statistics
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import workload
from workload import Model

# The tokens of each chat row's prompt, and of its two answers.
CHAT_LENGTHS = [
    (24, 40, 31),
    (310, 96, 120),
    (57, 150, 64),
    (120, 22, 35),
    (35, 260, 190),
    (190, 61, 48),
    (72, 15, 80),
    (48, 110, 27),
]


@dataclass(frozen=True)
class Case:
    title: str
    length: int | None = None  # of its one sample; without it, the chat rows
    command: str = "sft"
    lora: bool = True
    peer_checkpoints: bool = False
    ranks: int = 1
    large_vocabulary: bool = False  # Peers that make their logits in chunks are tried too.

    def rows(self, model: Model) -> list[dict[str, list[int]]]:
        if self.length:
            return [{"prompt": [], "chosen": model.sample(self.length)}]
        keys = ("prompt", "chosen", "rejected") if self.command == "dpo" else ("prompt", "chosen")
        return [
            {key: model.sample(size) for key, size in zip(keys, sizes, strict=False)}
            for sizes in CHAT_LENGTHS
        ]

    def samples(self, model: Model) -> list[dict[str, list[int]]]:
        """Each prompt with each of its answers."""
        return [
            {
                "input_ids": row["prompt"] + row[key],
                "labels": [-100] * len(row["prompt"]) + row[key],
            }
            for row in self.rows(model)
            for key in ("chosen", "rejected")
            if key in row
        ]

    def tokens(self, model: Model) -> int:
        return sum(len(sample["input_ids"]) for sample in self.samples(model))

    def operations(self, model: Model) -> float:
        """That a step needs, with nothing computed twice."""
        shape = model.shape
        hidden, layers = shape["hidden_size"], shape["num_hidden_layers"]
        head = shape.get("head_dim", hidden // shape["num_attention_heads"])
        queries, keys = head * shape["num_attention_heads"], head * shape["num_key_value_heads"]
        mlps = 3 * shape["intermediate_size"] * shape.get("num_experts_per_tok", 1)
        router = shape.get("num_local_experts", 0)
        attending = layers // shape.get("full_attention_interval", 1)
        a_token = hidden * (attending * (2 * queries + 2 * keys) + layers * (mlps + router))
        states = 0
        if attending < layers:  # The others have a delta rule, and attention has gates.
            values = shape["linear_num_value_heads"] * shape["linear_value_head_dim"]
            delta_keys = shape["linear_num_key_heads"] * shape["linear_key_head_dim"]
            a_token += hidden * (
                attending * queries + (layers - attending) * (2 * delta_keys + 3 * values)
            )
            states = (layers - attending) * shape["linear_key_head_dim"] * values
        full_layers = attending // shape.get("sliding_window_pattern", 1)
        total = 0.0
        for sample in self.samples(model):
            length, trained = len(sample["labels"]), sum(label >= 0 for label in sample["labels"])
            products = length * a_token + trained * hidden * shape["vocab_size"]
            unseen = max(length - shape.get("sliding_window", length), 0)
            pairs = (attending * length**2 - (attending - full_layers) * unseen**2) / 2
            total += 2 * (2 if self.lora else 3) * products + 12 * queries * pairs
            total += 18 * length * states  # A token reads a state twice, and writes it once.
        return total

    def experts_implementations(self, model: Model) -> list[str | None]:
        """Those of Transformers that can run. batched_mm copies an expert for each choice."""
        shape = model.shape
        if "num_local_experts" not in shape:
            return [None]
        expert_bytes = 3 * shape["hidden_size"] * shape["intermediate_size"] * 4
        choices = self.tokens(model) * shape["num_experts_per_tok"] * shape["num_hidden_layers"]
        ram_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        copies_fit = choices * expert_bytes < ram_bytes / 2
        return ["grouped_mm", "eager", *(["batched_mm"] if copies_fit else [])]


AGAINST_PEERS = {
    "lora": Case("LoRA, 2,048 tokens", 2048),
    "full": Case("Full, 2,048 tokens", 2048, lora=False),
    "long": Case("LoRA, 8,192 tokens, in half the peer's memory", 8192, peer_checkpoints=True),
    "chat": Case("Chat rows, batch 8"),
    "dpo": Case("DPO on chat rows, batch 8", command="dpo"),
}


@dataclass(frozen=True)
class Turn:
    seconds: float  # of a step
    peak_bytes: int

    @classmethod
    def of(cls, step_seconds: list[float]) -> "Turn":
        """The first step is a warm-up. The peak is of this process, or of its largest child."""
        peaks = (
            resource.getrusage(who).ru_maxrss
            for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )
        return cls(statistics.median(step_seconds[1:]), max(peaks) * workload.KIB)


def fits(model: Model, case: Case, **options: Any) -> bool:
    import longtune

    settings = workload.longtune_options(model, 1) | options
    return bool(longtune.plan(max_length=case.length, use_peft=case.lora, **settings)["fits"])


def longtunes_turn(model: Model, case: Case, steps: int, **options: Any) -> Turn:
    """For a process of its own, which it silences together with the ranks that it starts."""
    import longtune

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    rows = case.samples(model)
    if case.command == "dpo":
        rows = [{f"{key}_ids": ids for key, ids in row.items()} for row in case.rows(model)]
    with tempfile.TemporaryDirectory() as folder:
        settings = workload.longtune_options(model, 1 + steps) | {"batch_size": len(rows)} | options
        result = getattr(longtune, case.command)(
            dataset=rows, output_dir=folder, use_peft=case.lora, **settings
        )
    return Turn.of([line["seconds"] for line in result["metrics"]])
