"""What comes before training on a GPU: refusals, the doctor and the self-test."""

import json
import os
import re
import subprocess

import pytest

import probes
import runs
import sums

TESTING = "Testing the kernels"
FUSED_KERNELS = ["add_and_norm", "merge_attention", "optimize"]


@pytest.fixture
def sft(command, gpu_job):
    return lambda: command("sft", *gpu_job, "--overwrite_output_dir")


@pytest.mark.slow
def test_without_a_gpu_cuda_exits_4_with_one_line(gpu_job):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    words = [*runs.PROGRAM, "sft", *gpu_job]
    done = subprocess.run(words, env=hidden, capture_output=True, text=True, check=False)
    assert done.returncode == 4
    [message] = done.stderr.splitlines()
    assert "NVIDIA driver" in message
    assert "--device cpu" in message


def test_a_card_before_sm80_is_refused(stand_in, sft, command):
    stand_in.set_card(capability=75)
    sft().assert_refused("sm75", "sm80", code=4)

    outcome = command("doctor", "--device=cuda", "--json")
    outcome.assert_refused("sm75", code=4)
    report = json.loads(outcome.out)
    assert report["ok"] is False
    assert "--device cpu" in report["problems"][0]["fix"]


def test_refused_pinning_is_named_with_its_remedy(stand_in, sft, command):
    stand_in.break_kernel("pinning")
    outcome = sft()
    outcome.assert_refused("refused to pin", "--offload disk", "ulimit -l", code=4)
    assert "nvidia-smi" not in outcome.err
    [problem] = json.loads(command("doctor", "--device=cuda", "--json").out)["problems"]
    assert "ulimit -l" in problem["fix"]


def assert_healthy(command, kind, *words):
    outcome = command("doctor", *words, "--json")
    assert (outcome.code, outcome.err) == (0, "")
    report = json.loads(outcome.out)
    [device] = report["devices"]
    assert (report["ok"], report["problems"], device["kind"]) == (True, [], kind)
    assert device["capacity_bytes"] > 0

    text = command("doctor", *words).out
    assert device["name"] in text
    assert ("self-test passed" in text) == ("--self_test" in words)


@pytest.mark.parametrize("line", ["", "--self_test", sums.slow("--self_test --backend=torch")])
def test_the_doctor_passes_the_cpu(command, line):
    assert_healthy(command, "cpu", *line.split())


@pytest.mark.parametrize(
    "line", sums.first_is_quick(["", "--self_test", "--self_test --backend=torch"])
)
def test_the_doctor_passes_the_gpu(gpu, command, line):
    assert_healthy(command, "cuda", "--device=cuda", *line.split())


@pytest.mark.slow
def test_the_self_test_runs_once_for_each_card_and_driver(new_card, sft):
    def is_tested(**card):
        new_card.set_card(**card)
        outcome = sft()
        assert (outcome.code, outcome.err) == (0, "")
        return TESTING in outcome.out

    assert is_tested()
    assert not is_tested()
    assert is_tested(driver_version=13010)
    assert is_tested(capability=90)
    assert not is_tested()


@pytest.mark.parametrize("kernel", sums.first_is_quick(FUSED_KERNELS))
def test_a_broken_fused_kernel_is_replaced(new_card, gpu_model, tmp_path, capfd, kernel):
    parity = probes.Bfloat16Parity(gpu_model, None)
    new_card.break_kernel(kernel)  # and any other whose name begins so
    broken = ["optimize", "optimize_coded"] if kernel == "optimize" else [kernel]
    for run in ("first", "next"):
        parity.check(tmp_path / run, device="cuda", layout={"tile_tokens": 32})
        said, warned = capfd.readouterr()
        assert (TESTING in said) == (run == "first")
        named = [re.findall(r"fused kernel (\w+) failed", line) for line in warned.splitlines()]
        assert named == [[name] for name in broken] * len(parity.batches)


@pytest.mark.slow
def test_the_doctor_reports_a_broken_fused_kernel_and_tries_it_again(new_card, command, sft):
    doctor = ["doctor", "--device=cuda", "--self_test", "--json"]
    new_card.break_kernel("gated_activation_backward")
    report = json.loads(command(*doctor).out)
    [problem] = report["problems"]
    assert (report["ok"], problem["cause"]) == (True, "fused_kernel")
    assert "gated_activation" in problem["message"]

    new_card.mend()
    assert "gated_activation" in sft().err
    assert json.loads(command(*doctor).out)["problems"] == []
    assert sft().err == ""


@pytest.mark.parametrize("kernel", sums.first_is_quick(["gemm", "attention"]))
def test_any_other_broken_kernel_stops_every_run(new_card, command, sft, out, kernel):
    new_card.break_kernel(kernel)
    for outcome in (sft(), sft(), command("doctor", "--device=cuda", "--self_test")):
        outcome.assert_refused("self-test", kernel, code=4)
    assert not out.exists()
