"""Ways in which well-known trainers have trained wrongly without an error.

Pitfalls 9 and 18 are in test_parity.py, 13 to 15 in test_row_encoder.py, and 2 and 17 in the C++
tests.
"""

import statistics

import pytest
import safetensors.torch
import torch
import transformers

import probes
import reference
import runs
import tiny
import tolerance
from probes import assert_parity

ONE_PACKED_ROW = {
    "packing": True,
    "max_length": 64,
    "batch_size": 1,
    "layout": {"tile_tokens": 16, "row_tokens": 64},
}


def test_pitfall_1_the_loss_is_divided_once_by_the_steps_tokens(model, out):
    rows = tiny.rows([64, 3])
    loaded = reference.load(model)
    mean_of_means = statistics.mean(reference.loss(loaded, [row]) for row in rows)
    assert abs(mean_of_means - reference.loss(loaded, rows)) > 100 * tolerance.LOSS

    apart = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    assert_parity(model, rows, out, layout={"row_tokens": 64}, **apart)


def test_pitfall_3_accumulating_equals_one_large_batch(train, model):
    options = {"dataset": tiny.rows([30, 25, 32, 20] * 2), "learning_rate": 3e-3}
    large = train(per_device_train_batch_size=4, layout={"row_tokens": 128}, **options)
    accumulated = train(
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        layout={"row_tokens": 32},
        **options,
    )
    assert accumulated.logged("learning_rate") == large.logged("learning_rate")
    start = runs.read_weights(model)
    tolerance.assert_tensors_close(
        runs.changes(start, accumulated.weights),
        runs.changes(start, large.weights),
        tolerance.UPDATE,
    )


def test_pitfall_4_adams_moments_are_float32_under_bfloat16(train):
    run = train(dtype="bfloat16", max_steps=2, save_strategy="steps")
    moments = safetensors.torch.load_file(run.folder / "checkpoint-2" / "optimizer.safetensors")
    assert len(moments) == 2 * len(run.weights)
    for name, moment in moments.items():
        assert moment.dtype == torch.float32
        assert not torch.equal(moment, moment.bfloat16().float()), name


def test_pitfall_5_many_tiny_updates_move_a_weight_of_one(train, own_model):
    weights = runs.read_weights(own_model)
    weights = {name: weight.clone() for name, weight in weights.items()}
    weights["model.norm.weight"].fill_(1)
    safetensors.torch.save_file(weights, own_model / "model.safetensors")
    run = train(
        model_name_or_path=own_model,
        dataset=tiny.rows([8]),
        dtype="bfloat16",
        learning_rate=tolerance.BFLOAT16_ROUNDING / 32,
        lr_scheduler_type="constant",
        max_steps=100,
    )
    assert (run.weights["model.norm.weight"] != 1).float().mean() > 0.5


def test_pitfall_6_changing_one_packed_sample_leaves_the_next_as_it_was(model, tmp_path):
    [second] = tiny.rows([23], tokens=range(50, 100))

    def gradient_of_its_tokens(name, rows):
        _, gradients = probes.loss_and_gradients(model, rows, tmp_path / name, **ONE_PACKED_ROW)
        return gradients["model.embed_tokens.weight"][50:100] * reference.trained_tokens(rows)

    alone = gradient_of_its_tokens("alone", [second])
    after_one, after_another = (
        gradient_of_its_tokens(f"{seed}", [*tiny.rows([37], seed=seed, tokens=range(50)), second])
        for seed in (1, 2)
    )
    assert torch.equal(after_one, after_another)
    assert tolerance.relative_error(after_one, alone) <= tolerance.GRADIENT


def test_pitfall_7_a_mask_of_ones_keeps_packed_samples_apart(model, out):
    rows = [row | {"attention_mask": [1] * len(row["labels"])} for row in tiny.rows([37, 23])]
    assert_parity(model, rows, out, **ONE_PACKED_ROW)


def test_pitfall_8_no_target_crosses_into_the_next_sample(model, out):
    # Every token has a label, so each sample's first could be taken for the target before it.
    rows = [tiny.row(row["input_ids"]) for row in tiny.rows([16, 16, 9, 2, 2])]
    assert_parity(model, rows, out, **ONE_PACKED_ROW)


def test_pitfall_16_a_cut_turn_keeps_the_mask_of_what_is_left(model, out):
    chat = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1 2 3 4 5 6"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt, answer = tokenizer(["[user]Count.</s>[assistant]", "1 2 3"])["input_ids"]
    left = tiny.row(prompt + answer, prompt=len(prompt))
    expected = reference.loss_and_gradients(reference.load(model), [left])
    options = {"assistant_only_loss": True, "max_length": len(prompt + answer)}
    assert_parity(model, [{"messages": chat}], out, expected=expected, **options)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_pitfall_19_the_reloaded_model_is_the_one_that_was_trained(train, tmp_path, tied):
    model = tiny.write_model(tmp_path / "model", tie_word_embeddings=tied)
    rows, rule = tiny.rows(), {"optim": "sgd", "learning_rate": 0.5}
    run = train(model_name_or_path=model, eval_dataset=rows, max_steps=3, **rule)

    reloaded, expected = reference.load(run.folder), reference.load(model)
    reference.train(expected, [rows] * 3, **rule)
    assert reference.loss(reloaded, rows) == pytest.approx(
        run.logged("eval_loss")[-1], abs=tolerance.LOSS
    )
    with torch.no_grad():
        logits = [reference.logits(one, rows[0]) for one in (reloaded, expected)]
    assert tolerance.relative_error(*logits) <= tolerance.GRADIENT


def test_pitfall_20_a_resumed_run_has_the_shuffle_of_its_own_epoch(train):
    lengths = list(range(2, 10))  # A step's token count names its sample.
    options = {"dataset": tiny.rows(lengths), "batch_size": 1, "shuffle": True}
    unbroken = train(save_strategy="steps", save_steps=11, **options)
    order = unbroken.logged("tokens")
    epochs = [order[:8], order[8:16], order[16:]]
    assert [sorted(epoch) for epoch in epochs] == [lengths] * 3
    assert len({tuple(epoch) for epoch in [lengths, *epochs]}) == 4

    resumed = train(resume_from_checkpoint=unbroken.folder / "checkpoint-11", **options)
    assert resumed.logged("tokens") == order[11:]
