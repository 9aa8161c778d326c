"""`explain` finds the failure and the job in a log, however it was written or damaged."""

import json
import textwrap

import pytest

from shapes import SHAPES, write_config
from trainer_logs import (
    BACKWARD,
    LOSS,
    MIB,
    launch,
    logits,
    out_of_memory,
    ranked,
    traceback,
)


@pytest.mark.parametrize(
    ("line", "devices"),
    [
        ("litgpt finetune --devices 6", 6),
        ("python a.py --devices=3 --num_nodes 2", 6),
        ("python a.py --devices 1,2,3", 3),
        ("python a.py --devices 3,", 1),
        ("python a.py --devices=3, --num_nodes 2", 2),
        ("python a.py --devices '[2, 5]'", 2),
        ("python ['a.py', '--devices', '3', '--fast']", 3),
        ("python a.py fit --trainer.devices 4 --trainer.num_nodes=2", 8),
        ("srun --gres=gpu:4 python a.py", 4),
        ("srun --gres=gpu:a100:4 --nodes 2 python a.py", 8),
        ("srun --gres=gpu:4 python a.py --trainer.devices 2,3,", 2),
        ("srun --gres=tmp:100 python a.py", 1),
        ("srun --gpus-per-node=a100:4 python a.py", 4),
        ("srun --gpus=a100:6 python a.py", 6),
        ("torchrun --nproc-per-node 4 --nnodes=2 a.py", 8),
        ("accelerate launch --num_processes 5 --num_machines 5 a.py", 5),
        ("accelerate launch --gpu_ids 2,5 a.py", 2),
        ("deepspeed --num_gpus=7 a.py", 7),
        ("deepspeed --include localhost:0,1,4 a.py", 3),
        ("mpirun -np 12 python a.py", 12),
        ("srun --gpus-per-node=4 --nodes=3 python a.py", 12),
        ("CUDA_VISIBLE_DEVICES=4,5,6 deepspeed a.py", 3),
        ("CUDA_VISIBLE_DEVICES=4,5,6 torchrun --nproc_per_node 2 a.py", 2),
        ("docker run --gpus all image python a.py", 1),
    ],
)
def test_the_devices_are_read_from_a_command(explain, line, devices):
    assert explain(f"$ {line}\nKilled")["job"]["devices"] == devices


def test_the_last_failed_attempt_counts(explain):
    first = launch(devices=9, more="--use_peft") + "CUDA error: invalid device ordinal\n"
    second = launch() + traceback(out_of_memory(logits()), BACKWARD)
    report = explain(first + second + launch(batch=1))
    assert report == explain(second)


def interleaved(text):
    other = ranked(traceback("Connection closed", ("torch/optim/adamw.py", "step")), 1)
    own = ranked(text, 0).splitlines(keepends=True)
    return "".join(own[:-1]) + other + own[-1]


DAMAGE = {
    "interleaved": interleaved,
    "joined": lambda text: ranked(text, 3).replace("\n", " "),
    "wrapped": lambda text: "\n".join(textwrap.fill(line, 31) for line in text.splitlines()),
    "wrapped in words": lambda text: "\n".join(text[at : at + 7] for at in range(0, len(text), 7)),
    "coloured": lambda text: text.replace(" ", " \x1b[1;31m").replace(".", "\x1b[0m."),
    "a bar": lambda text: text.replace("allocate ", "allocate \r 12%|█▏ | 3/25 [00:07<00:51]", 1),
    "cut short": lambda text: text[: text.index("is free")],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_log_reads_the_same(explain, damage):
    failure = traceback(out_of_memory(logits()), LOSS)
    assert explain(launch() + DAMAGE[damage](failure)) == explain(launch() + failure)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_log_from_windows_reads_the_same(explain, encoding):
    log = launch() + traceback(out_of_memory(logits()), LOSS)
    assert explain(log.replace("\n", "\r\n").encode(encoding)) == explain(log)


@pytest.mark.each_value_once
@pytest.mark.parametrize("filler", ["step 12, rate 1.5\n", "x"])
@pytest.mark.parametrize("shift", [-300, -190, -150, 0])
def test_a_failure_is_found_anywhere_in_a_long_log(explain, filler, shift):
    failure = traceback(out_of_memory(logits()), LOSS)
    noise = filler * MIB
    log = (launch() + noise)[: MIB + 80 + shift] + failure + noise[:MIB]
    assert explain(log) == explain(launch() + failure)


@pytest.mark.parametrize(
    "settings",
    [
        "['python', 'a.py', '--model_name', 'm/Qwen3-8B', '--batch-size', '3', '--max_len=70']",
        "Namespace(model_id='m/Qwen3-8B', micro_batch_size=3, cutoff_len=70, max_length=20)",
        '{"base_model": "m/Qwen3-8B", "micro_batch_size": 3, "sequence_len": 70}',
        "hub/models--m--Qwen3-8B/snapshots\nper_device_train_batch_size=3,\nmax_seq_length: 70",
        "Loading m/Qwen3-8B.\n--batch_size_training 3 --context_length 70",
    ],
)
def test_the_job_is_read_from_the_log(explain, settings):
    job = explain(settings)["job"]
    assert list(job.values())[:3] == ["m/Qwen3-8B", 3, 70]


def test_options_win_over_the_log(explain, tmp_path):
    config = write_config(tmp_path, "deepseek-llm-7b")
    options = {"per_device_train_batch_size": 3, "max_length": 5000, "devices": 7, "use_peft": True}
    log = launch() + traceback(out_of_memory(15000 * 102400 * 4), BACKWARD)
    report = explain(log, model_name_or_path=config, **options)
    assert report["job"] == {"model_name_or_path": str(config), **options}
    assert "(3 samples of 5,000) x 102,400 vocabulary entries" in report["evidence"]


def test_a_model_is_found_in_the_hubs_cache(explain, tmp_path):
    folder = tmp_path / "hub/models--some--model"
    (folder / "snapshots/abc").mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("abc")
    (folder / "snapshots/abc/config.json").write_text(json.dumps(SHAPES["deepseek-llm-7b"]))
    failure = traceback(out_of_memory(12000 * 102400 * 4), LOSS)
    assert explain(launch(model="some/model") + failure)["confidence"] == "certain"
    guessed = explain(launch(model="other/model") + failure)
    assert "if the model is like deepseek-ai/deepseek-llm-7b" in guessed["evidence"]
    assert guessed["plan"] is None


def test_a_family_that_cannot_be_trained_is_still_explained(explain, write):
    config = SHAPES["Llama-2-7B"] | {"model_type": "bloom", "vocab_size": 250000}
    log = launch() + traceback(out_of_memory(12000 * 250000 * 4), BACKWARD)
    report = explain(log, model_name_or_path=write(json.dumps(config), "shape"))
    assert (report["cause"], report["plan"]) == ("logits", None)
    assert "bloom" in report["no_plan"]
