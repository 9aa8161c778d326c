"""The job that the benchmarks share, and a way to measure it in a process of its own."""

import contextlib
import functools
import io
import multiprocessing
import os
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

KIB = 1024
MIB = 1024 * KIB

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
LORA_RANK = 16
LORA_ALPHA = 32
LORA_DROPOUT = 0.05
LORA_TARGETS = ["q_proj", "v_proj"]
LEARNING_RATE = 2e-5

Result = TypeVar("Result")


def usable_threads() -> int:
    return len(os.sched_getaffinity(0))


def in_fresh_process(
    function: Callable[[], Result], environment: Mapping[str, str] | None = None
) -> Result:
    """A child may inherit its parent's peak memory, so the parent must never import PyTorch."""
    with (
        mock.patch.dict(os.environ, environment or {}),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function).result()


@contextlib.contextmanager
def random_model() -> Iterator[Path]:
    """A folder with SmolLM2-135M's shape in float32. Speed and memory do not depend on values."""
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(functools.partial(_write_model, folder))
        yield Path(folder)


def _write_model(folder: str) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2_135M)).save_pretrained(folder)


def sample(length: int) -> list[int]:
    return random.Random(0).choices(range(SMOLLM2_135M["vocab_size"]), k=length)


def train_with_longtune(model: Path, length: int, steps: int, **options: Any) -> dict[str, Any]:
    """Steps of AdamW on one sample in float32, with the LoRA above if `use_peft` is given."""
    import longtune

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return longtune.sft(
            model_name_or_path=model,
            dataset=[{"input_ids": sample(length)}],
            output_dir=folder,
            device="cpu",
            dtype="float32",
            batch_size=1,
            max_steps=steps,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            lora_r=LORA_RANK,
            lora_alpha=LORA_ALPHA,
            lora_dropout=LORA_DROPOUT,
            lora_target_modules=LORA_TARGETS,
            logging_steps=1,
            save_strategy="no",
            **options,
        )
