"""Several Gloo processes compute what one device does, and each adds context."""

import json

import pytest
import torch

import longtune
import probes
import ranks
import reference
import runs
import sums
import tiny
import tolerance

# Seven key heads and odd widths, so that every tensor axis up to 7 is possible and uneven.
HEADS = {"hidden_size": 70, "num_attention_heads": 14, "num_key_value_heads": 7, "head_dim": 6}
MESHES = {  # data, context, tensor
    2: [(2, 1, 1), (1, 2, 1), (1, 1, 2)],
    3: [(3, 1, 1), (1, 3, 1), (1, 1, 3)],
    4: [(4, 1, 1), (1, 4, 1), (1, 1, 4), (2, 2, 1), (2, 1, 2), (1, 2, 2)],
    7: [(7, 1, 1), (1, 7, 1), (1, 1, 7)],
}
NARROW = {
    "model_type": "mistral",
    "sliding_window": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
BUDGET = 16 * 2**20


def layout(mesh, **fields):
    return dict(zip(("data", "context", "tensor"), mesh, strict=True)) | fields


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """The model, the rows and further options of each."""
    folder = tmp_path_factory.mktemp("cases")
    llama = tiny.write_model(folder / "llama", attention_bias=True, mlp_bias=True, **HEADS)
    qwen = tiny.write_model(
        folder / "qwen",
        "qwen3",
        stored=torch.float16,
        tie_word_embeddings=True,
        **HEADS | tiny.LATER_WINDOWS,
    )
    lora = {"adapter": tiny.write_adapter(folder / "adapter", qwen), "lora_dropout": 0.2}
    only_the_last_token = tiny.row(tiny.rows([61])[0]["input_ids"], prompt=60)
    return {
        "packed": (llama, tiny.rows([71, 2, 37, 3, 53]), {}),
        "windows, LoRA and dropout": (qwen, tiny.rows([89, 5, 29]), lora),
        "shorter than the ranks": (llama, tiny.rows([3]), {}),
        "one trained token": (qwen, [only_the_last_token], {}),
    }


@pytest.fixture(scope="module")
def on_one_device(cases, tmp_path_factory):
    return {
        name: probes.loss_and_gradients(model, rows, tmp_path_factory.mktemp("alone"), **options)
        for name, (model, rows, options) in cases.items()
    }


@pytest.mark.parametrize("devices", sums.first_is_quick(MESHES))
def test_every_mesh_has_the_loss_and_gradients_of_one_device(
    cases, on_one_device, tmp_path, record_property, devices
):
    jobs = {
        (name, mesh): runs.DEFAULTS
        | probes.probe(model, rows, tmp_path / f"{name} {mesh}", **options)
        | {"layout": layout(mesh, tile_tokens=7, row_tokens=97, replicated_layers=(at + axis) % 3)}
        for at, (name, (model, rows, options)) in enumerate(cases.items())
        for axis, mesh in enumerate(MESHES[devices])
    }
    ranks.run_all(devices, tmp_path, jobs.values())
    for (name, mesh), job in jobs.items():
        loss, gradients = probes.probed(job)
        expected_loss, expected = on_one_device[name]
        assert loss == pytest.approx(expected_loss, abs=tolerance.LOSS), (name, mesh)
        tolerance.assert_tensors_close(gradients, expected, tolerance.GRADIENT)
        record_property("loss_error", abs(loss - expected_loss))
        record_property(
            "error", max(tolerance.relative_error(gradients[n], expected[n]) for n in expected)
        )


@pytest.mark.parametrize(
    "families", sums.first_is_quick([tiny.RICHEST, tiny.FAMILIES]), ids=["the richest", "all"]
)
def test_every_family_on_a_mixed_layout(tmp_path, families):
    """A ring of two, with the heads split in two where they can be, recomputed and offloaded."""
    rows, jobs = tiny.rows([37, 5]), {}
    for family in families:
        fields = tiny.FAMILIES[family]
        model = tiny.write_model(tmp_path / family, **fields)
        mesh = (2, 2, 1) if tiny.fewest_key_heads(family) == 1 else (1, 2, 2)
        mixed = layout(mesh, tile_tokens=16, keep="input", homes="host")
        jobs[family] = runs.DEFAULTS | probes.probe(
            model, rows, tmp_path / f"{family} out", layout=mixed
        )
    ranks.run_all(4, tmp_path, jobs.values())
    for family, job in jobs.items():
        loss, gradients = probes.probed(job)
        expected = reference.loss_and_gradients(reference.load(job["model_name_or_path"]), rows)
        assert loss == pytest.approx(expected[0], abs=tolerance.LOSS), family
        tolerance.assert_tensors_close(gradients, expected[1], tolerance.GRADIENT)


@pytest.mark.parametrize(
    "method",
    sums.first_is_quick([{}, {"use_peft": True, "lora_target_modules": "all-linear"}]),
    ids=["full", "lora"],
)
def test_a_checkpoint_resumes_on_any_other_layout(train, cases, tmp_path, method):
    options = (
        runs.DEFAULTS
        | method
        | {
            "model_name_or_path": cases["packed"][0],
            "dataset": tiny.rows(),
            "eval_dataset": tiny.rows([9, 40], seed=1),
            "batch_size": 3,
            "learning_rate": 1e-3,
            "lr_scheduler_type": "constant",
            "save_strategy": "steps",
            "save_steps": 1,
        }
    )
    unbroken = train(max_steps=5, **options)
    options |= {"output_dir": tmp_path / "moved", "resume_from_checkpoint": "auto"}
    train(max_steps=1, **options)
    layouts = {
        2: layout((1, 2, 2), replicated_layers=0),
        3: layout((1, 1, 4)),
        4: layout((4, 1, 1), replicated_layers=1),
    }
    ranks.run_all(
        4, tmp_path, [options | {"max_steps": n, "layout": each} for n, each in layouts.items()]
    )
    moved = train(max_steps=5, **options)

    assert moved.logged("loss") == pytest.approx(unbroken.logged("loss"), abs=tolerance.LATER_LOSS)
    assert moved.logged("eval_loss")[3] == pytest.approx(
        unbroken.logged("eval_loss")[1], abs=tolerance.LATER_LOSS
    )
    start = runs.read_weights(unbroken.folder / "checkpoint-1")
    changes = (runs.changes(start, run.weights) for run in (moved, unbroken))
    tolerance.assert_tensors_close(*changes, tolerance.UPDATE)


def test_a_run_resumed_on_its_own_layout_ends_on_the_same_bits(model, tmp_path):
    options = runs.DEFAULTS | {
        "model_name_or_path": model,
        "dataset": tiny.rows(),
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
        "context_parallel": 2,
    }
    first, again = tmp_path / "first", tmp_path / "again"
    resumed = {"output_dir": again, "resume_from_checkpoint": first / "checkpoint-2"}
    ranks.run_all(2, tmp_path, [options | {"output_dir": first}, options | resumed])
    tolerance.assert_same_bits(runs.read_weights(again), runs.read_weights(first))


@pytest.mark.parametrize("devices", sums.first_is_quick([2, 4, 7]))
def test_every_device_adds_context(tmp_path, devices):
    options = runs.DEFAULTS | {
        "model_name_or_path": tiny.write_model(tmp_path / "model", **NARROW),
        "device_memory": BUDGET,
        "offload": "none",
        "batch_size": 1,
    }
    alone = longtune.plan(max_length=2, **options)
    assert 4 * 4 * alone["parameters"] < BUDGET / 10
    longest = longtune.plan(max_length=2, devices=devices, **options)["longest_length"]
    assert longest >= 0.9 * devices * alone["longest_length"]

    options |= {"dataset": tiny.rows([longest]), "max_steps": 1, "output_dir": tmp_path / "out"}
    with pytest.raises(longtune.DoesNotFitError):
        longtune.sft(**options)
    ranks.run_all(devices, tmp_path, [options])
    run = json.loads((tmp_path / "out" / "run.json").read_text())
    peaks = [rank["arena_peak_bytes"] for rank in run["measured"]]
    assert peaks == [run["plan"]["device"]["arena_bytes"]] * devices
    assert 0.99 * BUDGET < peaks[0] <= BUDGET


def test_each_rank_holds_only_its_shard_of_the_weights(model):
    def stored(devices):
        parts = longtune.plan(
            model_name_or_path=model,
            max_length=64,
            devices=devices,
            tensor_parallel=1,
            offload="none",
            layout={"replicated_layers": 0},
        )["device"]["parts"]
        return parts["weights"] + parts["gradients"] + parts["optimizer"]

    assert stored(7) < 1.05 * stored(1) / 7


@pytest.mark.slow
def test_a_step_has_samples_for_every_device(train):
    run = train(
        dataset=iter(tiny.rows([9] * 12)),
        devices=2,
        per_device_train_batch_size=3,
        num_train_epochs=1,
    )
    assert run.logged("tokens") == [2 * 3 * 9] * 2
    assert len(run.result["measured"]) == run.result["plan"]["devices"] == 2


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (
            ["--devices=7", "--context_parallel=4"],
            "nearest possible choice is context 7, or context 1",
        ),
        (
            ["--devices=4", "--tensor_parallel=4"],
            "at most 2. The nearest possible choice is tensor 2",
        ),
        (["--devices=2", "--context_parallel=2", '--layout={"context": 1}'], "--layout has 1"),
    ],
)
def test_an_impossible_mesh_is_refused(command, job, words, named):
    command("plan", "sft", *job, *words).assert_refused(named)
