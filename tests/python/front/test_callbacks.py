"""Callbacks and reward functions, which run in the caller's process on any number of devices."""

import asyncio
import functools
import os
import sys
import threading

import numpy
import pytest
import torch
import transformers

import longtune
import runs
import sums
import tiny
from tolerance import assert_same_bits

DEVICES = sums.first_is_quick([1, 2])


def at(step, wish):
    return lambda metrics: metrics["step"] == step and wish


@pytest.mark.parametrize("devices", DEVICES)
def test_callbacks_see_every_step_and_ask_for_more(devices, train):
    options = {"batch_size": 2, "max_steps": 9, "logging_steps": 2, "devices": devices}
    options |= {"eval_dataset": tiny.rows((9, 20)), "eval_steps": 4}
    seen = []
    callbacks = [seen.append, at(1, "save"), at(2, ["evaluate", "save"]), at(5, "stop")]
    run = train(**options, callbacks=callbacks)
    assert [(each["step"], "eval_loss" in each) for each in seen] == [
        (step, step == 4) for step in range(1, 6)
    ]
    assert [line["step"] for line in run.result["metrics"] if "eval_loss" in line] == [2, 4, 5]
    assert runs.checkpoints(run.folder) == [1, 2, 5]
    short = train(**options, stop_after_n_steps=5)
    assert_same_bits(run.weights, short.weights)
    assert run.logged("loss") == short.logged("loss")


@pytest.mark.parametrize("devices", DEVICES)
def test_a_callback_that_raises_ends_the_run_after_saving(devices, train, out):
    def fragile(metrics):
        return 1 / (2 - metrics["step"])

    with pytest.raises(longtune.LongtuneError, match="fragile raised ZeroDivisionError") as caught:
        train(callbacks=[fragile], output_dir=out, devices=devices)
    assert "Step 2 is saved" in str(caught.value)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert runs.checkpoints(out) == [2]


def test_a_callback_that_exits_does_so_after_saving(train, out):
    with pytest.raises(SystemExit):
        train(callbacks=lambda _: sys.exit(), output_dir=out)
    assert runs.checkpoints(out) == [1]


@pytest.mark.parametrize("wish", ["halt", True, ["save", "quit"]], ids=str)
def test_an_unknown_wish_is_not_ignored(wish, train):
    with pytest.raises(longtune.LongtuneError, match="any of 'evaluate', 'save', 'stop'"):
        train(callbacks=[at(1, wish)])


@pytest.mark.parametrize("is_class", [False, True])
def test_a_callback_of_transformers_is_refused(is_class, train):
    kind = transformers.TrainerCallback
    with pytest.raises(longtune.InputError, match="not a TrainerCallback"):
        train(callbacks=[kind if is_class else kind()])


def test_a_trainers_callback_runs_on_its_thread_and_ends_its_loop(model, out):
    threads = set()
    callbacks = [lambda _: threads.add(threading.current_thread()), at(2, "stop")]
    options = {"model_name_or_path": model, "dataset": tiny.rows(), "output_dir": out}
    with longtune.Trainer(**runs.DEFAULTS | options, callbacks=callbacks) as trainer:
        assert [metrics["step"] for metrics in trainer] == [1, 2]
    assert threads == {threading.main_thread()}


@pytest.fixture
def grpo(model, tmp_path):
    return functools.partial(
        longtune.grpo,
        model_name_or_path=model,
        train_dataset=[{"prompt": f"{number}?", "answer": number} for number in range(4)],
        output_dir=tmp_path / "out",
        batch_size=4,
        num_generations=2,
        max_completion_length=4,
        max_steps=2,
        logging_steps=1,
        threads=1,
    )


def test_a_reward_model_is_refused(grpo):
    with pytest.raises(longtune.InputError, match="no reward models"):
        grpo(reward_funcs=torch.nn.Identity(), devices=2)


@pytest.mark.parametrize("devices", [1, 2])
def test_reward_functions_run_in_the_callers_process(devices, grpo):
    calls, steps = [], []

    def closure(completions, answer, log_metric, lock=threading.Lock(), **_):  # noqa: B008
        with lock:
            calls.append((os.getpid(), len(completions)))
        log_metric("own", 7)
        return numpy.array(answer) * 0 + 3

    async def awaited(completions, **_):
        await asyncio.sleep(0)
        return (2 for _ in completions)

    functions = [closure, awaited, lambda completions, **_: [1] * 4, "think_format_reward"]
    result = grpo(reward_funcs=functions, callbacks=steps.append, devices=devices)
    assert calls == [(os.getpid(), 4)] * 2
    names = ("closure", "awaited", "<lambda>", "think_format_reward")
    assert [steps[-1][f"rewards/{name}/mean"] for name in names] == [3, 2, 1, 0]
    assert result["metrics"][-1]["own"] == 7


@pytest.mark.parametrize("devices", DEVICES)
def test_a_reward_function_that_raises_is_named_with_its_line(devices, grpo, out):
    def fragile(completions, trainer_state, **_):
        return [1 / (1 - trainer_state.global_step)] * len(completions)

    with pytest.raises(longtune.LongtuneError, match=r"fragile raised ZeroDiv.*test_callbacks.py"):
        grpo(reward_funcs=fragile, devices=devices)
    assert runs.checkpoints(out) == [1]
