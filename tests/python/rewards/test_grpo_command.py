"""`longtune grpo` from its data and reward functions to its log of completions."""

import json
import subprocess
import sys

import datasets
import pytest

import runs
import tiny

REWARDS = """
import json, os

def length(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
    log_extra("columns", [dict(zip(columns, row)) for row in zip(*columns.values())])
    log_extra("text", ["\\x1b[2J"] * len(prompts))
    log_metric("finished", trainer_state.global_step)
    if os.environ.get("FAIL_AT") == f"{trainer_state.global_step} {prompts[0][0]}":
        return [float("nan")] * len(prompts)
    return [ids[0] / 100 for ids in completion_ids]

def uses_pytorch(completions, **_):
    import transformers
    return [float(transformers.is_torch_available())] * len(completions)
"""
ROWS = [{"prompt": f"Q{n}", "answer": f"0{n}", "tests": {"a": n, "b": None}} for n in range(8)]
HELD_OUT = [{"prompt": "E", "answer": "e"}]


@pytest.fixture
def words(model, out, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    return runs.words(
        model_name_or_path=model,
        dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", ROWS),
        reward_funcs="my_rewards.length",
        output_dir=out,
        batch_size=4,
        num_generations=2,
        max_completion_length=3,
        max_steps=2,
        logging_steps=1,
        log_completions=True,
        threads=1,
    )


@pytest.fixture
def grpo(command, words):
    return lambda *more: command("grpo", *words, *more)


def logged(out):
    return runs.read_rows(out / "completions.jsonl")


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_each_completion_is_scored_with_its_own_row_and_logged(grpo, out, tmp_path, kind):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    outcome = grpo(f"--dataset_name=rows.{kind}", "--do_eval", "--num_completions_to_print=1")
    assert outcome.code == 0, outcome.err
    lines = logged(out)
    rounds = [(1, False)] * 4 + [(2, False)] * 4 + [(2, True)] * 2
    assert [(line["step"], line["evaluation"]) for line in lines] == rounds
    for line in lines:
        assert {"prompt": line["prompt"], **line["extras"]["columns"]} in ROWS
    assert len({line["prompt"] for line in lines}) == 5
    assert runs.logged(out, "finished") == [0, 1]
    assert outcome.out.count("Completion (length ") == 3
    assert "\x1b" not in outcome.out


@pytest.mark.parametrize("place", ["2 Q", pytest.param("2 E", marks=pytest.mark.slow)])
def test_after_a_failure_and_a_resume_each_round_is_logged_once(
    grpo, out, tmp_path, monkeypatch, place
):
    held_out = tiny.write_rows(tmp_path / "test.jsonl", HELD_OUT)
    more = f"--eval_dataset_name={held_out}", "--eval_steps=1", "--max_steps=3"
    assert grpo(*more).code == 0
    whole = logged(out)

    monkeypatch.setenv("FAIL_AT", place)
    failed = grpo(*more, "--overwrite_output_dir")
    failed.assert_refused("length returned nan", ".jsonl, line ", "Step 2 is saved", code=1)
    with (out / "completions.jsonl").open("a") as file:  # as a kill would leave it
        file.write(f'{json.dumps(whole[len(logged(out))])}\n{{"step": 3, "eval')

    monkeypatch.delenv("FAIL_AT")
    assert grpo(*more, "--resume_from_checkpoint=true").code == 0
    assert logged(out) == whole


def test_overwriting_removes_the_log_and_spares_a_file_of_the_users(grpo, out):
    assert grpo().code == 0
    assert grpo("--overwrite_output_dir", "--log_completions=false").code == 0
    assert not (out / "completions.jsonl").exists()
    tiny.write_rows(out / "completions.jsonl", ROWS)
    assert grpo("--overwrite_output_dir", "--log_completions=false").code == 0
    assert logged(out) == ROWS


def test_the_preview_shows_prompts(grpo, tmp_path):
    tiny.write_rows(tmp_path / "chats.jsonl", [{"prompt": tiny.conversation("Hi")}])
    shown = grpo("--preview", "--dataset_name=chats.jsonl").out
    assert "A prompt of 20 tokens, which the model completes:\n[user]Hi</s>[assistant]" in shown
    assert "⟦" not in shown


def test_a_missing_module_is_refused_before_anything_is_written(grpo, out):
    grpo("--reward_funcs=absent.length").assert_refused("no module 'absent'")
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_the_program_finds_a_module_and_hides_no_pytorch_from_it(words, out, tmp_path, devices):
    more = ["--reward_funcs=my_rewards.uses_pytorch", f"--devices={devices}"]
    program = [sys.executable, "-P", "-m", "longtune", "grpo", *words, *more]
    subprocess.run(program, cwd=tmp_path, check=True)
    assert [line["rewards"] for line in logged(out)] == [{"uses_pytorch": 1}] * 8
