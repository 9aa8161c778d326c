"""Training with `device="cuda"`: its gradients, its course and its memory."""

import functools
import shutil

import pytest
import torch

import longtune
import probes
import reference
import runs
import sums
import tiny
import tolerance
from stand_in import GIB

TILES = {"tile_tokens": 16}
ON_HOST = {"tile_tokens": 32, "row_tokens": 96, "keep": "input", "homes": "host"}
SETTINGS = {
    "fused-device": {"layout": {**TILES, "homes": "device"}},
    "fused-host": {"layout": ON_HOST},
    "plain-device": {"backend": "torch", "layout": {**TILES, "homes": "device"}},
    "plain-host": {"backend": "torch", "layout": ON_HOST},
}
METHODS = ["full", "lora"]


@pytest.fixture
def train(train, gpu_model):
    return functools.partial(train, model_name_or_path=gpu_model, device="cuda")


@pytest.fixture
def plan(gpu_model):
    return functools.partial(longtune.plan, model_name_or_path=gpu_model, device="cuda")


@pytest.mark.parametrize(
    ("family", "method", "setting"),
    sums.product(
        tiny.FAMILIES, METHODS, SETTINGS, quick=sums.each_once(tiny.RICHEST, METHODS, SETTINGS)
    ),
)
def test_every_family(gpu, bfloat16_parity, record_ratio, out, family, method, setting):
    record_ratio(bfloat16_parity(family, method).check(out, device="cuda", **SETTINGS[setting]))


@pytest.mark.slow
def test_heads_of_512_beside_those_of_flash_attention(gpu, record_ratio, tmp_path, out):
    fields = tiny.FAMILIES["gemma4-keys-as-values"] | {"global_head_dim": 512}
    model = tiny.write_gpu_model(tmp_path / "model", **fields)
    record_ratio(probes.Bfloat16Parity(model, None).check(out, device="cuda", layout=ON_HOST))


@pytest.mark.parametrize("method", sums.first_is_quick(METHODS))
def test_the_layout_that_the_planner_chooses(gpu, bfloat16_parity, record_ratio, out, method):
    record_ratio(bfloat16_parity("qwen3-biases-windows", method).check(out, device="cuda"))


@pytest.mark.parametrize("setting", sums.first_is_quick(["fused-host", "plain-device"]))
def test_4_bit_weights_train_as_their_unpacked_values_do(gpu, gpu_model, tmp_path, setting):
    nothing = tiny.write_adapter(tmp_path / "nothing", gpu_model, lora_alpha=1e-60)
    longtune.merge(adapter=nothing, load_in_4bit=True, output_dir=tmp_path / "unpacked")
    rows, options = tiny.rows([30]), {"device": "cuda", **SETTINGS[setting]}
    options["adapter"] = tiny.write_adapter(tmp_path / "adapter", gpu_model)
    packed = probes.loss_and_gradients(
        gpu_model, rows, tmp_path / "a", load_in_4bit=True, **options
    )
    plain = probes.loss_and_gradients(tmp_path / "unpacked", rows, tmp_path / "b", **options)
    assert packed[0] == pytest.approx(plain[0], abs=tolerance.LOSS)
    tolerance.assert_tensors_close(packed[1], plain[1], tolerance.BFLOAT16_ROUNDING)


@pytest.mark.parametrize(
    "setting", sums.first_is_quick(["fused-host", "fused-device", "plain-host"])
)
def test_steps_and_evaluation_follow_the_reference(gpu, train, gpu_model, setting):
    rows, held_back = tiny.rows(), tiny.rows([9, 90, 17], seed=1)
    rule = {"learning_rate": 1e-3}
    run = train(eval_dataset=held_back, eval_steps=3, max_steps=3, **rule, **SETTINGS[setting])

    expected = reference.load(gpu_model)
    log = reference.train(expected, [rows] * 3, stored=torch.bfloat16, **rule)
    losses = [line["loss"] for line in log]
    losses.append(reference.loss(expected, held_back))
    assert losses[0] - losses[2] > 10 * tolerance.BFLOAT16_LOSS
    assert run.logged("loss") + run.logged("eval_loss") == pytest.approx(
        losses, abs=tolerance.BFLOAT16_LOSS
    )
    runs.assert_peak_is_the_plan(run)


@pytest.mark.parametrize(
    "options",
    sums.first_is_quick([{"use_peft": True, "lora_dropout": 0.3}, SETTINGS["fused-host"]]),
    ids=["lora-dropout", "full-host"],
)
def test_a_resumed_run_goes_on_as_an_unbroken_one(gpu, train, out, options):
    options = options | {"max_steps": 4, "batch_size": 3, "learning_rate": 1e-3}
    unbroken = train(save_strategy="steps", save_steps=2, **options)
    shutil.copytree(unbroken.folder / "checkpoint-2", out / "checkpoint-2")
    resumed = train(output_dir=out, resume_from_checkpoint=True, save_strategy="steps", **options)

    # Flash attention's backward sums in no fixed order, so the bits may differ.
    assert resumed.logged("loss") == pytest.approx(
        unbroken.logged("loss")[2:], abs=tolerance.BFLOAT16_LOSS
    )
    start = runs.read_weights(out / "checkpoint-2")
    ends = (runs.read_weights(run.folder / "checkpoint-4") for run in (resumed, unbroken))
    tolerance.assert_tensors_close(
        *(runs.changes(start, end) for end in ends), tolerance.GPU_UPDATE
    )
    runs.assert_peak_is_the_plan(resumed)


def test_the_reserve_grows_with_the_tile_and_not_with_the_length(gpu, plan):
    def reserve(length, tile):
        return plan(max_length=length, layout={"tile_tokens": tile})["device"]["reserve_bytes"]

    reserve(256, 256)  # What the libraries take at their first use counts only in the first plan.
    assert reserve(4096, 256) == reserve(16384, 256) < reserve(4096, 2048)


@pytest.mark.parametrize("setting", sums.first_is_quick(SETTINGS))
def test_memory_stays_within_the_plan(stand_in, train, setting):
    device = train(max_steps=1, **SETTINGS[setting]).result["plan"]["device"]
    assert 0 <= stand_in.peak_bytes() - device["arena_bytes"] <= device["reserve_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_the_host_waits_once_a_step(stand_in, train, setting):
    def waits(steps):
        before = stand_in.host_waits()
        train(max_steps=steps, **SETTINGS[setting])
        return stand_in.host_waits() - before

    waits(1)  # The self-test may run in this one.
    assert waits(3) - waits(1) == 2


@pytest.mark.slow
def test_a_job_too_large_for_the_card_exits_3(stand_in, command, gpu_job, out):
    stand_in.set_card(total_bytes=GIB // 2)
    command("sft", *gpu_job).assert_refused("on the device", code=3)
    assert not out.exists()


def test_a_job_too_large_for_the_budget_exits_3(gpu, command, gpu_job):
    command("sft", *gpu_job, "--device_memory=512MiB").assert_refused("on the device", code=3)


def test_the_type_is_bfloat16(gpu, command, gpu_job, out):
    command("sft", *gpu_job, "--dtype=float32").assert_refused("float32", "--device cpu")
    assert command("sft", *gpu_job).code == 0
    assert {weight.dtype for weight in runs.read_weights(out).values()} == {torch.bfloat16}


def test_heads_that_flash_attention_cannot_take_are_refused(gpu, command, job):
    command("sft", *job, "--device=cuda").assert_refused("head_dim is 10", "multiple of 8")
