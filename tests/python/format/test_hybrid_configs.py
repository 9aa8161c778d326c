"""The configs of Qwen3.5 and Qwen3-Next mean what they mean to Transformers."""

import json

import pytest
import torch
import transformers

import longtune
import probes
import reference
import runs
import sums
import tiny
import tolerance
from shapes import SHAPES

ROWS = tiny.rows([45, 9])
PARAMETERS = {
    "Qwen3.5-9B": 8_953_803_264,
    "Qwen3.5-27B": 26_895_998_464,
    "Qwen3.5-35B-A3B": 34_660_610_688,
    "Qwen3.5-122B-A10B": 122_111_526_912,
    "Qwen3.5-397B-A17B": 396_346_350_336,
    "Qwen3-Next-80B-A3B": 79_674_391_296,
}
AXES = {"mrope_interleaved": True, "mrope_section": [1, 1, 1]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
DENSE, MIXTURE = (tiny.SHAPE | tiny.HYBRIDS[name] for name in ("qwen3_5", "qwen3_5_moe"))


@pytest.fixture
def plan(command, tmp_path):
    def run(config, *words):
        (tmp_path / "config.json").write_text(json.dumps(config))
        options = runs.words(model_name_or_path=tmp_path / "config.json", max_length=8)
        return command("plan", *words or ["sft"], *options)

    return run


def parameters_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    options = {"max_length": 8, "use_peft": True, "hardware": "8xH100", "layout": {"data": 8}}
    return longtune.plan(model_name_or_path=folder / "config.json", **options)["parameters"]


@pytest.mark.parametrize("name", sums.first_is_quick(PARAMETERS))
def test_public_shapes_have_their_parameters(tmp_path, name):
    assert parameters_of(SHAPES[name], tmp_path) == PARAMETERS[name]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "qwen3_5_text", "full_attention_interval": 3},
        {"model_type": "qwen3_5_moe_text"},
        {"model_type": "qwen3_next", "decoder_sparse_step": 2},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_omitted_sizes_have_the_defaults_of_transformers(tmp_path, fields):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**fields)
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert parameters_of(fields, tmp_path) == expected


@pytest.mark.parametrize(
    ("family", "rotation"),
    [
        ("qwen3_5", {}),
        ("qwen3_5", {"rope_parameters": YARN | AXES | {"partial_rotary_factor": 0.5}}),
        sums.slow("qwen3_5", {"partial_rotary_factor": None, "rope_theta": 50}),
        sums.slow("qwen3_5", {"partial_rotary_factor": 0.45}),
        sums.slow("qwen3_next", {"rope_scaling": YARN, "partial_rotary_factor": 0.75}),
    ],
)
def test_the_first_columns_of_a_head_turn(tmp_path, out, capsys, family, rotation):
    model = tiny.write_model(tmp_path / "model", **tiny.HYBRIDS[family] | {"head_dim": 16})
    with tiny.editing(model / "config.json") as config:
        for key in ("rope_parameters", "partial_rotary_factor", "tie_word_embeddings"):
            config.pop(key, None)
        config.update(rotation)
    probes.assert_parity(model, ROWS, out, router_aux_loss_coef=0)
    assert "ignores" not in "".join(capsys.readouterr())


# The second is how Qwen's model cards spell it.
@pytest.mark.parametrize(
    "asked", sums.first_is_quick([YARN, YARN | AXES | {"partial_rotary_factor": 0.5}])
)
def test_a_new_scaling_keeps_the_part_that_turns(tmp_path, train, asked):
    own = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5} | AXES
    fields = tiny.HYBRIDS["qwen3_5"] | {"rope_parameters": own, "partial_rotary_factor": 0.25}
    model = tiny.write_model(tmp_path / "model", **fields)
    run = train(
        model_name_or_path=model, dataset=ROWS, rope_scaling=asked, max_steps=1, learning_rate=0
    )
    saved = reference.load(run.folder)
    assert saved.config.rope_parameters == own | YARN
    assert run.logged("loss")[0] == pytest.approx(reference.loss(saved, ROWS), abs=tolerance.LOSS)


def test_only_keys_that_ask_for_something_are_called_ignored(plan):
    published = {
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "use_sliding_window": False,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25} | AXES,
    }
    outcome = plan({"model_type": "qwen3_5_moe", "text_config": MIXTURE | published})
    assert (outcome.code, outcome.err) == (0, "")
    asking = {"attn_output_gate": False, "mlp_only_layers": [1], "norm_topk_prob": False}
    assert f"ignores {', '.join(asking)}," in plan(MIXTURE | asking).err


@pytest.mark.parametrize(("tile", "sequences"), [(8, 3), (2, 2)])
def test_the_plan_says_how_many_sequences_have_a_state(plan, tile, sequences):
    options = runs.words(batch_size=3, layout=json.dumps({"tile_tokens": tile}))
    assert f"states, for {sequences} sequences at once" in plan(DENSE, "generate", *options).out


def test_the_ends_are_tied_only_at_the_top_level(tmp_path):
    config = {"model_type": "qwen3_5", "text_config": {"tie_word_embeddings": True}}
    head = 248320 * 4096
    tied = parameters_of(config | {"tie_word_embeddings": True}, tmp_path)
    assert parameters_of(config, tmp_path) == tied + head


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_act": "gelu"}, ["hidden_act", "only silu"]),
        ({"linear_conv_kernel_dim": 1}, ["linear_conv_kernel_dim", "2 to 8"]),
        ({"linear_conv_kernel_dim": 9}, ["linear_conv_kernel_dim", "2 to 8"]),
        ({"linear_key_head_dim": 257}, ["linear_key_head_dim", "256"]),
        ({"linear_value_head_dim": 512}, ["linear_value_head_dim", "256"]),
        ({"linear_num_value_heads": 6}, ["is 6", "a multiple of linear_num_key_heads, 4"]),
        ({"layer_types": ["sliding_attention"] * 3}, ["sliding_attention", "linear_attention"]),
        ({"layer_types": None, "full_attention_interval": 0}, ["full_attention_interval"]),
        ({"partial_rotary_factor": 0.01}, ["partial_rotary_factor", "1 to 12 columns"]),
        ({"model_type": "qwen4_moe_text"}, ["qwen4_moe_text", "residual streams"]),
        ({"model_type": "qwen4_exp"}, ["qwen4_exp", "residual streams"]),
        ({"model_type": "deepseek_v3"}, ["deepseek_v3", "latent attention"]),
        ({"model_type": "new", "text_config": {"kv_lora_rank": 512}}, ["latent attention"]),
        ({"model_type": "nemotron_h"}, ["nemotron_h", "Mamba"]),
        ({"model_type": "qwen3_5", "text_config": {"model_type": "qwen4_text"}}, ["Qwen4"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_what_the_engine_does_not_compute_is_refused(plan, change, words):
    plan(DENSE | change).assert_refused(*words)


@pytest.mark.parametrize(
    "words",
    [
        ["encode"],
        ["embed", "--bidirectional", "true"],
        ["embed", "--objective", "mntp", "--bidirectional", "false"],
    ],
    ids=["encode", "embed", "mntp"],
)
def test_a_bidirectional_encoder_is_refused_without_its_weights(plan, words):
    plan(DENSE, *words).assert_refused("linear attention (2 of its 3 layers)", "--bidirectional")
