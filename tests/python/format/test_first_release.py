"""Runs that the first release left unfinished go on, also where their rows now give other tokens.

tests/formats/1/stopped has what it wrote for each job of jobs.json, until it was stopped.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import longtune
import ranks
import runs
import tiny
import tolerance
from longtune.tokenization.tokenized_split import SplitSummary

STORED = Path(__file__).parents[2] / "formats" / "1"
JOBS = json.loads((STORED / "stopped" / "jobs.json").read_text())
PAIRS = runs.read_rows(STORED / "stopped" / "pairs.jsonl")
EXAMPLES = runs.read_rows(STORED / "stopped" / "examples.jsonl")
LONGER_PAIRS = [pair | {"prompt_ids": [9] * 20 + pair["prompt_ids"]} for pair in PAIRS]
NOTE = "tokenized some of these rows differently"


@pytest.fixture(autouse=True)
def stopped(tmp_path, monkeypatch):
    shutil.copytree(STORED / "stopped", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / "model", tmp_path / "model", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def mend(monkeypatch):
    """Other rows stand in for the same rows under other rules."""

    def arrange(name, rows):
        tiny.write_rows(Path(name), rows)
        monkeypatch.setattr(SplitSummary, "differs_from_first_release", True)

    return arrange


def go_on(name, **changes):
    options = JOBS[name] | ({} if name == "generate" else {"resume_from_checkpoint": "auto"})
    return runs.Run(getattr(longtune, options.pop("command"))(**options | changes))


def scale_weights(path):
    weights = runs.read_weights(Path(path).parent)
    data = Path(path).read_bytes()
    first = next(iter(weights.values()))
    Path(path).unlink()
    Path(path).write_bytes(data.replace(first.numpy().tobytes(), (2 * first).numpy().tobytes()))


def reference_of(checkpoint):
    return (Path(checkpoint) / "reference.bin").read_bytes()[16:]


@pytest.mark.parametrize("name", ["dpo", "dpo-lora", "reference", "spin"])
def test_training_goes_on_as_an_unbroken_run_does(name, capfd):
    resumed = go_on(name)
    said = capfd.readouterr().out
    assert NOTE not in said
    assert ("had scored 4 pairs" in said) == (name == "reference")
    unbroken = go_on(name, output_dir="unbroken")
    assert resumed.logged("loss") == pytest.approx(
        unbroken.logged("loss"), abs=tolerance.LATER_LOSS
    )


def test_a_run_whose_prompts_were_split_wrongly_goes_on_with_the_right_tokens(capfd):
    rows = runs.read_rows(Path("split-words.jsonl"))
    tiny.write_rows(Path("other.jsonl"), EXAMPLES)
    with pytest.raises(longtune.InputError, match="change of data"):
        go_on("sft", dataset_name="other.jsonl")
    assert go_on("sft").logged("step") == [1, 2, 3, 4]
    said = capfd.readouterr().out
    assert said.count(NOTE) == 1
    assert f"(read {len(rows) - 1} rows)" in said
    tiny.write_rows(Path("split-words.jsonl"), rows[1:])
    with pytest.raises(longtune.InputError, match="change of data"):
        go_on("sft", num_train_epochs=2)


def test_answers_go_on_and_from_then_on_their_model_is_known(capfd):
    path = Path(JOBS["generate"]["output_file"])
    before = path.read_text()
    shutil.copytree("model", "moved")
    with pytest.raises(longtune.InputError, match="--model_name_or_path 'model'"):
        go_on("generate", model_name_or_path="moved")
    with pytest.raises(longtune.InputError, match="--seed 42"):
        go_on("generate", seed=1)
    with pytest.raises(longtune.InputError, match="--sample_by None"):
        go_on("generate", sample_by="line")
    go_on("generate")
    assert "Nothing records the weights" in capfd.readouterr().err
    assert path.read_text().startswith(before)
    assert len(runs.read_rows(path)) == len(EXAMPLES)
    scale_weights("model/model.safetensors")
    with pytest.raises(longtune.InputError, match="change of model weights"):
        go_on("generate")


@pytest.mark.parametrize("name", ["dpo", "dpo-lora", "spin"])
def test_other_weights_are_still_refused(name):
    scale_weights("model/model.safetensors")
    with pytest.raises(longtune.InputError, match="change of model weights"):
        go_on(name)


@pytest.mark.parametrize(("name", "named"), [("dpo", "data"), ("spin", "prompts")])
def test_other_rows_are_still_refused(name, named):
    tiny.write_rows(Path("pairs.jsonl"), PAIRS[1:])
    tiny.write_rows(Path("examples.jsonl"), EXAMPLES[1:])
    with pytest.raises(longtune.InputError, match=f"change of {named}"):
        go_on(name)


@pytest.mark.parametrize(
    ("name", "homes"), [("dpo", "device"), ("dpo-lora", "device"), ("dpo", "disk")]
)
def test_mended_pairs_are_scored_again_by_the_starting_model(name, homes, mend, capfd):
    options = {"layout": {"row_tokens": 100, "tile_tokens": 20, "homes": homes}, "offload_dir": "."}
    mend("pairs.jsonl", LONGER_PAIRS)
    go_on(name, output_dir="fresh", **options)  # This also fills the token cache.
    capfd.readouterr()
    resumed = go_on(name, learning_rate=0, **options)
    assert capfd.readouterr().out.count(NOTE) == 1
    assert reference_of(f"{name}/checkpoint-4") == reference_of("fresh/checkpoint-4")
    assert resumed.logged("step") == [1, 2, 3, 4]
    again = go_on(
        name,
        learning_rate=0,
        resume_from_checkpoint=f"{name}/checkpoint-4",
        max_steps=8,
        output_dir="again",
        **options,
    )
    assert resumed.logged("loss")[2:] == again.logged("loss")[2:]  # The same rows and weights.
    tolerance.assert_same_bits(resumed.weights, runs.read_weights(Path(name, "checkpoint-2")))

    go_on(name, max_steps=5, **options)
    assert NOTE not in capfd.readouterr().out
    mend("pairs.jsonl", PAIRS)
    with pytest.raises(longtune.InputError, match="change of data"):
        go_on(name, max_steps=6, **options)


def test_only_the_first_adapter_and_model_may_score_them(mend):
    mend("pairs.jsonl", LONGER_PAIRS)
    scale_weights("adapter/adapter_model.safetensors")
    with pytest.raises(longtune.InputError, match="same model and --adapter as at first"):
        go_on("dpo-lora")
    Path("model/model.safetensors").unlink()
    with pytest.raises(longtune.InputError, match=r"must score them again.*has no weights"):
        go_on("dpo")


def test_a_stop_while_they_are_scored_saves_nothing_of_the_starting_model(mend, stop_after):
    mend("pairs.jsonl", LONGER_PAIRS)
    stop_after(2)
    with pytest.raises(longtune.StoppedError, match="scored again"):
        go_on("dpo", resume_from_checkpoint="dpo/checkpoint-2", output_dir="elsewhere")
    assert not Path("elsewhere").exists()


@pytest.mark.parametrize(("rows", "steps"), [(5, [1, 2, 3]), (2, [1, 2])])
def test_with_fewer_rows_the_steps_go_on_or_the_run_is_over(rows, steps, mend, capfd):
    mend("pairs.jsonl", PAIRS[:rows])
    run = go_on("dpo")
    said = capfd.readouterr().out
    assert f"had 8 rows and now has {rows} rows" in said
    assert ("ends at the checkpoint" in said) == (rows == 2)
    assert run.logged("step") == steps
    assert run.weights


def test_mending_excuses_no_new_evaluation_data(mend):
    mend("pairs.jsonl", LONGER_PAIRS)
    with pytest.raises(longtune.InputError, match="change of evaluation data"):
        go_on("dpo", eval_dataset_name="pairs.jsonl")


def test_self_play_keeps_the_pairs_that_it_has_trained_on(mend, capfd):
    first, second = (Path(f"spin/iteration-{t}/data/train.jsonl") for t in (0, 1))
    trained_on, begun = first.read_text(), runs.read_rows(second)
    rows = [EXAMPLES[0], *EXAMPLES[2:]]
    mend("examples.jsonl", rows)
    go_on("spin")
    assert capfd.readouterr().out.count(NOTE) == 1
    assert first.read_text() == trained_on
    assert runs.read_rows(second)[0] == begun[0]
    assert [pair["prompt"] for pair in runs.read_rows(second)] == [row["prompt"] for row in rows]

    assert set(go_on("spin", iterations=3).logged("iteration")) == {0, 1, 2}
    assert NOTE not in capfd.readouterr().out
    mend("examples.jsonl", EXAMPLES)
    with pytest.raises(longtune.InputError, match="change of prompts"):
        go_on("spin", iterations=3)


@pytest.mark.slow
def test_ranks_learn_from_the_leader_that_rows_were_mended(mend, tmp_path):
    mend("pairs.jsonl", LONGER_PAIRS)
    tiny.write_rows(Path("examples.jsonl"), EXAMPLES[1:])
    jobs = [JOBS[name] | {"resume_from_checkpoint": True} for name in ("dpo", "spin")]
    script = tmp_path / "mended.py"
    script.write_text(
        "import sys\n"
        "from longtune.commands import run\n"
        "from longtune.tokenization.tokenized_split import SplitSummary\n"
        "SplitSummary.differs_from_first_release = True\n"
        f"job = {jobs!r}[int(sys.argv[1])]\n"
        "run(job.pop('command'), job)\n"
    )
    for index in range(len(jobs)):
        words = [*ranks.torchrun(2), script, str(index)]
        assert subprocess.check_output(words, text=True).count(NOTE) == 1
    alone = go_on("dpo", resume_from_checkpoint="dpo/checkpoint-2", output_dir="alone")
    assert runs.logged(Path("dpo"), "loss")[2:] == pytest.approx(
        alone.logged("loss"), abs=tolerance.LATER_LOSS
    )


def test_mended_samples_are_trained_from_the_checkpoints_step(mend, capfd):
    mend("rows.jsonl", tiny.rows((30, 5, 9, 12, 7, 8), tokens=range(16)))
    job = {"model_name_or_path": "model", "dataset_name": "rows.jsonl", "shuffle": True}
    checkpoint = STORED / "checkpoint-2"
    run = runs.sft(output_dir="out", resume_from_checkpoint=checkpoint, max_steps=4, **job)
    assert capfd.readouterr().out.count(NOTE) == 1
    assert run.logged("step") == [3, 4]
