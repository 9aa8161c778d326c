"""Self-play: ready pairs, the whole loop, and the reference code's own files."""

import functools
import json

import pytest
import yaml

import longtune
import ranks
import runs
import tiny
import tolerance

EXAMPLES = [
    {"messages": tiny.conversation(f"Count to {n}.", " ".join("123456"[:n]))} for n in range(1, 7)
]
READY = [
    {"real": row["messages"], "generated": tiny.conversation(row["messages"][0]["content"], "No.")}
    for row in EXAMPLES
]
LOOP = {
    "dataset": EXAMPLES,
    "iterations": 3,
    "max_new_tokens": 5,
    "batch_size": 4,
    "num_train_epochs": 1,
    "learning_rate": 1e-4,
    "warmup_ratio": 0,
}


@pytest.fixture
def spin(model, out):
    return functools.partial(runs.train, "spin", model_name_or_path=model, output_dir=out)


def pairs_of(folder, iteration, name="train"):
    return runs.read_rows(folder / f"iteration-{iteration}" / "data" / f"{name}.jsonl")


def test_ready_pairs_are_trained_as_by_dpo_with_the_reference_codes_defaults(spin, model, tmp_path):
    defaults = {
        "optim": "rmsprop",
        "learning_rate": 5e-7,
        "warmup_ratio": 0.1,
        "max_length": 1024,
        "max_prompt_length": 512,
    }
    rows = [*READY, {key: tiny.conversation("x" * 900, key * 99) for key in ("real", "generated")}]
    dpo = runs.train(
        "dpo", model_name_or_path=model, dataset=rows, output_dir=tmp_path / "dpo", **defaults
    )
    tolerance.assert_same_bits(spin(dataset=rows).weights, dpo.weights)


@pytest.mark.parametrize("lora", [False, True])
def test_each_iteration_trains_on_its_own_answers_and_the_last_ones(
    spin, model, out, tmp_path, lora
):
    rates, betas = [1e-4, 3e-5, 1e-5], [0.1, 0.2, 5]
    run = spin(
        **LOOP | {"temperature": 0, "learning_rate": rates, "beta": "0.1,0.2,5", "use_peft": lora}
    )
    start = {"model_name_or_path": model}
    for iteration in range(3):
        path = tmp_path / f"answers-{iteration}.jsonl"
        longtune.generate(dataset=EXAMPLES, output_file=path, max_new_tokens=5, **start)
        pairs = pairs_of(out, iteration)
        assert [pair["real"] for pair in pairs] == [row["messages"] for row in EXAMPLES]
        assert [pair["generated"][-1]["content"] for pair in pairs] == runs.completions(path)

        both = pairs_of(out, iteration - 1) + pairs if iteration else pairs
        alone = {
            "dataset": both,
            "iterations": None,
            "learning_rate": rates[iteration],
            "beta": betas[iteration],
        }
        by_hand = spin(
            **LOOP | alone | start, use_peft=lora, output_dir=tmp_path / f"by-hand-{iteration}"
        )
        kept = out / f"iteration-{iteration}" / "model"
        tolerance.assert_same_bits(runs.read_weights(kept), by_hand.weights)
        start |= {"adapter" if lora else "model_name_or_path": kept}
    tolerance.assert_same_bits(run.weights, by_hand.weights)
    assert run.logged("iteration") == [0, 0, 1, 1, 1, 2, 2, 2]


def test_it_resumes_from_any_point_to_the_same_bits(spin, out, tmp_path, stop_after):
    options = LOOP | {"eval_dataset": EXAMPLES[:2], "generation_batch_size": 1, "iterations": 2}
    unbroken = spin(output_dir=tmp_path / "unbroken", **options)
    messages = []
    while not (out / "run.json").exists():
        stop_after(70 if messages else 15)
        try:
            spin(resume_from_checkpoint=bool(messages), **options)
        except longtune.StoppedError as error:
            messages.append(str(error))
        assert len(messages) < 40
    for point in ("answers in", "before the first step", "with step"):
        assert any(point in message for message in messages), messages
    tolerance.assert_same_bits(runs.read_weights(out), unbroken.weights)
    assert runs.logged(out, "eval_loss") == unbroken.logged("eval_loss")
    assert pairs_of(out, 1, "test") == pairs_of(unbroken.folder, 1, "test")


