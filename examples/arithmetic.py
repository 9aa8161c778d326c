"""Teaches SmolLM2 to answer sums, by GRPO, and measures that on sums it has not seen."""

import itertools
import random
import re
from typing import Any

import longtune

HELD_OUT = 64


def is_right(completions: list[list[dict[str, str]]], answer: list[int], **_: Any) -> list[float]:
    """1 if the last number in the reply is the answer."""
    numbers = (re.findall(r"\d+", reply["content"]) for [reply] in completions)
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


def question(a: int, b: int) -> dict[str, Any]:
    turns = {"system": "You add numbers.", "user": f"What is {a} plus {b}?"}
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    return {"prompt": messages, "answer": a + b}


# Each pair comes in one order only, so no held-out sum is a trained one turned round.
rows = [question(b, a) for a, b in itertools.combinations(range(1, 30), 2)]
random.Random(0).shuffle(rows)

with longtune.Trainer(
    "grpo",
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    train_dataset=rows[HELD_OUT:],
    eval_dataset=rows[:HELD_OUT],
    reward_funcs=[is_right],
    use_peft=True,
    lora_target_modules="all-linear",
    learning_rate=3e-4,
    batch_size=32,
    num_generations_eval=4,
    max_completion_length=16,
    max_steps=30,
    logging_steps=5,
    output_dir="out",
    overwrite_output_dir=True,
) as trainer:
    before = trainer.evaluate()["eval_reward"]
    for _ in trainer:
        pass
    after = trainer.evaluate()["eval_reward"]

print(f"Right answers to {HELD_OUT} new sums: {before:.0%} before, and {after:.0%} after.")
