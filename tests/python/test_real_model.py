"""SmolLM2-135M-Instruct, from the hub, trains on the example chats as it does under TRL."""

import json
import statistics
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl

import runs
import tolerance

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[2] / "examples" / "chat.jsonl"
SHARED_OPTIONS = {
    "max_steps": 20,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": False,
}


def train_with_trl(model, output_dir):
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(
            output_dir=str(output_dir),
            use_cpu=True,
            activation_checkpointing=False,
            train_sampling_strategy="sequential",
            report_to="none",
            disable_tqdm=True,
            **SHARED_OPTIONS,
        ),
        train_dataset=datasets.Dataset.from_list(
            [json.loads(line) for line in EXAMPLE.read_text("utf-8").splitlines()]
        ),
    )
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def test_twenty_steps_follow_trl(tmp_path, out):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0),
    )
    model.save_pretrained(tmp_path / "start")
    losses = runs.sft(
        model_name_or_path=MODEL,
        adapter=tmp_path / "start",
        dataset_name=EXAMPLE,
        output_dir=out,
        shuffle=False,
        threads=None,
        **SHARED_OPTIONS,
    ).logged("loss")

    assert losses == pytest.approx(train_with_trl(model, tmp_path / "trl"), abs=tolerance.TRL_LOSS)
    assert statistics.mean(losses[-3:]) < 0.75 * statistics.mean(losses[:3])
