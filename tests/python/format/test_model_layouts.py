"""Configs and weight files that Transformers loads, beyond what its causal models save."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import longtune
import probes
import reference
import runs
import tiny
import tolerance
from encoders import Encoder

TEXTS = ["One text", "Another"]
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32}
WITHOUT_EFFECT = {
    "rope_interleaved": True,
    "use_mrope": True,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 0.5,
    "num_local_experts": 8,
    "num_experts": 8,
    "dual_chunk_attention_config": {"chunk_size": 16, "local_size": 4},
    "use_bidirectional_attention": True,
    "auto_map": {"AutoModelForCausalLM": "modeling.Custom"},
}
EXTRA_FIELDS = {
    "llama": {"sliding_window": 4, "partial_rotary_factor": 0.5},
    "mistral": {"attention_bias": True, "mlp_bias": True, "partial_rotary_factor": 0.5},
    "qwen2": {"mlp_bias": True, "partial_rotary_factor": 0.5},
    "qwen3": {"mlp_bias": True, "partial_rotary_factor": 0.5},
    "granite": {"sliding_window": 4, "partial_rotary_factor": 0.5},
}


def edit(model, **changes):
    with tiny.editing(model / "config.json") as config:
        config.update(changes)


def saved_class(folder):
    return json.loads((folder / "config.json").read_text())["architectures"]


def saved_as(kind, model, folder):
    kind.from_pretrained(model).save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


def assert_encodes_as(folder, model, adapter=None):
    found = torch.from_numpy(longtune.encode(TEXTS, model_name_or_path=folder))
    expected = Encoder(model, adapter).vectors(TEXTS).detach()
    assert tolerance.relative_error(found, expected) < 10 * tolerance.FLOAT32_ROUNDING


@pytest.mark.parametrize("family", EXTRA_FIELDS)
def test_what_transformers_ignores_is_ignored_with_one_warning(tmp_path, out, capfd, family):
    model = tiny.write_model(tmp_path / "model", family)
    fields = WITHOUT_EFFECT | EXTRA_FIELDS[family]
    edit(model, **fields)
    probes.assert_parity(model, tiny.rows(), out)
    [warning] = [line for line in capfd.readouterr().err.splitlines() if "longtune ignores" in line]
    assert all(key in warning for key in fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_parameters": YARN | {"attn_factor": 0.8}},
        {"rope_parameters": YARN, ORIGINAL: 8},
        {"rope_scaling": {"factor": 4.0}},
        {"layer_types": ["sliding_attention"] * 3, "sliding_window": 4},
    ],
    ids=["a foreign field", "two original lengths", "no type", "windows in a Llama"],
)
def test_odd_positions_are_read_as_transformers_reads_them(own_model, out, fields):
    edit(own_model, **fields)
    probes.assert_parity(own_model, tiny.rows(), out)


@pytest.mark.parametrize(
    ("fields", "words", "named"),
    [
        ({"rope_parameters": YARN, "partial_rotary_factor": 0.5}, [], "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": YARN}}, [], "type of layer"),
        ({"auto_map": WITHOUT_EFFECT["auto_map"]}, ["--trust_remote_code"], "own code"),
    ],
)
def test_what_transformers_would_not_ignore(command, job, own_model, fields, words, named):
    edit(own_model, **fields)
    outcome = command("sft", *job, "--model_name_or_path", own_model, *words)
    outcome.assert_refused("config.json", named)


def test_what_only_training_or_prediction_lacks_does_not_stop_encoding(model, own_model):
    edit(own_model, attention_dropout=0.1, is_causal=False)
    assert_encodes_as(own_model, model)


@pytest.mark.parametrize(
    "fault",
    [
        {"factor": 1e300},
        {"factor": 1e8},
        {ORIGINAL: 1e300},
        {ORIGINAL: 1e-3},
        {"rope_theta": 1},
        {"attention_factor": 1e300},
        {"mscale": -50, "mscale_all_dim": 1},
        {"attn_factor": 0.8},
        {"partial_rotary_factor": 0.5},
    ],
    ids=str,
)
def test_a_fault_in_rope_scaling_is_the_options(command, job, fault):
    outcome = command("sft", *job, *runs.words(rope_scaling=YARN | fault))
    outcome.assert_refused("--rope_scaling")
    assert "config.json" not in outcome.err


def test_rope_scaling_replaces_one_that_is_not_supported(own_model, train):
    expected = train(rope_scaling=YARN).weights
    edit(own_model, rope_parameters={"rope_type": "dynamic", "factor": 2.0}, **{ORIGINAL: 8})
    run = train(model_name_or_path=own_model, rope_scaling=YARN)
    tolerance.assert_same_bits(run.weights, expected)


@pytest.mark.parametrize(
    "kind", [transformers.AutoModel, transformers.AutoModelForSequenceClassification]
)
def test_a_model_without_its_head(command, job, model, adapter, tmp_path, out, capfd, kind):
    folder = saved_as(kind, model, tmp_path / "headless")
    capfd.readouterr()
    assert_encodes_as(folder, model)
    assert ("score.weight" in capfd.readouterr().err) == (kind is not transformers.AutoModel)
    command("sft", *job, "--model_name_or_path", folder).assert_refused("without the head")

    longtune.merge(model_name_or_path=folder, adapter=adapter, output_dir=tmp_path / "merged")
    assert_encodes_as(tmp_path / "merged", model, adapter)
    rows = [{"query": text, "positive": text[::-1]} for text in TEXTS]
    runs.train("embed", model_name_or_path=folder, dataset=rows, output_dir=out, use_peft=False)
    assert_encodes_as(out, out)
    assert saved_class(out) == saved_class(tmp_path / "merged") == ["LlamaModel"]


@pytest.mark.parametrize("layout", ["bare", "only the head", "leftovers"])
def test_a_tied_model_trains_however_it_was_saved(train, tmp_path, layout):
    model = tiny.write_model(tmp_path / "model", "qwen3", tie_word_embeddings=True)
    expected = train(model_name_or_path=model).weights
    weights = runs.read_weights(model)
    if layout == "only the head":
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    elif layout == "leftovers":
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(5)
        weights["v_head.summary.weight"] = torch.ones(1, 60)
    safetensors.torch.save_file(weights, model / "model.safetensors")
    if layout == "bare":
        model = saved_as(transformers.AutoModel, model, tmp_path / "bare")
    run = train(model_name_or_path=model)
    tolerance.assert_same_bits(run.weights, expected)
    assert run.logged("loss")[0] == pytest.approx(
        reference.loss(reference.load(model), tiny.rows()), abs=tolerance.LOSS
    )
    assert saved_class(run.folder) == ["Qwen3ForCausalLM"]
