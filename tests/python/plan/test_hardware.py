"""Plans for machines that are not here, and what they say when nothing fits."""

import json
import math
import re
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import longtune
import runs
import shapes

LORA = {"use_peft": True}
QLORA = LORA | {"load_in_4bit": True}
NONE = {"offload": "none"}


def host(gibibytes):
    return {"offload": "host", "host_memory": f"{gibibytes}GiB"}


@pytest.fixture
def plan(tmp_path):
    def make(name, hardware, max_length=2048, command="sft", **options):
        config = shapes.write_config(tmp_path, name)
        return longtune.plan(
            command, model_name_or_path=config, hardware=hardware, max_length=max_length, **options
        )

    return make


@pytest.mark.parametrize(
    ("name", "hardware", "options", "length"),
    [
        ("Mistral-7B", "8xA40", NONE, 500_000),
        ("Llama-3.2-1B", "A40", LORA | NONE, 350_000),
        ("Llama-3.2-1B", "7xA40", LORA | NONE, 2_400_000),
        ("Llama-2-7B", "2xA40", host(256), 300_000),
        ("Llama-2-7B", "4xRTX4090", host(256), 300_000),
        ("Llama-3.1-8B", "RTX4090", LORA | host(128), 300_000),
        ("Llama-3.1-8B", "H100", host(1800), 4_000_000),
        ("Llama-3.1-8B", "8xH100", host(1800), 6_000_000),
        ("Llama-3.1-70B", "RTX4090", QLORA | host(128), 60_000),
        ("Llama-3.1-70B", "2xRTX4090", QLORA | host(64), 16_384),
        ("Llama-3.1-70B", "H100", QLORA | host(256), 190_000),
        ("Qwen3-30B-A3B", "H100", LORA | NONE, 50_000),
        ("Qwen3-30B-A3B", "RTX4090", QLORA | host(64), 200_000),
        ("gpt-oss-20b", "RTX4090", LORA | host(128), 500_000),
        ("Qwen3.5-9B", "7xA40", LORA | NONE, 600_000),
        ("Qwen3.5-27B", "RTX4090", QLORA | host(128), 131_072),
        ("Qwen3.5-397B-A17B", "H100", QLORA | host(512), 131_072),
    ],
)
def test_long_samples_fit(plan, name, hardware, options, length):
    made = plan(name, hardware, length, **options)
    assert made["fits"]
    assert made["longest_length"] >= length
    assert made["device"]["reserve_bytes"] >= 2**30
    for place in (made["device"], made["host"]):
        assert place["arena_bytes"] + place["reserve_bytes"] <= place["capacity_bytes"]


@pytest.mark.parametrize(
    ("command", "name", "hardware", "options", "length"),
    [
        ("spin", "Qwen1.5-14B", "8xA100-40GB", NONE | {"iterations": 4}, 1024),
        ("dpo", "Qwen1.5-14B", "8xA800", NONE, 400_000),
        ("spin", "deepseek-llm-7b", "A100-80GB", host(256) | {"iterations": 4}, 1024),
        ("chat", "Llama-3.1-70B", "7xA40", NONE, 32_768),
        ("chat", "Llama-3.1-70B", "10xRTX4090", NONE, 32_768),
    ],
)
def test_the_other_commands_fit(plan, command, name, hardware, options, length):
    made = plan(name, hardware, length, command, **options)
    assert made["fits"]
    assert made["longest_length"] >= length
    assert made["command"].startswith(f"longtune {command} ")


@pytest.mark.parametrize(
    ("name", "hardware", "options"),
    [
        ("Qwen1.5-14B", "8xA800", NONE),
        ("Llama-3.2-1B", "A40", LORA | NONE),
        ("Llama-2-7B", "2xA40", host(256)),
    ],
)
def test_dpo_takes_nearly_as_long_a_sample_as_sft(plan, name, hardware, options):
    sft, dpo = (plan(name, hardware, 2048, command, **options) for command in ("sft", "dpo"))
    assert dpo["longest_length"] >= 0.9 * sft["longest_length"]


def test_seven_cards_take_nearly_seven_times_the_sample(plan):
    one, seven = (
        plan("Llama-3.2-1B", h, **LORA | NONE)["longest_length"] for h in ("A40", "7xA40")
    )
    assert seven >= 6.3 * one


