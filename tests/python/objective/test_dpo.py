"""DPO has the loss and gradients of float64, follows TRL, and computes its reference once."""

import functools
import math
import shutil

import pytest
import torch
import transformers

import longtune
import probes
import ranks
import reference
import runs
import sums
import tiny
import tolerance

PAIRS = tiny.pairs()
BETA = 0.1
ROWS = {"whole step": 400, "whole pairs": 90, "half a pair": 50}
TRL_NAMES = [
    "rewards/chosen",
    "rewards/rejected",
    "rewards/accuracies",
    "rewards/margins",
    "logps/chosen",
    "logps/rejected",
]
TEXTS = [
    (f"Is {n} even? ", *("Yes.", "No, it is odd.")[:: 1 if n % 2 == 0 else -1]) for n in range(7)
]
CHATS = [
    {"prompt": tiny.conversation(prompt)}
    | {
        key: tiny.conversation(prompt, answer)[1:]
        for key, answer in zip(("chosen", "rejected"), answers, strict=True)
    }
    for prompt, *answers in TEXTS
]
STRINGS = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in TEXTS]


@pytest.fixture
def dpo(model, out):
    return functools.partial(
        runs.train,
        "dpo",
        model_name_or_path=model,
        dataset=PAIRS,
        output_dir=out,
        overwrite_output_dir=True,
    )


class SecondStep:
    """At the first step the model is its own reference, which would hide most faults."""

    def __init__(self, model, adapter, folder, loss_type="sigmoid", **more):
        first = probes.probe(
            model, PAIRS, folder / "first", adapter=adapter, loss_type=loss_type, beta=BETA, **more
        )
        first |= {"lr_scheduler_type": "constant", "lora_dropout": 0.5}
        rate = {"sigmoid": 0.01, "hinge": 0.006, "ipo": 0.001}[loss_type]
        runs.train("dpo", **first | {"learning_rate": rate})
        self.checkpoint = folder / "first" / "checkpoint-1"
        self._options = (
            runs.DEFAULTS | first | {"max_steps": 2, "resume_from_checkpoint": self.checkpoint}
        )
        moved = (
            reference.load(model, self.checkpoint) if adapter else reference.load(self.checkpoint)
        )
        self.loss, self.gradients = reference.preference_loss_and_gradients(
            moved.eval(), reference.load(model, adapter), PAIRS, loss_type, BETA
        )
        assert self.loss < 0.95 * runs.logged(folder / "first", "loss")[0]

    def options(self, output_dir, **layout):
        return self._options | {"output_dir": output_dir, "layout": {"tile_tokens": 16} | layout}

    def found_in(self, folder):
        moved = runs.changes(
            runs.read_weights(self.checkpoint), runs.read_weights(folder / "checkpoint-2")
        )
        return runs.logged(folder, "loss")[0], {
            name: change / -probes.PROBING_RATE for name, change in moved.items()
        }

    def check(self, folder, record):
        loss, gradients = self.found_in(folder)
        assert loss == pytest.approx(self.loss, abs=tolerance.LOSS)
        tolerance.assert_tensors_close(gradients, self.gradients, tolerance.GRADIENT)
        record("loss_error", abs(loss - self.loss))
        record(
            "error",
            max(tolerance.relative_error(gradients[n], g) for n, g in self.gradients.items()),
        )


@pytest.mark.each_value_once
@pytest.mark.parametrize("loss_type", ["sigmoid", "hinge", "ipo"])
def test_loss_and_gradients(model, adapter_or_none, tmp_path, record_property, loss_type):
    step = SecondStep(model, adapter_or_none, tmp_path, loss_type)
    for name, row in ROWS.items():
        longtune.dpo(**step.options(tmp_path / name, row_tokens=row))
        step.check(tmp_path / name, record_property)


@pytest.mark.parametrize(
    "cases", sums.in_one_launch(["full", "lora"], ["data", "context", "tensor"], ROWS.values())
)
def test_loss_and_gradients_on_three_ranks(tmp_path, record_property, cases):
    model = tiny.write_model(tmp_path / "model", **tiny.FAMILIES["llama-ungrouped"])
    adapters = {"full": None, "lora": tiny.write_adapter(tmp_path / "adapter", model)}
    steps = {name: SecondStep(model, some, tmp_path / name) for name, some in adapters.items()}
    jobs = [
        (step, step.options(tmp_path / f"{name} {axis} {row}", row_tokens=row, **{axis: 3}))
        for name, axis, row in cases
        for step in [steps[name]]
    ]
    ranks.run_all(3, tmp_path, [{"command": "dpo"} | options for _, options in jobs])
    for step, options in jobs:
        step.check(options["output_dir"], record_property)


