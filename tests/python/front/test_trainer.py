"""A Trainer that is stepped by hand, against the command."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import longtune
import ranks
import runs
import sums
import tiny
from longtune.distributed import launcher
from longtune.front import Front
from tolerance import assert_same_bits

STEPS = 4
TEXTS = [{"text": f"Line {number}. " * (number + 1)} for number in range(6)]
PAIRS = [{"prompt": f"{n}?", "chosen": " Yes" * n, "rejected": " No"} for n in range(1, 6)]
JOBS = {
    "sft": {"train_dataset": TEXTS, "use_peft": True},
    "dpo": {"train_dataset": PAIRS},
    "spin": {"train_dataset": PAIRS},
    "embed": {"train_dataset": [{"query": f"{n}?", "positive": "a" * n} for n in range(1, 7)]},
    "grpo": {
        "train_dataset": [{"prompt": "Count to " + "1" * n} for n in range(1, 5)],
        "reward_funcs": [lambda completion_ids, **_: [sum(ids) % 7 for ids in completion_ids]],
        "num_generations": 2,
        "num_iterations": 2,
        "max_completion_length": 6,
    },
}


@pytest.fixture
def options(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = {"model_name_or_path": model, "batch_size": 2, "max_steps": STEPS, "learning_rate": 1e-2}
    return {"threads": 1, "logging_steps": 1, "save_strategy": "no"} | own


@pytest.fixture
def sft(options):
    return options | JOBS["sft"]


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        engines = [each for each in threading.enumerate() if each.name == "longtune"]
        return handlers, engines, set(ranks.descendants(os.getpid()))

    before = state()
    yield
    assert state() == before


def untimed(lines):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]


def assert_resumes_to_the_commands_bits(folder, step, options):
    assert runs.checkpoints(Path(folder)) == [step]
    assert not Path(folder, ".longtune-lock").exists()
    with longtune.Trainer(**options, output_dir=folder, resume_from_checkpoint=True) as trainer:
        assert [metrics["step"] for metrics in trainer] == [*range(step + 1, STEPS + 1)]
    whole = runs.Run(longtune.sft(**options, output_dir="whole"))
    assert_same_bits(runs.read_weights(Path(folder)), whole.weights)


@pytest.mark.parametrize(
    ("name", "further"),
    [
        *((name, {}) for name in JOBS),
        ("sft", {"use_peft": False, "layout": {"homes": "host"}}),
        sums.slow("sft", {"devices": 2}),
        sums.slow("sft", {"devices": 3, "context_parallel": 3, "use_peft": False}),
        sums.slow("dpo", {"devices": 2}),
        sums.slow("grpo", {"devices": 2}),
    ],
    ids=str,
)
def test_stepping_by_hand_gives_the_commands_bits(name, further, options):
    options |= JOBS[name] | further
    whole = runs.Run(getattr(longtune, name)(**options, output_dir="whole"))
    seen = []
    with longtune.Trainer(name, **options, output_dir="by-hand") as trainer:
        assert trainer.evaluate()["step"] == 0
        for metrics in trainer:
            seen.append(metrics)
            assert trainer.evaluate() == trainer.evaluate()
            if name != "embed":
                assert len(trainer.generate(["Hi", "Ho"], max_new_tokens=3, temperature=2)) == 2
            trainer.save("copy")
    by_hand = runs.Run(trainer.result)
    assert_same_bits(by_hand.weights, whole.weights)
    assert_same_bits(runs.read_weights(Path("copy")), whole.weights)
    assert by_hand.result["plan"]["layout"] == whole.result["plan"]["layout"]
    assert untimed(seen) == untimed(whole.result["metrics"]) == untimed(by_hand.result["metrics"])


def test_a_second_loop_goes_on_and_yields_each_steps_own_metrics(sft):
    losses = runs.Run(longtune.sft(**sft, output_dir="whole")).logged("loss")
    with longtune.Trainer(**sft | {"logging_steps": 3}) as trainer:
        for metrics in trainer:
            seen = [metrics]
            break
        seen += [trainer.step(), *trainer]
        assert (trainer.finished_steps, trainer.steps, list(trainer)) == (STEPS, STEPS, [])
        with pytest.raises(longtune.InputError, match="was the last"):
            trainer.step()
    assert [metrics["loss"] for metrics in seen] == losses
    assert runs.logged(Path("trainer_output"), "step") == [3, 4]
    with pytest.raises(longtune.LongtuneError, match="has ended"):
        trainer.evaluate()


@pytest.mark.parametrize("name", ["sft", "dpo", sums.slow("grpo"), sums.slow("embed")])
def test_evaluation_data_is_used_although_none_is_scheduled(name, options):
    options |= JOBS[name] | {"eval_dataset": JOBS[name]["train_dataset"][:3]}
    whole = runs.Run(getattr(longtune, name)(**options, eval_strategy="no", do_eval=True))
    with longtune.Trainer(name, **options, eval_strategy="no") as trainer:
        assert not any("eval_loss" in metrics for metrics in trainer)
        assert [trainer.evaluate()["eval_loss"]] == whole.logged("eval_loss")
    assert untimed(trainer.result["metrics"]) == untimed(whole.result["metrics"])


def test_evaluation_data_that_would_change_the_layout_is_refused(sft):
    with longtune.Trainer(**sft, eval_dataset=[{"text": "a" * 999}], eval_strategy="no") as trainer:
        with pytest.raises(longtune.InputError, match=r"1,000 tokens.*do_eval=True"):
            trainer.evaluate()
        assert trainer.step()["step"] == 1


def test_without_evaluation_data_the_training_rows_are_scored(sft, capfd):
    with longtune.Trainer(**sft | {"batch_size": len(TEXTS), "lora_dropout": 0}) as trainer:
        assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.step()["loss"], rel=1e-6)
        trainer.evaluate()
    assert capfd.readouterr().err.count("rows that are also trained on") == 1
    assert runs.logged(Path("trainer_output"), "eval_loss") == []


def test_answers_are_those_of_the_saved_model(sft):
    prompts = ["Line 1", tiny.conversation("Hello")]
    sampling = {"max_new_tokens": 12, "temperature": 0.7, "seed": 5}
    with longtune.Trainer(**sft) as trainer:
        trainer.step()
        answers = trainer.generate(prompts, **sampling)
        assert trainer.generate(prompts[0], **sampling) == answers[:1]
        assert len(trainer.generate(prompts[1], **sampling)) == 1
        assert trainer.generate([]) == []
        trainer.save("out")
    rows = [{"prompt": prompt} for prompt in prompts]
    longtune.generate(adapter="out", dataset=rows, output_file="answers", threads=1, **sampling)
    assert answers == runs.completions("answers")


def test_a_refused_call_leaves_the_trainer_running(sft, model):
    Path("file").touch()
    longtune.sft(**sft, output_dir="other")
    with longtune.Trainer(**sft, output_dir="out") as trainer:
        for call, message in [
            (lambda: trainer.generate(["a" * 5000]), "5,000 tokens.*room for 2,048"),
            (lambda: trainer.generate(["a"], max_new_tokens=4096), "needs 4,097"),
            (lambda: trainer.generate(["a", 7]), "Prompt 2"),
            (lambda: trainer.generate([""]), "no tokens"),
            (lambda: trainer.generate([{"input_ids": [999]}]), "999"),
            (lambda: trainer.generate(["a"], top_p=2), "top_p"),
            (lambda: trainer.generate(["a"], num_beams=2), "not num_beams"),
            (lambda: trainer.save("file/below"), "is a file"),
            (lambda: trainer.save(model), "that was read"),
            (lambda: trainer.save("other"), "a run's log"),
            (lambda: trainer.save(b"caf\xe9"), "not UTF-8"),
            (lambda: trainer.save("a\0b"), "null character"),
            (lambda: trainer.generate(["a"], top_p="\udce9"), "not UTF-8"),
            (lambda: longtune.Trainer(**sft, output_dir="./out/"), r"Call its close\(\)"),
        ]:
            with pytest.raises(longtune.LongtuneError, match=message):
                call()
        trainer.save("out")
        assert len(list(trainer)) == STEPS
    assert_same_bits(runs.read_weights(Path("out")), runs.read_weights(Path("other")))


@pytest.mark.parametrize(
    ("name", "further", "message"),
    [
        ("merge", {}, "A Trainer runs sft, dpo, grpo, spin, embed"),
        ("spin", {"iterations": 2}, "longtune.spin"),
        ("sft", {"preview": True}, "takes no steps"),
        ("sft", {"lora_rr": 2}, "lora_r"),
    ],
)
def test_what_cannot_be_stepped_is_refused(name, further, message, sft):
    with pytest.raises(longtune.InputError, match=message):
        longtune.Trainer(name, **sft | further)


def test_a_model_and_an_adapter_are_not_saved_over_each_other(sft):
    with longtune.Trainer(**sft) as adapter, longtune.Trainer(**sft | {"use_peft": False}) as full:
        for first, second, kind in [(adapter, full, "an adapter"), (full, adapter, "a full model")]:
            first.save(kind)
            files = sorted(os.listdir(kind))
            with pytest.raises(longtune.InputError, match=f"holds {kind}"):
                second.save(kind)
            assert sorted(os.listdir(kind)) == files


@pytest.mark.parametrize(
    ("name", "message"),
    [("args", "as keywords"), ("model", "its folder"), ("model_name_or_path", "its folder")],
)
def test_the_objects_of_trls_trainers_are_refused_with_what_to_give(name, message, sft):
    with pytest.raises(longtune.InputError, match=f"^{name} is a Identity.*{message}"):
        longtune.Trainer(**sft | {name: torch.nn.Identity()})


def test_leaving_early_saves_a_checkpoint_and_the_result(sft):
    with longtune.Trainer(**sft, output_dir="out") as trainer:
        trainer.step()
    assert_same_bits(runs.Run(trainer.result).weights, runs.read_weights(Path("out/checkpoint-1")))
    assert_resumes_to_the_commands_bits("out", 1, sft)


def test_leaving_before_a_step_saves_nothing(sft):
    for _ in range(2):
        with longtune.Trainer(**sft, output_dir="out") as trainer:
            trainer.generate(["Hi"], max_new_tokens=2)
        assert (trainer.result, os.listdir("out")) == (None, [])


@pytest.mark.parametrize("devices", sums.first_is_quick([1, 2]))
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_in_the_block_keeps_the_steps(kind, devices, sft):
    def work():
        with longtune.Trainer(**sft, devices=devices, output_dir="out") as trainer:
            trainer.step()
            trainer.step()
            if kind is KeyboardInterrupt:
                signal.raise_signal(signal.SIGINT)
            raise ZeroDivisionError

    with pytest.raises(kind, match="step 2 saved"):
        work()
    assert_resumes_to_the_commands_bits("out", 2, sft | {"devices": devices})


def test_a_trainer_that_is_dropped_keeps_its_steps(sft):
    longtune.Trainer(**sft, output_dir="out").step()
    gc.collect()
    assert_resumes_to_the_commands_bits("out", 1, sft)


@pytest.mark.parametrize("devices", sums.first_is_quick([1, 2]))
@pytest.mark.parametrize(
    ("number", "kind"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, longtune.StoppedError)],
)
def test_a_signal_in_a_call_saves_and_then_raises(number, kind, devices, sft):
    def signal_after_two(metrics):
        if metrics["step"] == 2:
            signal.raise_signal(number)

    sft["devices"] = devices
    with longtune.Trainer(**sft, callbacks=signal_after_two, output_dir="out") as trainer:
        with pytest.raises(kind, match="step 2 saved"):
            list(trainer)
        assert_resumes_to_the_commands_bits("out", 2, sft)


@pytest.mark.parametrize("devices", sums.first_is_quick([1, 2]))
def test_sigterm_before_the_blocks_end_is_raised_after_saving(devices, sft):
    def work():
        first = longtune.Trainer(**sft)
        with longtune.Trainer(**sft, devices=devices, output_dir="out") as second:
            second.step()
            first.close()
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(longtune.StoppedError):
        work()
    assert runs.checkpoints(Path("out")) == [1]


@pytest.mark.slow
def test_a_stop_that_reaches_exiting_ranks_keeps_the_result(sft, monkeypatch):
    def wait_and_kill_one(running, *arguments, wait=launcher._Ranks.wait):
        wait(running, *arguments)
        running._stop.make(signal.SIGTERM)
        running._deaths = [(1, -signal.SIGTERM)]

    monkeypatch.setattr(launcher._Ranks, "wait", wait_and_kill_one)
    trainer = longtune.Trainer(**sft, devices=2, output_dir="out")
    trainer.step()
    with pytest.raises(longtune.StoppedError, match="result is in out"):
        trainer.close()


def test_ctrl_c_abandons_the_step_that_is_under_way(sft, monkeypatch):
    def after_two_presses(front, asks=Front.stop_requested):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        return asks(front)

    with longtune.Trainer(**sft, output_dir="out") as trainer, monkeypatch.context() as patch:
        trainer.step()
        patch.setattr(Front, "stop_requested", after_two_presses)
        with pytest.raises(KeyboardInterrupt):
            trainer.step()
    assert_resumes_to_the_commands_bits("out", 1, sft)


def test_ctrl_c_while_it_starts_is_a_keyboard_interrupt(sft, monkeypatch):
    monkeypatch.setattr(Front, "read_rows", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        longtune.Trainer(**sft)


@pytest.mark.slow
def test_a_rank_that_dies_between_steps_ends_the_trainer(sft):
    with longtune.Trainer(**sft, devices=2) as trainer:
        trainer.step()
        [last] = (each for each in ranks.descendants(os.getpid()) if ranks.rank_of(each) == 1)
        os.kill(last, signal.SIGKILL)
        with pytest.raises(longtune.LongtuneError, match="Rank 1"):
            trainer.step()


SCRIPT = """
import json, os, sys
import longtune