def test_a_finished_loop_can_be_extended_but_not_changed(spin, out):
    spin(**LOOP | {"iterations": 1})
    with pytest.raises(longtune.InputError, match=r"not empty.*--resume_from_checkpoint"):
        spin(**LOOP)
    with pytest.raises(longtune.InputError, match="change of prompts"):
        spin(**LOOP | {"dataset": EXAMPLES[1:]}, resume_from_checkpoint=True)
    assert set(spin(**LOOP, resume_from_checkpoint=True).logged("iteration")) == {0, 1, 2}
    spin(**LOOP | {"iterations": 1, "dataset": iter(EXAMPLES[1:])}, overwrite_output_dir=True)
    assert [path.name for path in out.glob("iteration-*")] == ["iteration-0"]
    assert len(pairs_of(out, 0)) == len(EXAMPLES) - 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"temperature": 0.5}, "change of --temperature"),
        ({"use_peft": True}, "change of method"),
        ({"iterations": 1}, "gone past 1 iteration"),
        (
            {"dataset": [{"messages": row["generated"]} for row in READY]},
            "line 1 is no answer to that row",
        ),
    ],
)
def test_a_refused_resume_leaves_the_log(spin, out, change, named):
    log = spin(**LOOP | {"iterations": 2}).logged("loss")
    with pytest.raises(longtune.InputError, match=named):
        spin(**LOOP | change, resume_from_checkpoint=True)
    assert runs.logged(out, "loss") == log


def test_it_removes_neither_its_inputs_nor_another_runs_checkpoints(spin, out, tmp_path):
    spin(**LOOP | {"iterations": 1})
    kept = out / "iteration-0"
    for inside in (
        {"model_name_or_path": kept / "model"},
        {"dataset": None, "dataset_name": kept / "data"},
    ):
        with pytest.raises(longtune.InputError, match="which is read"):
            spin(**LOOP | inside, overwrite_output_dir=True)
    other = spin(dataset=READY, max_steps=1, save_strategy="steps", output_dir=tmp_path / "other")
    with pytest.raises(longtune.InputError, match="another kind of run"):
        spin(**LOOP, output_dir=other.folder, resume_from_checkpoint=True)
    assert runs.checkpoints(other.folder) == [1]


def test_an_automatic_start_keeps_iterations_that_are_not_its_own(spin, out):
    (out / "iteration-3").mkdir(parents=True)
    with pytest.raises(longtune.InputError, match="holds iteration-3"):
        spin(**LOOP, resume_from_checkpoint="auto")
    assert (out / "iteration-3").is_dir()


def test_every_iteration_holds_out_the_same_prompts(spin, capfd):
    rows = [{"prompt": f"{n}: ", "completion": " Done."} for n in range(39)]
    spin(**LOOP | {"dataset": rows, "iterations": 2, "max_steps": 1}, do_eval=True)
    said = capfd.readouterr().out
    assert "holds out 1 of its 39 rows" in said
    assert "holds out 2 of its 78 rows" in said


def test_plain_strings_long_prompts_and_a_hold_out(spin, out, capfd):
    rows = [{"prompt": f"{n}: " + "x" * 9 * n, "completion": " Done."} for n in range(6)]
    run = spin(**LOOP | {"dataset": rows, "iterations": 2}, max_length=32, do_eval=True)
    said = capfd.readouterr().out
    assert "Only the last 16 tokens of 3 long prompts" in said
    assert len(run.logged("eval_rewards/margins")) == 2
    assert [(pair["prompt"], pair["real"]) for pair in pairs_of(out, 1)] == [
        tuple(row.values()) for row in rows
    ]


