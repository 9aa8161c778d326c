"""Full disks, damage, overflow and signals lose no finished work, and what was stored opens."""

import json
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import safetensors.torch

import longtune
import runs
import tiny
import tolerance
from longtune.front import Front
from ranks import torchrun, wait_until

FORMATS = sorted((Path(__file__).parents[2] / "formats").iterdir())
SAVING = {"batch_size": 2, "max_steps": 6, "save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_found_and_the_one_before_is_offered(train, out, capfd, name):
    unbroken = train(output_dir=out, **SAVING).weights
    path = out / "checkpoint-6" / name
    whole = path.read_bytes()
    at = whole.index(b'"step": 6') + 8 if name.endswith("json") else len(whole) // 2
    path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    with pytest.raises(longtune.InputError, match=f"{name} does not match.*checkpoint-4"):
        train(output_dir=out, resume_from_checkpoint=True, **SAVING)
    resumed = train(output_dir=out, resume_from_checkpoint="auto", **SAVING)
    assert "checkpoint-6 is damaged" in capfd.readouterr().err
    assert resumed.logged("step") == [1, 2, 3, 4, 5, 6]
    tolerance.assert_same_bits(resumed.weights, unbroken)


@pytest.fixture
def fill_the_disk(monkeypatch):
    """From a step on, no file can grow past so many bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def arrange(step, size):
        def progress(_, now, *__):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]) if now == step else before)

        monkeypatch.setattr(Front, "progress", progress)
        monkeypatch.setattr(Front, "say", lambda *_: None)

    yield arrange
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_keeps_the_checkpoint_before(train, out, fill_the_disk):
    fill_the_disk(4, 300_000)
    with pytest.raises(longtune.MachineError, match=r"Cannot write.*checkpoint-2 is kept"):
        train(output_dir=out, save_total_limit=1, **SAVING)
    assert runs.checkpoints(out) == [2]
    assert not list(out.glob(".partial-*"))


def test_a_log_that_cannot_be_written_does_not_end_the_run(train, fill_the_disk, monkeypatch):
    warnings = []
    monkeypatch.setattr(Front, "warn", lambda _, text: warnings.append(text))
    fill_the_disk(2, 0)
    assert [line["step"] for line in train(max_steps=3).result["metrics"]] == [1, 2, 3]
    assert ["Training goes on" in text for text in warnings] == [True]


def test_a_loss_that_is_not_finite_names_its_step_and_rows(train, own_model, out):
    weights = runs.read_weights(own_model)
    weights["model.embed_tokens.weight"][99] = float("nan")
    safetensors.torch.save_file(
        {name: w.clone() for name, w in weights.items()}, out.parent / "new"
    )
    shutil.move(out.parent / "new", own_model / "model.safetensors")
    rows = [tiny.row([1]), *tiny.rows([9] * 5, tokens=range(50)), tiny.row([1, 99, 3])]
    with pytest.raises(longtune.LongtuneError, match=r"Step 3 .* not applied.* rows 6, 7 of"):
        train(model_name_or_path=own_model, dataset=rows, output_dir=out, use_peft=True, **SAVING)
    assert runs.checkpoints(out) == [2]


def test_weights_that_overflow_are_never_saved(train, out):
    with pytest.raises(longtune.LongtuneError, match="no longer finite"):
        train(output_dir=out, learning_rate=1e39, **SAVING | {"save_steps": 1})
    assert runs.checkpoints(out) == []


def test_checkpoints_that_another_run_saved_meanwhile_stay(train, out):
    def rows():
        train(output_dir=out, **SAVING)
        yield from tiny.rows()

    with pytest.raises(longtune.InputError, match="Another run has saved"):
        train(output_dir=out, dataset=rows(), overwrite_output_dir=True)
    assert runs.checkpoints(out) == [2, 4, 6]


def test_auto_starts_beside_a_jobs_log_and_a_signal_in_reading_exits_75(train, out):
    def rows():
        signal.raise_signal(signal.SIGUSR1)
        yield from tiny.rows()

    out.mkdir()
    (out / "slurm-1.out").touch()
    with pytest.raises(longtune.StoppedError):
        train(output_dir=out, dataset=rows(), resume_from_checkpoint="auto")
    assert train(output_dir=out, resume_from_checkpoint="auto").logged("step") == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_torchrun_saves_the_last_step(job, out, number):
    words = [
        "-m",
        "longtune",
        "sft",
        *job,
        "--max_steps=1000000",
        "--save_steps=1000000",
        "--logging_steps=1",
    ]
    with subprocess.Popen(
        [*torchrun(2), *words], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as launcher:
        wait_until((out / "metrics.jsonl").exists, 120)
        launcher.send_signal(number)
        launcher.communicate(timeout=120)
    assert runs.checkpoints(out) == runs.logged(out, "step")[-1:]


def test_a_full_run_cannot_resume_from_another_model(train, own_model, out):
    train(model_name_or_path=own_model, output_dir=out, **SAVING)
    shutil.copy(out / "model.safetensors", own_model)
    with pytest.raises(longtune.InputError, match="model weights"):
        train(model_name_or_path=own_model, output_dir=out, resume_from_checkpoint=True, **SAVING)


@pytest.mark.parametrize("stored", FORMATS, ids=lambda folder: folder.name)
def test_the_checkpoint_and_the_tokens_of_each_format_still_open(
    stored, out, tmp_path, monkeypatch
):
    cache = tmp_path / "longtune" / "tokens"
    cache.mkdir(parents=True)
    shutil.copy(stored / "tokens", cache / "stored")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Front, "rows_key", lambda *_: "stored")
    run = runs.sft(
        model_name_or_path=stored / "model",
        dataset=[],
        output_dir=out,
        resume_from_checkpoint=stored / "checkpoint-2",
        max_steps=4,
        learning_rate=0.01,
        shuffle=True,
    )
    expected = json.loads((stored / "losses.json").read_text())[2:]
    assert run.logged("loss") == pytest.approx(expected, abs=tolerance.LATER_LOSS)