@pytest.mark.parametrize("row", sums.first_is_quick([90, 50]))
def test_on_a_gpu_it_is_as_close_as_the_cpu_in_bfloat16(gpu, gpu_model, tmp_path, row):
    def gradients(name, **options):
        job = probes.probe(
            gpu_model,
            PAIRS,
            tmp_path / name,
            layout={"tile_tokens": 32, "row_tokens": row},
            **options,
        )
        runs.train("dpo", **job)
        return probes.probed(job)[1]

    start = reference.load(gpu_model)
    _, exact = reference.preference_loss_and_gradients(start, start, PAIRS, "sigmoid", BETA)
    tolerance.assert_as_close_as(
        gradients("gpu", device="cuda"), gradients("cpu", device="cpu", dtype="bfloat16"), exact
    )


@pytest.mark.parametrize(
    ("rows", "loss_type"), [(CHATS, "sigmoid"), (STRINGS, "hinge"), sums.slow(STRINGS, "ipo")]
)
def test_ten_steps_follow_trl(dpo, model, tmp_path, record_property, rows, loss_type):
    import datasets  # The GPU tests of this file must run without these two.
    import trl

    shared = {
        "max_steps": 10,
        "per_device_train_batch_size": 2,
        "learning_rate": 3e-4,
        "loss_type": loss_type,
        "bf16": False,
    }
    load = functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained, model, dtype=torch.float32
    )
    peer = trl.DPOTrainer(
        load(),
        load(),
        trl.DPOConfig(
            output_dir=str(tmp_path / "trl"),
            use_cpu=True,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **shared,
        ),
        train_dataset=datasets.Dataset.from_list(rows),
    )
    peer.train()
    run = dpo(dataset=rows, **shared)
    for name in ["loss", *TRL_NAMES]:
        expected = [line[name] for line in peer.state.log_history if name in line]
        first = name == "rewards/accuracies"  # At the first step, rounding breaks the tie.
        assert run.logged(name)[first:] == pytest.approx(
            expected[first:], abs=tolerance.TRL_LOSS
        ), name
    assert max(run.logged("rewards/margins")) > 0.1


@pytest.mark.parametrize(
    ("rows", "same"),
    [
        (CHATS, lambda row: {key: row["prompt"] + row[key] for key in ("chosen", "rejected")}),
        (
            CHATS,
            lambda row: (
                {"prompt": "repeated"} | {k: row["prompt"] + row[k] for k in ("chosen", "rejected")}
            ),
        ),
        (CHATS, lambda row: row | {"prompt": row["prompt"][0]["content"]}),
        (
            [row | {"chosen": row["chosen"] + row["prompt"] + row["chosen"]} for row in CHATS],
            lambda row: row | {"prompt": row["prompt"][0]["content"]},
        ),
        (CHATS, lambda row: row | {key: row[key][0]["content"] for key in ("chosen", "rejected")}),
        (
            CHATS,
            lambda row: {
                "real": row["prompt"] + row["chosen"],
                "generated": row["prompt"] + row["rejected"],
            },
        ),
        (
            [{"prompt": "Sky is", "chosen": " blue", "rejected": " green"}],
            lambda _: {"chosen": "Sky is blue", "rejected": "Sky is green"},
        ),
    ],
)
def test_other_shapes_of_a_pair_give_the_same_tokens(dpo, rows, same):
    def scores(data):
        run = dpo(dataset=data, max_steps=1)
        return [run.logged(key) for key in ("tokens", "logps/chosen", "logps/rejected")]

    assert scores([same(row) for row in rows]) == scores(rows)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, lambda prompt, answer: (prompt, answer[:10])),
        (
            {"truncation_mode": "keep_end"},
            lambda prompt, answer: (prompt[len(answer) - 30 :], answer),
        ),
        ({"max_prompt_length": 8}, lambda prompt, answer: (prompt[-8:], answer[:22])),
    ],
)
def test_a_long_pair_is_cut(dpo, model, options, kept):
    [pair] = tiny.pairs([(20, 25, 25)])
    prompt, answer = kept(pair["prompt_ids"], pair["chosen_ids"])
    expected, _ = reference.log_probabilities(
        reference.load(model), [pair | {"prompt_ids": prompt, "chosen_ids": answer}]
    )
    run = dpo(dataset=[pair], max_steps=1, max_length=30, **options)
    assert run.logged("logps/chosen") == pytest.approx(
        [expected[0, 0].item()], rel=tolerance.FLOAT32_ROUNDING
    )


