"""Plans for GRPO, which generates and trains in turns."""

import json

import pytest

import longtune
import shapes

QLORA = {"use_peft": True, "load_in_4bit": True, "host_memory": "256GiB"}
CACHE_BYTES_A_TOKEN = 36 * 2 * 8 * 128 * 2  # layers, keys and values, heads, head_dim, bfloat16


@pytest.fixture
def config(tmp_path):
    return shapes.write_config(tmp_path, "Qwen3-8B")


@pytest.fixture
def plan(config):
    def make(hardware, max_length=4096, **options):
        return longtune.plan(
            "grpo", model_name_or_path=config, hardware=hardware, max_length=max_length, **options
        )

    return make


def test_qlora_on_one_h100_reaches_300_000_tokens(plan):
    made = plan("H100", 300_000, **QLORA)
    assert made["fits"]
    assert made["round"]["cache_bytes"] == 300_000 * CACHE_BYTES_A_TOKEN
    assert made["host"]["reserve_bytes"] > 160 * 8 * 300_000


def test_the_longest_length_fits_and_no_longer_one_does(plan):
    longest = plan("A40", **QLORA)["longest_length"]
    fullest = plan("A40", longest, **QLORA)
    assert fullest["fits"]
    assert fullest["layout"]["cached_sequences"] == 1
    too_long = plan("A40", longest + 1, **QLORA)
    assert f"It fits with --max_length {longest}." in too_long["advice"]
    assert "It fits with 2 GPUs of this kind." in too_long["advice"]


def test_more_devices_reach_further(plan):
    lengths = [plan(f"{count}xA40", **QLORA)["longest_length"] for count in (1, 2, 7, 8)]
    assert lengths == sorted(set(lengths))
    assert lengths[1] > 1.9 * lengths[0]


def test_the_cache_holds_as_many_sequences_as_fit(plan):
    assert plan("H100", **QLORA)["round"]["cache_tokens"] == 8 * 4096
    made = plan("H100", 100_000, **QLORA)
    assert made["layout"]["cached_sequences"] == 5
    one_more = json.dumps({"cached_sequences": 6})
    assert not plan("H100", 100_000, layout=one_more, **QLORA)["fits"]


def test_a_plans_layout_gives_the_same_cache_with_more_memory(plan):
    tight = plan("A40", 100_000, **QLORA)
    again = plan("H100", 100_000, layout=json.dumps(tight["layout"]), **QLORA)
    assert again["round"]["cache_tokens"] == tight["round"]["cache_tokens"] == 200_000


def test_a_step_has_its_share_of_generating_and_scoring(plan):
    once = plan("H100", **QLORA)
    generating = once["round"]["generation_seconds"]
    assert 0 < generating < once["step_seconds"]
    twice = plan("H100", num_iterations=2, **QLORA)
    assert twice["round"]["generation_seconds"] == pytest.approx(generating / 2)
    assert twice["step_seconds"] > once["step_seconds"] - generating / 2


def test_weights_are_not_gathered_for_every_token_if_replicas_fit(plan):
    assert plan("2xA40", **QLORA)["layout"]["replicated_layers"] == 36


def test_the_text_says_what_generation_takes(config, command):
    words = ["--model_name_or_path", config, "--hardware=H100", "--max_length=4096", "--use_peft"]
    outcome = command("plan", "grpo", *words)
    assert "The cache takes 4.50 GiB, and holds 32,768 tokens" in outcome.out + outcome.err
    refused = command("plan", "sft", *words, "--layout", '{"cached_sequences": 2}')
    assert "cached_sequences is only for grpo" in refused.err