@pytest.mark.parametrize(
    ("name", "hardware", "length", "options"),
    [
        ("Mistral-7B", "8xA40", 10_000, {"per_device_train_batch_size": 4}),
        ("Llama-3.2-1B", "7xA40", 50_000, LORA | {"per_device_train_batch_size": 1}),
        ("Llama-2-7B", "2xA40", 512, {}),
        ("Llama-2-7B", "4xRTX4090", 2048, {"per_device_train_batch_size": 1}),
        ("Llama-3.1-8B", "10xRTX4090", 512, LORA | NONE | {"per_device_train_batch_size": 192}),
        ("Qwen1.5-14B", "8xA800", 1024, NONE),
        ("Llama-3.1-70B", "8x8xH100", 131_072, {}),
    ],
)
def test_jobs_that_failed_elsewhere_fit(plan, name, hardware, length, options):
    made = plan(name, hardware, length, **options)
    assert made["fits"]
    assert made["step_seconds"] > 0
    assert made["reasons"]


@pytest.mark.parametrize(("count", "card"), [(8, "A40"), (10, "RTX4090")])
def test_lora_on_short_samples_scales_over_slow_links(plan, count, card):
    one, many = (
        plan("Llama-3.1-8B", hardware, per_device_train_batch_size=1, **LORA)
        for hardware in (card, f"{count}x{card}")
    )
    assert one["step_seconds"] / many["step_seconds"] >= 0.85
    assert (one["layout"]["replicated_layers"], many["layout"]["replicated_layers"]) == (0, 32)
    assert any(reason.startswith("Sharding every layer would") for reason in many["reasons"])


def test_as_many_layers_are_replicated_as_fit(plan):
    def planned(**layout):
        options = LORA | NONE | {"per_device_train_batch_size": 1, "layout": {"data": 10} | layout}
        return plan("Qwen1.5-14B", "10xRTX4090", **options)

    chosen = planned()
    layers = chosen["layout"]["replicated_layers"]
    assert 0 < layers < 40
    assert not planned(**chosen["layout"] | {"replicated_layers": layers + 1})["fits"]
    assert planned(replicated_layers=0)["step_seconds"] > chosen["step_seconds"]


def test_the_plan_says_what_is_replicated_and_fixed_homes_leave_all_sharded(command, tmp_path):
    config = shapes.write_config(tmp_path, "Llama-3.2-1B")
    words = ["plan", "sft", "--model_name_or_path", config, "--max_length=512", "--use_peft"]
    words.append("--hardware=4xRTX4090")
    assert "Replicated, not sharded: 16 layers and the embeddings." in command(*words).out
    assert "Replicated" not in command(*words, '--layout={"homes": "device"}').out


def test_with_everything_away_device_memory_does_not_grow_with_length(plan):
    layout = {"homes": "disk", "tile_tokens": 4096, "query_tiles": 2, "keep": "input"}
    short, long = (plan("Llama-3.1-8B", "H100", n, layout=layout) for n in (10**4, 10**7))
    assert short["device"]["arena_bytes"] == long["device"]["arena_bytes"]
    assert long["disk"]["bytes"] > 10**7 * 32 * 8192


def test_links_count_in_the_estimate(plan):
    def seconds(hardware):
        return plan("Llama-3.2-1B", hardware, tensor_parallel=8, **LORA)["step_seconds"]

    assert seconds("8xH100") < seconds("8xH100-PCIe")
    assert seconds("8xH100") < seconds("2x4xH100")


def test_nccl_is_allowed_its_buffers_for_every_peer_on_nvlink(plan):
    def mebibytes(hardware):
        layout = {"tile_tokens": 512, "context": 1, "tensor": 1}
        made = plan("SmolLM2-135M", hardware, layout=layout)
        assert made["measured_speeds"] == {}
        return made["device"]["reserve_bytes"] / 2**20

    alone = mebibytes("H100")
    allowances = {"2xH100": 1024, "8xH100": 512 + 7 * 32 * 12, "8xH800": 512 + 7 * 16 * 12}
    allowances |= {"2x8xH100": 1024, "8xH100-PCIe": 512}
    assert {name: mebibytes(name) - alone for name in allowances} == allowances