rank, seen = int(os.environ.get("RANK", 0)), []
with longtune.Trainer(**json.loads(sys.argv[1]), callbacks=seen.append) as trainer:
    for metrics in trainer:
        answers = [metrics["loss"], trainer.evaluate(), trainer.generate(["Hi"], max_new_tokens=4)]
        exec(sys.argv[2])
    trainer.save("copy")
json.dump([answers, len(seen)], open(f"rank-{rank}.json", "w"))
"""


def run_script(start, options, line):
    Path("script.py").write_text(SCRIPT)
    words = [*start, "script.py", json.dumps(options, default=str), line]
    return subprocess.run(words, capture_output=True, text=True, timeout=300, check=False)


@pytest.mark.slow
def test_under_torchrun_every_rank_gets_the_replies(sft):
    done = run_script(ranks.torchrun(2), sft, "")
    assert done.returncode == 0, done.stderr
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2))
    assert (first, second) == ([first[0], STEPS], [first[0], 0])
    whole = runs.Run(longtune.sft(**sft, devices=2, output_dir="whole"))
    assert_same_bits(runs.read_weights(Path("copy")), whole.weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [("rank and 1 / 0", "step 1 saved"), ("rank or trainer.save('own')", "the same calls")],
)
def test_under_torchrun_a_rank_that_goes_its_own_way_ends_the_run(line, message, sft):
    done = run_script(ranks.torchrun(2), sft, line)
    assert done.returncode != 0
    assert message in done.stderr
    assert runs.checkpoints(Path("trainer_output")) == [1]


@pytest.mark.slow
def test_launched_ranks_save_if_their_program_is_killed(sft):
    done = run_script([sys.executable], sft | {"devices": 2}, "os.kill(os.getpid(), 9)")
    assert done.returncode == -signal.SIGKILL
    assert runs.checkpoints(Path("trainer_output")) == [1]
