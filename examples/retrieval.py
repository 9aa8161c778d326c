"""Teaches SmolLM2 to find a question's answer, and measures that on questions it has not seen."""

import json
import random
from pathlib import Path

import numpy

import longtune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 40


def accuracy(rows: list[dict[str, str]], **model: str) -> float:
    queries, answers = (
        longtune.encode([row[key] for row in rows], **model) for key in ("query", "positive")
    )
    scores = queries @ (answers / numpy.linalg.norm(answers, axis=1, keepdims=True)).T
    return float(numpy.mean(scores.argmax(axis=1) == numpy.arange(len(rows))))


lines = Path(__file__).with_name("chat.jsonl").read_text("utf-8").splitlines()
chats = [
    [turn for turn in json.loads(line)["messages"] if turn["role"] != "system"] for line in lines
]
pairs = [{"query": chat[0]["content"], "positive": chat[1]["content"]} for chat in chats]
random.Random(0).shuffle(pairs)
test, train = pairs[:HELD_OUT], pairs[HELD_OUT:]

before = accuracy(test, model_name_or_path=MODEL)
longtune.embed(
    model_name_or_path=MODEL,
    dataset=train,
    eval_dataset=test,
    lora_r=16,
    batch_size=24,
    learning_rate=5e-4,
    output_dir="encoder",
    overwrite_output_dir=True,
)
print(f"Held-out accuracy: {before:.3f} before, {accuracy(test, adapter='encoder'):.3f} after.")