def test_each_remedy_fits_and_a_smaller_one_does_not(plan):
    def fits(hardware="2xRTX4090", **changes):
        return plan("Llama-2-7B", hardware, **{"max_length": 8192} | host(64) | changes)["fits"]

    advice = "\n".join(plan("Llama-2-7B", "2xRTX4090", 8192, **host(64))["advice"])
    assert re.search(r"need [\d.]+ GiB of host RAM, which is [\d.]+ GiB more than", advice)
    for option in ("device_memory", "host_memory"):
        size, unit = re.search(rf"--{option} (\d+)(\w+)", advice).groups()
        assert fits(**{option: size + unit})
        assert not fits(**{option: f"{int(size) * 0.9}{unit}"})
    cards = int(re.search(r"(\d+) GPUs of this kind", advice)[1])
    assert (fits(f"{cards}xRTX4090"), fits(f"{cards - 1}xRTX4090")) == (True, False)
    assert ("--offload disk" in advice, fits(offload="disk")) == (True, True)
    assert ("--use_peft" in advice, fits(use_peft=True)) == (True, True)


def test_more_devices_are_offered_with_what_else_they_need(plan):
    fixed = {"context_parallel": 1, "tensor_parallel": 1}
    advice = plan("Llama-3.2-1B", "2xA40", 600_000, **LORA | NONE | fixed)["advice"]
    remedy = "It fits with 3 GPUs of this kind, if you let the planner choose the parallel sizes."
    assert remedy in advice


@pytest.mark.parametrize(
    ("name", "hardware", "length", "options", "place"),
    [
        ("Llama-3.1-8B", "RTX4090", 4096, {}, "host"),
        ("Llama-2-7B", "2xA40", 2048, host(32), "host"),
        ("Qwen1.5-14B", "2xA40", 8192, {}, "host"),
        ("Llama-2-7B", "2xA40", 2048, host(16) | {"device_memory": "40GiB"}, "host"),
        ("Llama-2-7B", "H200", 2048, NONE | {"device_memory": "80GiB"}, "device"),
        ("Llama-3.1-8B", "A40", 200_000, LORA | NONE, "device"),
    ],
)
def test_the_shortfall_is_that_of_a_remedy(plan, name, hardware, length, options, place):
    made = plan(name, hardware, length, **options)
    needed = made[place]["arena_bytes"] + made[place]["reserve_bytes"]
    said = re.search(rf"need ([\d.]+) GiB (?:of|on \w+) {place}", made["advice"][0])[1]
    assert float(said) == pytest.approx(needed / 2**30, abs=0.5)
    size = f"{math.ceil(needed / 2**30)}GiB"
    assert f"--{place}_memory {size}" in " ".join(made["advice"])
    assert plan(name, hardware, length, **options | {f"{place}_memory": size})["fits"]


def test_what_takes_a_larger_machine_comes_last(plan):
    advice = plan("Llama-2-7B", "2xA40", 2048, **host(32))["advice"]
    assert advice[-3:-1] == ["It fits with --use_peft.", "It fits with 3 GPUs of this kind."]
    assert re.search(r"--device_memory \d+GiB, but the GPU has only 44.35 GiB", advice[-1])


def test_a_budget_that_the_card_has_is_an_ordinary_remedy(plan):
    advice = plan("Llama-3.1-8B", "A40", **LORA | NONE, device_memory="10GiB")["advice"]
    assert re.fullmatch(r"It fits with --device_memory \d+GiB\.", advice[1])


@pytest.mark.parametrize(
    ("narrow", "limit"),
    [
        ({"num_key_value_heads": 1}, "number of key-value heads allows"),
        ({"intermediate_size": 1}, "MLP width allows"),
    ],
)
def test_the_true_limit_of_the_tensor_axis_is_named(tmp_path, narrow, limit):
    (config := tmp_path / "config.json").write_text(
        json.dumps(shapes.SHAPES["Llama-2-7B"] | narrow)
    )
    with pytest.raises(longtune.InputError, match=f"{limit} a tensor axis of at most 1"):
        longtune.plan(model_name_or_path=config, max_length=8, hardware="2xA40", tensor_parallel=2)


def test_too_long_a_pipeline_is_blamed_on_the_layers(plan):
    with pytest.raises(longtune.InputError, match="layers allow a pipeline axis of at most 16"):
        plan("Llama-3.2-1B", "4x8xA40", command="chat", pipeline_parallel=32)


def test_a_cpus_plan_says_what_the_hosts_budget_leaves_out(command, tmp_path):
    config = shapes.write_config(tmp_path, "SmolLM2-135M")
    words = ["plan", "sft", "--model_name_or_path", config, "--max_length=99"]
    line = "is limited by --device_memory, not by --host_memory"
    assert line in command(*words).out
    assert line not in command(*words, "--hardware=A40").out