def test_a_pair_that_cutting_leaves_no_answer_is_dropped_and_counted(dpo, capfd):
    assert dpo(max_steps=1, max_length=20).logged("tokens") == [40 + 5 + 40]
    assert "dropped 1 pair" in capfd.readouterr().out


def test_evaluation_has_its_own_reference(dpo):
    run = dpo(
        dataset=PAIRS,
        eval_dataset=PAIRS[::-1],
        batch_size=4,
        max_steps=3,
        eval_steps=1,
        learning_rate=1e-4,
    )
    for name in ["loss", *TRL_NAMES]:
        assert run.logged(f"eval_{name}")[:-1] == pytest.approx(run.logged(name)[1:], abs=1e-4)
    assert run.logged("loss")[0] == pytest.approx(math.log(2))
    runs.assert_peak_is_the_plan(run)


@pytest.mark.parametrize("looks", [10, 40, 110])
def test_a_stop_at_any_point_resumes_to_the_same_bits(dpo, out, tmp_path, stop_after, capfd, looks):
    options = {
        "dataset": PAIRS * 2,
        "eval_dataset": PAIRS[:3],
        "batch_size": 2,
        "max_steps": 4,
        "logging_steps": 3,
        "learning_rate": 1e-3,
        "shuffle": True,
        "overwrite_output_dir": False,
        "layout": {"row_tokens": 200, "tile_tokens": 200},
    }
    unbroken = dpo(output_dir=tmp_path / "unbroken", **options)
    stop_after(looks)
    with pytest.raises(longtune.StoppedError, match="saved"):
        dpo(**options)
    stop_after(None)
    resumed = dpo(resume_from_checkpoint=True, **options)
    tolerance.assert_same_bits(resumed.weights, unbroken.weights)
    for name in ("loss", "rewards/margins", "eval_loss"):
        assert resumed.logged(name) == unbroken.logged(name)
    assert not (out / "reference.bin").exists()


def test_the_reference_pass_goes_on_where_it_stopped_and_only_for_the_same_model(
    dpo, out, tmp_path, stop_after, capfd
):
    options = {
        "dataset": PAIRS * 5,
        "batch_size": 2,
        "max_steps": 1,
        "resume_from_checkpoint": "auto",
        "overwrite_output_dir": False,
    }
    stop_after(100)
    with pytest.raises(longtune.StoppedError, match="before the first step saved"):
        dpo(**options)
    stop_after(None)
    shutil.copytree(out, tmp_path / "copy")
    dpo(**options)
    assert "had scored" in capfd.readouterr().out
    other = tiny.write_model(
        tmp_path / "other", attention_bias=True, mlp_bias=True, stored=torch.bfloat16
    )
    run = dpo(model_name_or_path=other, output_dir=tmp_path / "copy", **options)
    assert "had scored" not in capfd.readouterr().out
    assert run.logged("loss") == pytest.approx([math.log(2)])


def test_a_checkpoint_without_its_whole_reference_is_refused(dpo, out):
    dpo(max_steps=1, save_strategy="steps")
    path = out / "checkpoint-1" / "reference.bin"
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(longtune.InputError, match=r"reference\.bin does not match its checksum"):
        dpo(max_steps=2, resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (STRINGS[0] | {"rejected": " "}, ["'rejected' is empty", "prompt's 11"]),
        (
            CHATS[0] | {"chosen": tiny.conversation("", "")[1:]},
            ["'chosen' is empty", "prompt's 29"],
        ),
        (PAIRS[0] | {"chosen_ids": []}, ["no token of its own", "prompt's 9"]),
        ({"prompt": "?", "chosen": "Yes."}, ["'rejected' is missing"]),
        ({"chosen": "Yes.", "rejected": "No."}, ["share no start"]),
        (CHATS[0] | {"chosen": "Yes."}, ["both be strings"]),
        ({"text": "Plain."}, ["'chosen' with 'rejected'"]),
    ],
)
def test_a_bad_pair_is_refused_with_its_line(command, job, tmp_path, row, named):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", [STRINGS[0], row])
    command("dpo", *job, f"--dataset_name={data}").assert_refused("pairs.jsonl, line 2", *named)
