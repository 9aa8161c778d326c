"""--optim adamw_8bit follows bitsandbytes, on any layout, and resumes exactly."""

import json
import shutil
import statistics
from pathlib import Path

import bitsandbytes
import pytest
import safetensors.torch
import torch

import longtune
import ranks
import reference
import runs
import shapes
import tiny
import tolerance

BITSANDBYTES_LOSS = 1e-2
# The share of codes that the rounding of the gradients may tip to a neighbour, over a few steps.
FLIPS = 0.002

# k_proj and v_proj are too small for codes. No matrix is a whole number of blocks.
SHAPE = {"hidden_size": 66, "intermediate_size": 101, "num_key_value_heads": 3, "head_dim": 12}
ROWS = tiny.rows()
EIGHT_BIT = {"optim": "adamw_8bit", "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
SAVING = {"save_strategy": "steps", "save_steps": 1}
STORED = Path(__file__).parents[2] / "formats" / "1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), attention_bias=True, **SHAPE)


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    """One layer has a lower rank for up_proj, and one has no down_proj."""
    return tiny.write_adapter(
        tmp_path_factory.mktemp("adapter"),
        model,
        r=60,
        lora_alpha=60,
        rank_pattern={"layers.1.mlp.up_proj": 45},
        target_modules=r".*(q_proj|k_proj|up_proj)|.*\.[01]\.mlp\.down_proj",
    )


def moments_in(folder, step):
    return safetensors.torch.load_file(folder / f"checkpoint-{step}" / "optimizer.safetensors")


def codes_of(moments):
    return torch.cat([t.flatten() for _, t in sorted(moments.items()) if t.dtype == torch.uint8])


def train_with_bitsandbytes(model, batches, *, weight_decay=0, betas=(0.9, 0.999)):
    """As Transformers' Trainer sets it up. Returns the losses and each weight's state."""
    weights = reference.trained(model.float())
    groups = [
        {"params": [weight], "weight_decay": weight_decay if weight.ndim > 1 else 0}
        for weight in weights.values()
    ]
    optimizer = bitsandbytes.optim.AdamW8bit(groups, EIGHT_BIT["learning_rate"], betas)
    manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
    manager.initialize()
    manager.register_module_override(model.get_input_embeddings(), "weight", {"optim_bits": 32})
    losses = []
    for batch in batches:
        losses.append(reference.loss_and_gradients(model, batch)[0])
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        optimizer.step()
    return losses, {name: optimizer.state[weight] for name, weight in weights.items()}


def test_twenty_steps_follow_bitsandbytes(train, model, adapter_or_none, record_property):
    rule = {"weight_decay": 0.1, "adam_beta1": 0.8, "adam_beta2": 0.95}
    run = train(adapter=adapter_or_none, batch_size=2, max_steps=20, **EIGHT_BIT | rule)
    batches = ([ROWS[:2], ROWS[2:4], ROWS[4:]] * 7)[:20]
    expected, _ = train_with_bitsandbytes(
        reference.load(model, adapter_or_none), batches, weight_decay=0.1, betas=(0.8, 0.95)
    )
    assert expected[0] - expected[18] > 100 * BITSANDBYTES_LOSS
    assert run.logged("loss") == pytest.approx(expected, abs=BITSANDBYTES_LOSS)
    errors = (abs(a - b) for a, b in zip(run.logged("loss"), expected, strict=True))
    record_property("loss_error", max(errors))
    runs.assert_peak_is_the_plan(run)


def nearest_codes(values, scales, entries):
    fractions = values.flatten() / scales.repeat_interleave(256)[: values.numel()]
    return (fractions[:, None] - entries).abs().argmin(1).view(values.shape)


def test_a_checkpoint_has_the_state_of_bitsandbytes(train, model):
    """On a CPU its own codes are not always the nearest, so they are found from its maps."""
    moments = moments_in(train(max_steps=1, **EIGHT_BIT | SAVING).folder, 1)
    peer = reference.load(model)
    _, states = train_with_bitsandbytes(peer, [ROWS])
    flips = []
    for name, weight in reference.trained(peer).items():
        state = states[name]
        exact = {"exp_avg": 0.1 * weight.grad, "exp_avg_sq": 0.001 * weight.grad**2}
        for number, (moment, values) in enumerate(exact.items(), 1):
            got, theirs = moments.pop(f"{name}.{moment}"), state[f"state{number}"]
            assert (got.dtype, got.shape) == (theirs.dtype, theirs.shape), name
            if got.dtype == torch.uint8:
                codes = nearest_codes(values, state[f"absmax{number}"], state[f"qmap{number}"])
                flips.append((got != codes).flatten())
            else:
                assert tolerance.relative_error(got, theirs) < tolerance.GRADIENT, name
        if "absmax1" in state:
            scales = torch.stack([state["absmax1"], state["absmax2"]], 1)
            assert torch.allclose(moments.pop(f"{name}.absmax"), scales, tolerance.GRADIENT, 0)
    assert moments == {}
    assert torch.cat(flips).float().mean() < FLIPS


@pytest.mark.each_value_once
@pytest.mark.parametrize("homes", ["device", "disk"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_resuming_gives_the_bits_of_an_unbroken_run(train, adapter_or_none, out, homes, dtype):
    options = {"adapter": adapter_or_none, "dtype": dtype, "layout": {"homes": homes}}
    options |= EIGHT_BIT | SAVING | {"max_steps": 4}
    unbroken = train(**options)
    shutil.copytree(unbroken.folder / "checkpoint-2", out / "checkpoint-2")
    resumed = train(output_dir=out, resume_from_checkpoint=True, **options)
    tolerance.assert_same_bits(resumed.weights, unbroken.weights)
    tolerance.assert_same_bits(moments_in(out, 4), moments_in(unbroken.folder, 4))
    runs.assert_peak_is_the_plan(resumed)


@pytest.mark.slow
def test_three_ranks_have_the_codes_of_one(train, model, tmp_path, record_property):
    options = runs.DEFAULTS | EIGHT_BIT | SAVING | {"max_steps": 3}
    alone = train(**options)
    layouts = {"ring": {"context": 3}, "tensor": {"tensor": 3, "homes": "host"}}
    options |= {"model_name_or_path": model, "dataset": ROWS}
    jobs = [options | {"output_dir": tmp_path / n, "layout": each} for n, each in layouts.items()]
    resume = {"resume_from_checkpoint": alone.folder / "checkpoint-1"}
    jobs.append(jobs[1] | resume | {"output_dir": tmp_path / "resumed"})
    ranks.run_all(3, tmp_path, jobs)
    expected = codes_of(moments_in(alone.folder, 3))
    for job in jobs:
        folder = job["output_dir"]
        flips = (codes_of(moments_in(folder, 3)) != expected).float().mean().item()
        record_property(f"flips_{folder.name}", flips)
        assert flips < FLIPS, folder.name
        assert runs.logged(folder, "loss")[-1] == pytest.approx(
            alone.logged("loss")[-1], abs=tolerance.LATER_LOSS
        )


def test_the_plain_kernels_give_the_same_codes(train):
    own, plain = (
        codes_of(moments_in(train(backend=backend, max_steps=3, **EIGHT_BIT | SAVING).folder, 3))
        for backend in ("auto", "torch")
    )
    assert (own != plain).float().mean() < FLIPS


@pytest.mark.parametrize("homes", ["device", pytest.param("host", marks=pytest.mark.slow)])
def test_a_gpu_follows_bitsandbytes(gpu, train, tmp_path, homes):
    model = tiny.write_gpu_model(tmp_path / "model", **SHAPE)
    options = {"model_name_or_path": model, "device": "cuda", "layout": {"homes": homes}}
    run = train(max_steps=4, **options | EIGHT_BIT)
    expected, _ = train_with_bitsandbytes(reference.load(model), [ROWS] * 4)
    assert run.logged("loss") == pytest.approx(expected, abs=BITSANDBYTES_LOSS)
    runs.assert_peak_is_the_plan(run)


def test_the_plan_has_two_bytes_for_each_parameter_outside_the_embedding(tmp_path):
    config = shapes.write_config(tmp_path, "SmolLM2-135M")
    options = {"max_length": 64, "dtype": "float32", "layout": {"homes": "device"}}
    wide, coded = (
        longtune.plan(model_name_or_path=config, optim=optim, **options)["device"]["parts"]
        for optim in ("adamw_torch", "paged_adamw_8bit")
    )
    embedding = 49152 * 576
    others = wide["optimizer"] / 8 - embedding
    assert (coded["optimizer"] - 8 * embedding) / others == pytest.approx(2.03, abs=0.005)


def test_a_stored_checkpoint_still_resumes(out):
    stored = STORED / "adamw_8bit"
    record = json.loads((stored / "job.json").read_text())
    shutil.copytree(stored / "checkpoint-2", out / "checkpoint-2")
    options = {"model_name_or_path": STORED / "model", "output_dir": out}
    run = runs.sft(resume_from_checkpoint=True, **options | record["options"])
    assert run.logged("loss") == pytest.approx(record["losses"][2:], abs=tolerance.LATER_LOSS)


@pytest.mark.slow
def test_the_real_model_ends_within_a_percent_of_adamw(train, record_property):
    options = {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dataset_name": runs.DOCS.parent / "examples" / "chat.jsonl",
        "batch_size": 2,
        "max_steps": 40,
        "learning_rate": 1e-4,
        "dtype": "float32",
        "threads": 2,
    }
    wide, coded = (train(optim=o, **options).logged("loss") for o in ("adamw_torch", "adamw_8bit"))
    record_property("losses", [wide, coded])
    assert coded[-1] == pytest.approx(wide[-1], rel=0.01)
    assert statistics.mean(coded[-10:]) == pytest.approx(statistics.mean(wide[-10:]), rel=0.01)
