"""Steps, schedules, logs and evaluation follow torch.optim and Transformers' Trainer."""

import itertools
import statistics

import pytest
import torch

import reference
import runs
import tiny
import tolerance

ROWS = tiny.rows()
TWO_EPOCHS = [ROWS[:2], ROWS[2:4], ROWS[4:]] * 2
HELD_BACK = tiny.rows([9, 90, 17], seed=1)

RULES = {
    "adamw": {"learning_rate": 3e-3},
    "adamw-tuned": {
        "optim": "adamw_torch_fused",
        "learning_rate": 3e-3,
        "adam_beta1": 0.7,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.5,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
    },
    "rmsprop": {"optim": "rmsprop", "learning_rate": 3e-4},
    "rmsprop-decay": {"optim": "rmsprop", "learning_rate": 3e-4, "weight_decay": 0.01},
    "sgd-decay": {"optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.1, "max_grad_norm": 0},
    "sgd-clipped": {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0.2},
    "sgd-below-the-clip": {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 1000},
}


@pytest.mark.each_value_once
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_two_epochs_with_short_last_batches_follow_torch(train, model, adapter_or_none, rule):
    run = train(adapter=adapter_or_none, batch_size=2, num_train_epochs=2, **rule)

    expected = reference.load(model, adapter_or_none)
    log = reference.train(expected, TWO_EPOCHS, **rule)
    losses, norms = ([line[key] for line in log] for key in ("loss", "grad_norm"))
    assert run.logged("loss") == pytest.approx(losses, abs=tolerance.LATER_LOSS)
    assert run.logged("grad_norm") == pytest.approx(norms, rel=tolerance.GRADIENT)
    start = runs.read_weights(adapter_or_none or model)
    tolerance.assert_tensors_close(
        runs.changes(start, run.weights),
        runs.changes(start, reference.trained(expected)),
        tolerance.UPDATE,
    )


@pytest.mark.parametrize("optim", ["adamw_torch", "rmsprop", "sgd"])
def test_biases_and_norms_get_no_decay(train, optim):
    plain, decayed = (
        train(optim=optim, max_steps=1, learning_rate=0.01, weight_decay=decay).weights
        for decay in (0, 1)
    )
    untouched = {name for name in plain if torch.equal(plain[name], decayed[name])}
    assert untouched == {name for name in plain if "norm" in name or "bias" in name}


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize(
    "name", ["linear", "cosine", "constant", "constant_with_warmup", "polynomial", "inverse_sqrt"]
)
def test_schedules_equal_transformers(train, name, warmup):
    run = train(lr_scheduler_type=name, warmup_steps=warmup, max_steps=8, batch_size=1)
    assert run.logged("learning_rate") == pytest.approx(reference.rates(name, 2e-5, warmup, 8))


@pytest.mark.parametrize("option", ["warmup_ratio", "warmup_steps"])
def test_a_share_of_warm_up_is_rounded_up(train, option):
    run = train(max_steps=8, batch_size=1, **{option: 0.3})
    assert run.logged("learning_rate") == pytest.approx(reference.rates("linear", 2e-5, 3, 8))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 3),
        ({"batch_size": 2}, 9),
        ({"batch_size": 2, "num_train_epochs": 1.5}, 5),
        ({"batch_size": 2, "num_train_epochs": 1, "max_steps": 7}, 7),
        ({"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}, 6),
        ({"per_device_train_batch_size": 1, "batch_size": 5}, 3),
    ],
    ids=str,
)
def test_the_number_of_steps(train, options, steps):
    assert train(**options).logged("step") == list(range(1, steps + 1))


def test_a_log_line_covers_the_steps_since_the_line_before(train):
    each, thirds = (train(batch_size=1, max_steps=6, logging_steps=n) for n in (1, 3))
    losses = each.logged("loss")
    assert each.logged("tokens") == [*tiny.LENGTHS, tiny.LENGTHS[0]]
    assert thirds.logged("step") == [3, 6]
    assert thirds.logged("loss") == pytest.approx(
        [statistics.mean(losses[:3]), statistics.mean(losses[3:])]
    )
    assert thirds.logged("tokens") == [70 + 5 + 33, 2 + 49 + 70]
    assert thirds.logged("grad_norm") == each.logged("grad_norm")[2::3]


