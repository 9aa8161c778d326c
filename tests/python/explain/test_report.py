"""What `explain` prints, the plan that it adds, and the input that it refuses."""

import json
import random
import shlex
import subprocess
import sys

import pytest

import longtune
from shapes import write_config
from trainer_logs import (
    LOSS,
    MIB,
    launch,
    logits,
    out_of_memory,
    traceback,
)


@pytest.mark.parametrize(("devices", "fits"), [(4, True), (1, False)])
def test_the_plan_is_that_of_the_plan_command(explain, tmp_path, devices, fits):
    plan = explain(launch(devices=devices) + traceback(out_of_memory(logits()), LOSS))["plan"]
    own = longtune.plan(
        model_name_or_path=write_config(tmp_path, "Llama-3.1-8B"),
        hardware=f"{devices}xA40",
        max_length=6000,
        per_device_train_batch_size=2,
    )
    assert (plan["card"], plan["fits"], own["fits"]) == ("A40", fits, fits)
    assert plan["longest_length"] == pytest.approx(own["longest_length"], rel=0.02)
    assert plan["command"].startswith("longtune sft --model_name_or_path meta-llama/Llama-3.1-8B")
    assert plan["fits_with"] == (None if fits else "--offload disk")


def test_the_text_gives_the_trainers_fix_before_the_plan(command, write):
    outcome = command("explain", write(launch() + traceback(out_of_memory(logits())), "run.json"))
    parts = [
        "logits (likely)",
        "128,256 vocabulary entries",
        "more GPUs",
        "--use_liger_kernel",
        "longtune sft",
    ]
    places = [outcome.out.index(part) for part in parts]
    assert outcome.code == 0
    assert places == sorted(places)


@pytest.mark.parametrize("words", [[], ["--json"]])
def test_a_log_cannot_steer_the_terminal_or_the_shell(command, write, words):
    name = '"\x1b]0;title\x07\x1b[2J\x08\x9b\u202e$(touch x);Llama-3.1-8B"'
    log = write(launch(model=name) + traceback(out_of_memory(logits()), LOSS))
    out = command("explain", log, *words).out
    assert all(letter == "\n" or " " <= letter <= "~" for letter in out)
    assert "\\u" not in out
    line = json.loads(out)["plan"]["command"] if words else out.splitlines()[-1]
    assert shlex.split(line)[3].strip() == "$(touch x);Llama-3.1-8B"


@pytest.mark.parametrize(
    "log", [b"", b"All went well.\n", random.Random(0).randbytes(MIB)], ids=len
)
def test_unrelated_input_is_unknown(command, write, log):
    outcome = command("explain", write(log), "--json")
    assert (outcome.code, json.loads(outcome.out)["cause"]) == (0, "unknown")


def test_bad_arguments_are_refused(command, write, tmp_path):
    command("explain", "absent.log").assert_refused("absent.log", "No such file")
    command("explain", tmp_path).assert_refused(tmp_path, "directory")
    command("explain").assert_refused("LOG")
    command("explain", "a.log", "b.log").assert_refused("b.log")
    config = write("{}", "config.json")
    command("explain", write(""), "--model_name_or_path", config).assert_refused("vocab_size")


def test_standard_input_is_streamed_without_pytorch():
    script = (
        "import longtune, sys\n"
        "cause = longtune.explain('-')['cause']\n"
        "peak = open('/proc/self/status').read().split('VmHWM:')[1].split()[0]\n"
        "print(cause, 'torch' in sys.modules, int(peak) < 100 * 1024)"
    )
    log = b"x" * (128 * MIB) + b"CUDA error: invalid device ordinal"
    done = subprocess.run(
        [sys.executable, "-c", script], input=log, capture_output=True, check=True
    )
    assert done.stdout.split() == [b"bad_ordinal", b"False", b"True"]


def test_the_command_for_two_hosts_starts_on_both(explain):
    plan = explain(launch(devices=16) + traceback(out_of_memory(logits()), LOSS))["plan"]
    assert plan["command"].startswith("torchrun --nnodes 2 --nproc_per_node 8 ")
