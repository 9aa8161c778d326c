"""The job that the benchmarks share, and a way to measure it in a process of its own."""

import contextlib
import functools
import io
import multiprocessing
import os
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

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
LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
GEMMA_3_270M: dict[str, Any] = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 512,
    "sliding_window_pattern": 6,  # Every sixth layer has no window.
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}
GRANITE_1B_A400M: dict[str, Any] = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
# Twelve of Qwen3.5-0.8B's layers. With its own vocabulary, half the weights would be in the head.
QWEN_3_5_300M: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 32768,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 12,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}
LORA_RANK = 16
LORA_ALPHA = 32
LORA_DROPOUT = 0.05
LORA_TARGETS = ["q_proj", "v_proj"]
EXPERT_TARGETS = ["experts.gate_up_proj", "experts.down_proj"]
LEARNING_RATE = 2e-5

# Keeping freed pages spares PyTorch the page faults of every large tensor.
KEEP_FREED_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}

Result = TypeVar("Result")


@dataclass(frozen=True)
class Model:
    folder: Path
    shape: Mapping[str, Any]
    device: str
    dtype: str
    in_4_bits: bool = False  # NF4, quantized while loading
    adapts_experts: bool = False
    adapts_all_linear: bool = False
    experts_implementation: str | None = None  # in Transformers

    def lora(self) -> dict[str, Any]:
        """In PEFT's words. It allows no dropout beside adapted experts."""
        targets = "all-linear" if self.adapts_all_linear else LORA_TARGETS
        usual = {"r": LORA_RANK, "lora_alpha": LORA_ALPHA, "target_modules": targets}
        if self.adapts_experts:
            return usual | {"lora_dropout": 0.0, "target_parameters": EXPERT_TARGETS}
        return usual | {"lora_dropout": LORA_DROPOUT}

    def sample(self, length: int) -> list[int]:
        return random.Random(0).choices(range(self.shape["vocab_size"]), k=length)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def usable_threads() -> int:
    return len(os.sched_getaffinity(0))


def with_fewer_layers(whole: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """The vocabulary shrinks with the layers, so that both keep their shares of a step."""
    vocabulary = whole["vocab_size"] * layers // whole["num_hidden_layers"]
    return {**whole, "num_hidden_layers": layers, "vocab_size": vocabulary}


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
def random_model(
    shape: Mapping[str, Any] = SMOLLM2_135M, device: str = "cpu", dtype: str = "float32"
) -> Iterator[Model]:
    """Speed and memory do not depend on what a model has learnt."""
    with tempfile.TemporaryDirectory() as folder:
        model = Model(Path(folder), shape, device, dtype)
        in_fresh_process(functools.partial(_write_model, model))
        yield model


def _write_model(model: Model) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(**{"model_type": "llama", **model.shape})
    with torch.device(model.device):
        made = transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype)
    for name, weight in made.named_parameters():
        if name.endswith("dt_bias"):  # A new delta rule forgets at once, which would spare it work.
            weight.data.fill_(-7)
    made.save_pretrained(model.folder)


def tokens_per_second(length: int, step_seconds: list[float]) -> float:
    """The first step is a warm-up, unless it is the only one."""
    return length / statistics.median(step_seconds[1:] or step_seconds)


def longtune_options(model: Model, steps: int) -> dict[str, Any]:
    """For steps of AdamW, with the LoRA above if `use_peft` is given."""
    return {
        "model_name_or_path": model.folder,
        "device": model.device,
        "devices": 1,
        "dtype": model.dtype,
        "load_in_4bit": model.in_4_bits,
        "batch_size": 1,
        "max_steps": steps,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        **{f"lora_{key.removeprefix('lora_')}": value for key, value in model.lora().items()},
        "logging_steps": 1,
        "save_strategy": "no",
    }


def train_with_longtune(model: Model, length: int, steps: int, **options: Any) -> dict[str, Any]:
    """On one sample."""
    import longtune

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        rows = [{"input_ids": model.sample(length)}]
        return longtune.sft(
            dataset=rows, output_dir=folder, **longtune_options(model, steps) | options
        )
