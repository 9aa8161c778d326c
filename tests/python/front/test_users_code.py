"""What the user's code may do in the middle of a run: hang, fork, or change the working folder."""

import asyncio
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import longtune
import runs
import sums

DEVICES = sums.first_is_quick([1, 2])
ROWS = [{"prompt": f"{number}?"} for number in range(4)]
ROUNDS = {"batch_size": 2, "num_generations": 2, "max_completion_length": 2, "max_steps": 3}


@pytest.fixture
def options(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = {"model_name_or_path": os.path.relpath(model), "train_dataset": ROWS, "output_dir": "out"}
    return own | ROUNDS | {"threads": 1, "logging_steps": 1, "reward_funcs": even}


def even(completions, **_):
    return [0] * len(completions)


def in_a_trainer(**options):
    with longtune.Trainer("grpo", **options) as trainer:
        list(trainer)


def hang(number=signal.SIGINT):
    threading.Timer(0.01, os.kill, [os.getpid(), number]).start()
    time.sleep(60)


def give_up():
    raise KeyboardInterrupt


def rewarding(act):
    def reward(completions, trainer_state, **_):
        if trainer_state.global_step == 1:
            act()
        return even(completions)

    return {"reward_funcs": reward}


async def awaits_for_ever(completions, trainer_state, **_):
    if trainer_state.global_step == 1:
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.Event().wait()
    return even(completions)


STUCK = {
    "reward": rewarding(hang),
    "async": {"reward_funcs": awaits_for_ever},
    "raising": rewarding(give_up),
    "callback": {"callbacks": lambda _: hang()},
    "raising callback": {"callbacks": lambda _: give_up()},
}


@pytest.mark.parametrize("devices", DEVICES)
@pytest.mark.parametrize("code", STUCK)
@pytest.mark.parametrize(
    ("run", "kind"), [(longtune.grpo, longtune.StoppedError), (in_a_trainer, KeyboardInterrupt)]
)
def test_ctrl_c_interrupts_it_and_saves(run, kind, code, devices, options):
    with pytest.raises(kind, match="step 1 saved"):
        run(**options | STUCK[code], devices=devices)
    assert runs.checkpoints(Path("out")) == [1]


@pytest.mark.parametrize("devices", DEVICES)
def test_sigterm_interrupts_a_function_that_is_given_by_name(devices, options, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("stuck.py").write_text(
        "import os, time\n"
        "def reward(completions, trainer_state, **_):\n"
        "    if trainer_state.global_step:\n"
        f"        os.kill({os.getpid()}, 15), time.sleep(600)\n"
        "    return [0] * len(completions)\n"
    )
    with pytest.raises(longtune.StoppedError, match="step 1 saved"):
        in_a_trainer(**options | {"reward_funcs": ["stuck.reward", even]}, devices=devices)


@pytest.mark.parametrize("devices", DEVICES)
def test_it_can_end_its_own_children(devices, options):
    def time_out():
        child.start()
        child.terminate()
        child.join()

    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
    result = longtune.grpo(**options | rewarding(time_out), devices=devices)
    assert (child.exitcode, result["metrics"][-1]["step"]) == (-signal.SIGTERM, 3)


@pytest.mark.parametrize("devices", DEVICES)
@pytest.mark.parametrize("place", ["reward", "callback", "loop"])
def test_it_has_a_working_folder_of_its_own(place, devices, options, tmp_path, capfd):
    def descend(*_):
        os.mkdir("below")
        os.chdir("below")

    options |= {"devices": devices, "save_steps": 2, "log_completions": True}
    if place == "loop":
        with longtune.Trainer("grpo", **options) as trainer:
            for _ in trainer:
                descend()
            trainer.save("copy")
        result = trainer.result
        assert runs.read_weights(Path("copy"))
    else:
        own = rewarding(descend) if place == "reward" else {"callbacks": descend}
        result = longtune.grpo(**options | own)
    assert Path.cwd() == tmp_path.joinpath(*["below"] * (1 if place == "reward" else 3))
    assert (result["output_dir"], [*tmp_path.rglob("out")]) == ("out", [tmp_path / "out"])
    assert runs.logged(tmp_path / "out", "step") == [1, 2, 3]
    assert "removed or moved" not in capfd.readouterr().err


@pytest.mark.parametrize("devices", DEVICES)
@pytest.mark.parametrize("run", [longtune.grpo, in_a_trainer])
def test_a_reward_functions_exception_is_the_cause(run, devices, options):
    with pytest.raises(longtune.LongtuneError) as caught:
        run(**options | rewarding(lambda: 1 / 0), devices=devices)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_no_metric_of_the_run_is_logged_over_or_dropped_unsaid(options, capfd):
    def reward(completions, log_metric, **_):
        for name in names:
            log_metric(name, -7)
        return [*range(len(completions))]

    options |= {"reward_funcs": reward, "beta": 0.1, "eval_dataset": ROWS, "max_steps": 1}
    grpo = functools.partial(longtune.grpo, **options, overwrite_output_dir=True)
    names = set()
    names = {name for line in grpo()["metrics"] for name in line}
    assert not any(-7 in line.values() for line in grpo()["metrics"])
    assert capfd.readouterr().err.count("log_metric's") == len(names) > 30


def run_script(text, options):
    plain = {name: value for name, value in options.items() if name != "reward_funcs"}
    words = [sys.executable, "-c", f"import longtune\noptions = {plain!r}\n{text}"]
    return subprocess.run(words, capture_output=True, text=True, timeout=300, check=False)


UNCLOSED = """
async def reward(completions, **_):
    return [0] * len(completions)

trainer = longtune.Trainer("grpo", **options, reward_funcs=reward)
trainer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_an_unclosed_trainer_with_an_async_function_ends_quietly(devices, options):
    done = run_script(UNCLOSED, options | {"devices": devices})
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert runs.checkpoints(Path("out")) == [1]


OWN_CLASS = """
class Answer: ...

options["train_dataset"] = [row | {"answer": Answer()} for row in options["train_dataset"]]
longtune.grpo(**options, reward_funcs="think_format_reward", devices=2)
"""


@pytest.mark.slow
def test_rows_of_a_class_that_the_ranks_lack_are_refused(options):
    last_line = run_script(OWN_CLASS, options).stderr.splitlines()[-1]
    assert all(part in last_line for part in ("InputError", "'Answer'", "plain values"))
