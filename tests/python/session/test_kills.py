"""A run that is killed at any moment, even in a save, resumes and ends on the same bits."""

import functools
import random

import pytest

import kills
import runs
import sums
import tiny
import tolerance

KILL_POINTS = 50
DRAFT, OLD, RESULT = ".partial-checkpoint-4", ".partial-checkpoint-2-old", ".partial-result"
# For each stage of a save: what the folder then has, and what it lacks.
STAGES = {
    "an empty draft": ([DRAFT], [f"{DRAFT}/*"]),
    "the weights": ([f"{DRAFT}/.partial-model.safetensors"], []),
    "the config and tokenizer": ([f"{DRAFT}/config.json"], [f"{DRAFT}/tokenizer.json"]),
    "the optimizer": ([f"{DRAFT}/.partial-optimizer.safetensors"], []),
    "the checksums": ([f"{DRAFT}/.partial-checkpoint.json"], []),
    "a whole draft": ([f"{DRAFT}/checkpoint.json"], ["checkpoint-4"]),
    "one checkpoint too many": (["checkpoint-2", "checkpoint-4"], []),
    "removing the old checkpoint": ([OLD], [f"{OLD}/checkpoint.json"]),
    "the result's weights": ([f"{RESULT}/.partial-model.safetensors"], []),
    "moving the result": ([RESULT, "config.json"], []),
    "the run's record": ([".partial-run.json"], []),
}
HEADER_BYTES = 10_000  # A file of tensors that is larger has some of them.


def is_in(stage, folder):
    present, absent = ([list(folder.glob(each)) for each in side] for side in STAGES[stage])
    tensors = [path for paths in present for path in paths if path.suffix == ".safetensors"]
    return (
        all(present) and not any(absent) and all(p.stat().st_size > HEADER_BYTES for p in tensors)
    )


@pytest.fixture
def options_for(model, tmp_path):
    options = runs.DEFAULTS | {
        "model_name_or_path": model,
        "dataset": tiny.rows(),
        "eval_dataset": tiny.rows([9, 20], seed=1),
        "shuffle": True,
        "batch_size": 2,
        "learning_rate": 0.01,
        "max_steps": 6,
        "eval_steps": 2,
        "logging_steps": 3,
        "save_strategy": "steps",
        "save_steps": 2,
        "save_total_limit": 1,
        "resume_from_checkpoint": "auto",
    }
    return lambda name: options | {"output_dir": tmp_path / str(name)}


def assert_resumes_to(unbroken, ranks, options):
    kills.run_to_the_end(ranks, options)
    folder, expected = options["output_dir"], unbroken["output_dir"]
    tolerance.assert_same_bits(runs.read_weights(folder), runs.read_weights(expected))
    for key in ("step", "loss", "eval_loss"):
        assert runs.logged(folder, key) == runs.logged(expected, key), folder.name


@pytest.mark.parametrize("ranks", [1, sums.slow(3)])
def test_a_kill_inside_each_stage_of_a_save(options_for, ranks):
    unbroken = options_for("unbroken")
    kills.run_to_the_end(ranks, unbroken)
    for stage in STAGES:
        options = options_for(stage)
        has_come = functools.partial(is_in, stage, options["output_dir"])
        kills.kill_when(ranks, options, has_come)
        assert has_come(), f"The kill did not land in {stage}."
        assert_resumes_to(unbroken, ranks, options)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_kills_at_seeded_moments(options_for, ranks):
    unbroken = options_for("unbroken")
    seconds = kills.seconds_of_work(ranks, unbroken)
    generator = random.Random(0)
    for point in range(KILL_POINTS):
        kills.kill_after(ranks, options_for(point), generator.uniform(0, seconds))
        assert_resumes_to(unbroken, ranks, options_for(point))
