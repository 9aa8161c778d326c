"""Training takes exactly the memory that was planned."""

import json
import subprocess

import pytest
import transformers

import longtune
import runs
import shapes
import sums
import tiny
import tolerance
from runs import assert_peak_is_the_plan

KIB = 1024
# Much memory for each token, and little arithmetic.
DEEP_AND_THIN = {
    "hidden_size": 256,
    "intermediate_size": 32,
    "num_hidden_layers": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


def arenas(plan):
    return plan["device"]["arena_bytes"] + plan["host"]["arena_bytes"]


@pytest.mark.each_value_once
@pytest.mark.parametrize("homes", ["device", "host", "disk"])
@pytest.mark.parametrize("keep", ["all", "attention", "input"])
def test_the_measured_peak_equals_the_plan(train, adapter_or_none, keep, homes):
    layout = {"tile_tokens": 16, "keep": keep, "homes": homes}
    assert_peak_is_the_plan(train(adapter=adapter_or_none, layout=layout))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_peft": True},
        {"dtype": "bfloat16"},
        {"backend": "torch"},
        {"optim": "sgd", "batch_size": 1},
        {"packing": True, "max_length": 80},
        {"eval_dataset": tiny.rows([200]), "save_strategy": "epoch"},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_plan_gives_the_plan_that_training_keeps_to(train, model, options):
    options = options | {"device_memory": "64MiB", "host_memory": "1TiB"}
    plan = longtune.plan(model_name_or_path=model, dataset=tiny.rows(), **runs.DEFAULTS | options)
    run = train(**options)
    assert_peak_is_the_plan(run)
    # The host's reserve is the interpreter's size at that moment.
    for key in ("fits", "length", "layout", "device", "disk", "step_seconds"):
        assert run.result["plan"][key] == plan[key]
    assert run.result["plan"]["host"]["parts"] == plan["host"]["parts"]


def test_a_plan_needs_only_a_config_and_a_length(command, tmp_path):
    transformers.LlamaConfig(**tiny.SHAPE).save_pretrained(tmp_path / "model")
    outcome = command("plan", "sft", "--model_name_or_path=model", "--max_length=100", "--json")
    plan = json.loads(outcome.out)
    assert outcome.code == 0
    assert plan.items() >= {"format": 1, "fits": True, "devices": 1, "length": 100}.items()
    assert plan.keys() >= {"longest_length", "layout", "host", "disk", "step_seconds", "advice"}
    assert plan["layout"].items() >= {"data": 1, "context": 1, "tensor": 1}.items()
    assert plan["device"]["reserve_bytes"] == 0
    assert sum(plan["device"]["parts"].values()) == plan["device"]["arena_bytes"]


def test_a_plans_layout_can_be_given_back(train, model):
    plan = longtune.plan(model_name_or_path=model, max_length=70, device_memory="2MiB")
    assert train(layout=plan["layout"]).result["plan"]["layout"] == plan["layout"]


def test_a_plan_that_does_not_fit_is_printed_and_exits_3(command, job):
    outcome = command("plan", "sft", *job, "--device_memory=10KiB", "--json")
    outcome.assert_refused("on the device", code=3)
    assert json.loads(outcome.out)["fits"] is False


@pytest.mark.parametrize("budget", ["--device_memory=10KiB", "--host_memory=1MiB"])
def test_a_job_that_does_not_fit_exits_3_before_reading_a_weight(
    command, job, own_model, out, budget
):
    (own_model / "model.safetensors").write_text("Reading this would exit 2.")
    outcome = command("sft", *job, "--model_name_or_path", own_model, budget)
    outcome.assert_refused("70 tokens", code=3)
    assert not out.exists()


def test_the_longest_length_trains_and_one_more_is_refused(train, model, adapter_or_none):
    options = {"adapter": adapter_or_none, "offload": "none", "batch_size": 1, "threads": 1}
    short = longtune.plan(model_name_or_path=model, max_length=2, **options)
    budget = options["device_memory"] = short["device"]["arena_bytes"] + 1024 * KIB
    longest = longtune.plan(model_name_or_path=model, max_length=2, **options)["longest_length"]

    run = train(dataset=tiny.rows([longest]), max_steps=1, **options)
    assert run.logged("tokens") == [longest]
    assert run.result["measured"][0]["arena_peak_bytes"] <= budget
    with pytest.raises(longtune.DoesNotFitError, match=f"--max_length {longest}"):
        train(dataset=tiny.rows([longest + 1]), max_steps=1, **options)


def test_a_smaller_budget_is_met_by_keeping_less_and_then_by_the_host(model):
    def plan(**options):
        return longtune.plan(model_name_or_path=model, max_length=4096, batch_size=1, **options)

    roomy = plan(device_memory="1GiB")
    assert roomy["layout"]["keep"] == "all"
    assert set(roomy["layout"]["homes"].values()) == {"device"}

    leanest = plan(layout={"keep": "input", "homes": "device"})["device"]["arena_bytes"]
    assert plan(device_memory=leanest, offload="none")["layout"]["keep"] != "all"
    assert not plan(device_memory=leanest // 4, offload="none")["fits"]
    offloaded = plan(device_memory=leanest // 4)
    assert offloaded["fits"]
    assert "host" in offloaded["layout"]["homes"].values()


@pytest.mark.parametrize(("keep", "homes"), [("input", "device"), sums.slow("all", "host")])
def test_the_process_grows_with_length_as_the_plan_does(job, tmp_path, keep, homes):
    model = tiny.write_model(tmp_path / "deep", **DEEP_AND_THIN)

    def measure(length):
        out = tmp_path / f"out-{length}"
        words = runs.words(
            model_name_or_path=model,
            dataset_name=tiny.write_rows(tmp_path / "long.jsonl", tiny.rows([length])),
            output_dir=out,
            use_peft=True,
            layout={"tile_tokens": 256, "keep": keep, "homes": homes},
        )
        subprocess.run([*runs.PROGRAM, "sft", *job, *words], check=True)
        record = json.loads((out / "run.json").read_text())
        return record["measured"][0]["process_peak_bytes"], arenas(record["plan"])

    (process_before, plan_before), (process_after, plan_after) = measure(256), measure(2048)
    assert process_after - process_before == pytest.approx(
        plan_after - plan_before, rel=tolerance.PROCESS_GROWTH
    )


def test_smollm2_with_lora_needs_at_most_100_kib_for_each_further_token(tmp_path):
    config = shapes.write_config(tmp_path, "SmolLM2-135M")
    options = {"use_peft": True, "dtype": "float32", "batch_size": 1, "layout": {"keep": "input"}}
    short, long = (
        arenas(longtune.plan(model_name_or_path=config, max_length=length, **options))
        for length in (2048, 8192)
    )
    assert 0 < (long - short) / (8192 - 2048) <= 100 * KIB