def test_the_seed_decides_the_order_the_dropout_and_the_new_adapter(train):
    first, again, other = (
        train(use_peft=True, shuffle=True, batch_size=1, max_steps=5, seed=seed)
        for seed in (1, 1, 2)
    )
    tolerance.assert_same_bits(again.weights, first.weights)
    assert other.logged("tokens") != first.logged("tokens")
    assert not any(torch.equal(other.weights[name], w) for name, w in first.weights.items())


def test_a_new_adapter_starts_as_the_model_and_learns(train, model):
    losses = train(use_peft=True, max_steps=6, learning_rate=0.01).logged("loss")
    unchanged = reference.loss(reference.load(model), ROWS)
    assert losses[0] == pytest.approx(unchanged, abs=tolerance.LOSS)
    assert all(later < earlier for earlier, later in itertools.pairwise(losses))


def test_dropout_differs_by_step_and_is_off_in_evaluation(train, model, adapter):
    run = train(adapter=adapter, lora_dropout=0.5, learning_rate=0, eval_dataset=ROWS)
    plain = reference.loss(reference.load(model, adapter), ROWS)
    assert run.logged("eval_loss") == pytest.approx([plain] * 3, abs=tolerance.LOSS)
    for one, other in itertools.combinations([plain, *run.logged("loss")], 2):
        assert abs(one - other) > tolerance.LOSS


@pytest.mark.parametrize("keep", ["attention", "input"])
def test_recomputing_repeats_the_dropout(train, adapter, keep):
    sizes = {"tile_tokens": 16, "row_tokens": 80}
    kept, recomputed = (
        train(adapter=adapter, lora_dropout=0.3, learning_rate=0.01, layout={**sizes, "keep": one})
        for one in ("all", keep)
    )
    tolerance.assert_same_bits(recomputed.weights, kept.weights)


def test_a_loss_that_is_not_finite_ends_the_run_and_saves_no_model(command, job, out):
    outcome = command(
        "sft", *job, "--max_steps=5", "--optim=sgd", "--learning_rate=1e38", "--max_grad_norm=0"
    )
    outcome.assert_refused("--learning_rate", code=1)
    assert not (out / "model.safetensors").exists()


@pytest.mark.parametrize(
    "data",
    [
        {"eval_dataset": HELD_BACK},
        {"dataset": {"train": ROWS, "validation": ROWS, "test": HELD_BACK}},
        {"dataset": {"train": ROWS, "validation": HELD_BACK}},
        {"dataset": {"train": ROWS, "test": ROWS, "dev": HELD_BACK}, "dataset_test_split": "dev"},
    ],
    ids=["eval_dataset", "test", "validation", "named"],
)
def test_evaluation_gives_the_trained_models_mean_over_tokens(train, data):
    run = train(eval_strategy="epoch", num_train_epochs=1, batch_size=2, learning_rate=0.01, **data)
    expected = reference.loss(reference.load(run.folder), HELD_BACK)
    assert run.logged("eval_loss") == pytest.approx([expected], abs=tolerance.LOSS)


def test_without_a_test_split_a_row_is_held_out_and_not_trained(train, model, capsys):
    run = train(eval_strategy="epoch", num_train_epochs=1, batch_size=1, learning_rate=0)
    [held] = [row for row in ROWS if len(row["input_ids"]) not in run.logged("tokens")]
    expected = reference.loss(reference.load(model), [held])
    assert run.logged("eval_loss") == pytest.approx([expected], abs=tolerance.LOSS)
    assert "holds out 1 of its 5 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"eval_strategy": "no"}, []),
        ({"eval_strategy": "epoch"}, [3, 6]),
        ({"eval_strategy": "steps", "eval_steps": 2}, [2, 4, 6]),
        ({"eval_strategy": "steps", "logging_steps": 3}, [3, 6]),
    ],
    ids=str,
)
def test_when_evaluation_runs(train, options, steps):
    run = train(eval_dataset=HELD_BACK, batch_size=2, num_train_epochs=2, **options)
    assert [line["step"] for line in run.result["metrics"] if "eval_loss" in line] == steps


def test_evaluating_does_not_change_training(train):
    options = {"use_peft": True, "batch_size": 2, "layout": {"tile_tokens": 16, "row_tokens": 96}}
    evaluated = train(eval_dataset=HELD_BACK, eval_steps=1, **options)
    tolerance.assert_same_bits(evaluated.weights, train(**options).weights)