def test_the_estimate_grows_with_the_batch(plan):
    small, large = (
        plan("Llama-3.2-1B", "4xA40", batch_size=n)["step_seconds"] for n in (256, 32768)
    )
    assert large / small == pytest.approx(128, rel=0.05)


def test_a_length_beyond_the_trained_positions_is_warned_of(plan):
    [warning] = plan("Mistral-7B", "8xA40", 100_000)["advice"]
    scaling = json.loads(shlex.split(warning.rpartition("--rope_scaling")[2].rstrip("."))[0])
    assert scaling == {"rope_type": "yarn", "factor": 4}
    assert plan("Mistral-7B", "8xA40", 100_000, rope_scaling=scaling)["advice"] == []


def test_the_command_of_a_plan_runs_it(command, job, tmp_path):
    out = tmp_path / "it's $(here)"
    words = [
        *job,
        f"--output_dir={out}",
        "--use_peft",
        "--shuffle=false",
        '--layout={"keep": "input"}',
    ]
    made = json.loads(command("plan", "sft", *words, "--json").out)
    assert made["command"] in command("plan", "sft", *words).out
    assert command(*shlex.split(made["command"])[1:]).code == 0
    assert json.loads((out / "run.json").read_text())["plan"]["layout"] == made["layout"]


def test_the_command_starts_every_device(plan):
    assert plan("Llama-3.2-1B", "7xA40")["command"] == (
        "longtune sft --model_name_or_path MODEL --max_length 2048 --dataset_name DATA --devices 7"
    )
    assert plan("Llama-3.2-1B", "2x8xH100")["command"].startswith(
        "torchrun --nnodes 2 --nproc_per_node 8"
    )


def test_the_chart_has_the_longest_sample_of_each_count(plan, tmp_path):
    config = shapes.write_config(tmp_path, "Llama-3.2-1B").rename(tmp_path / "<b>&.json")
    options = LORA | NONE | {"max_length": 2048, "chart": tmp_path / "chart.svg"}
    longtune.plan(model_name_or_path=config, hardware="7xA40", **options)
    texts = [node.text for node in ElementTree.parse(options["chart"]).iter() if node.text]
    assert "<b>&, LoRA, on A40" in texts
    for count in (2, 7, 8):
        longest = plan("Llama-3.2-1B", f"{count}xA40", **LORA | NONE)["longest_length"]
        assert texts[texts.index(f"{count} devices") + 1] == f"{longest:,}"


@pytest.mark.parametrize("spelling", ["2xrtx-4090", "2X4090", "2x NVIDIA GeForce RTX 4090"])
def test_a_card_may_be_spelt_in_any_way(plan, spelling):
    assert plan("SmolLM2-135M", spelling)["device"] == plan("SmolLM2-135M", "2xRTX4090")["device"]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--hardware=8xA100"], "A100-40GB or A100-80GB"),
        (["--hardware=V100"], 'no card "V100"'),
        (["--hardware=0xA40"], "from 1 to 4,096"),
        (["--hardware=99999999999x99999999999xA40"], "from 1 to 4,096"),
        (["--hardware=7xA40", "--devices=3"], "7 GPUs"),
        (["--hardware=A40", "--dtype=float32"], "float32"),
        (["--chart=chart.png"], ".svg"),
        (['--layout={"resident_layers": 31}'], "the model has 30"),
        (['--layout={"replicated_layers": 31}'], "replicated_layers is 31"),
    ],
)
def test_bad_hardware_is_refused(command, tmp_path, words, named):
    config = shapes.write_config(tmp_path, "SmolLM2-135M")
    command(
        "plan", "sft", "--model_name_or_path", config, "--max_length=99", *words
    ).assert_refused(named)


def test_a_plan_does_not_import_pytorch(tmp_path):
    words = runs.words(
        model_name_or_path=shapes.write_config(tmp_path, "Mistral-7B"),
        hardware="8xA40",
        max_length=10_000,
    )
    program = [sys.executable, "-X", "importtime", "-m", "longtune", "plan", "sft", *words]
    done = subprocess.run(program, capture_output=True, text=True, check=True)
    assert "Estimated time for a step" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "longtune.cli" in imported
    assert "torch" not in imported