def test_two_ranks_play_as_one_does(spin, model, tmp_path):
    options = LOOP | {"iterations": 2, "optim": "sgd", "learning_rate": 1e-3}
    alone = spin(**options)
    both = tmp_path / "both"
    ranks.run_all(
        2,
        tmp_path,
        [
            runs.DEFAULTS
            | options
            | {"command": "spin", "model_name_or_path": model, "output_dir": both}
        ],
    )
    assert pairs_of(both, 1) == pairs_of(alone.folder, 1)
    assert runs.logged(both, "loss") == pytest.approx(
        alone.logged("loss"), abs=tolerance.LATER_LOSS
    )


def test_the_reference_codes_files_work(command, model, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        for split in ("train", "test"):
            tiny.write_rows(tmp_path / name / f"{split}.jsonl", READY)
    config = {
        "model_name_or_path": str(model),
        "dataset_mixer": {"first": 1.0, "second": 0.5},
        "dataset_splits": ["train", "test"],
        "preprocessing_num_workers": 12,
        "bf16": True,
        "beta": 0.1,
        "do_eval": False,
        "evaluation_strategy": "no",
        "eval_steps": 100,
        "gradient_accumulation_steps": 1,
        "gradient_checkpointing": True,
        "hub_model_id": "name",
        "learning_rate": 5e-7,
        "log_level": "info",
        "logging_steps": 10,
        "lr_scheduler_type": "linear",
        "max_length": 1024,
        "max_prompt_length": 512,
        "num_train_epochs": 1,
        "optim": "rmsprop",
        "output_dir": "outputs",
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 4,
        "push_to_hub": False,
        "save_strategy": "epoch",
        "save_total_limit": None,
        "seed": 42,
        "warmup_ratio": 0.1,
    }
    accelerate = {
        "compute_environment": "LOCAL_MACHINE",
        "debug": False,
        "deepspeed_config": {"zero_stage": 3, "zero3_init_flag": True},
        "distributed_type": "DEEPSPEED",
        "downcast_bf16": "no",
        "machine_rank": 0,
        "main_training_function": "main",
        "mixed_precision": "bf16",
        "num_machines": 1,
        "num_processes": 8,
        "rdzv_backend": "static",
        "same_network": True,
        "tpu_env": [],
        "tpu_use_cluster": False,
        "tpu_use_sudo": False,
        "use_cpu": False,
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "zero3.yaml").write_text(yaml.safe_dump(accelerate))
    line = "spin config.yaml --config zero3.yaml --num_processes=1 --num_train_epochs=3"
    line += " --output_dir=outputs/iter0"

    outcome = command(*line.split())
    assert (outcome.code, outcome.err) == (0, "")
    assert "read 9 rows" in outcome.out
    assert outcome.out.count("The planner takes the place of") == 1
    assert runs.checkpoints(tmp_path / "outputs" / "iter0") == [2, 4, 6]
    assert (
        json.loads((tmp_path / "outputs" / "iter0" / "config.json").read_text())["dtype"]
        == "bfloat16"
    )
    command(*line.split(), "--push_to_hub").assert_refused("--push_to_hub")
    command(*line.split(), "--mixed_precision", "fp16").assert_refused("fp16", "bf16")


@pytest.mark.parametrize(
    ("row", "words", "named"),
    [
        (EXAMPLES[0], [], ["line 1", "--iterations"]),
        (
            {"messages": tiny.conversation("Hm?", "")},
            ["--iterations=1"],
            ["line 1", "empty", "prompt's 21"],
        ),
        ({"messages": tiny.conversation("Hm?")}, ["--iterations=1"], ["line 1", "empty"]),
        (
            READY[0] | {"generated": tiny.conversation("Count to 1.", "")},
            [],
            ["line 1", "'generated' is empty"],
        ),
        (EXAMPLES[0], ["--iterations=3", "--beta", "1", "2"], ["2 values for 3 iterations"]),
        (EXAMPLES[0], ["--iterations=1", "--max_prompt_length=1024"], ["no room for an answer"]),
    ],
)
def test_what_cannot_be_played_is_refused_before_anything_is_written(
    command, job, out, tmp_path, row, words, named
):
    data = tiny.write_rows(tmp_path / "examples.jsonl", [row])
    command("spin", *job, f"--dataset_name={data}", *words).assert_refused(*named)
    assert not out.exists()
