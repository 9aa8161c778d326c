"""Where a config omits a key, each family assumes what its class in Transformers does."""

import pytest

import longtune
import probes
import tiny

# With these, SmolLM3's default of four key-value heads and of every fourth layer unrotated apply.
SMOLLM3 = {
    "model_type": "smollm3",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_hidden_layers": 4,
    "pad_token_id": None,
}


def model_without(folder, keys, **fields):
    model = tiny.write_model(folder, **fields)
    with tiny.editing(model / "config.json") as config:
        for key in keys:
            del config[key]
    return model


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        (
            SMOLLM3,
            "num_key_value_heads no_rope_layers no_rope_layer_interval layer_types rope_parameters "
            "tie_word_embeddings use_sliding_window sliding_window",
        ),
        (
            {"model_type": "granite"},
            "embedding_multiplier attention_multiplier residual_multiplier logits_scaling "
            "rope_parameters tie_word_embeddings",
        ),
    ],
    ids=["smollm3", "granite"],
)
def test_omitted_keys_have_the_defaults_of_transformers(tmp_path, out, fields, keys):
    model = model_without(tmp_path / "model", keys.split(), **fields)
    probes.assert_parity(model, tiny.rows(), out)


def test_smollm3_puts_its_window_in_the_listed_unrotated_layers(tmp_path, out):
    fields = {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": 9}
    model = model_without(tmp_path / "model", ["layer_types"], **SMOLLM3 | fields)
    probes.assert_parity(model, tiny.rows(), out)


@pytest.mark.parametrize(
    ("changes", "omitted", "message"),
    [
        ({"no_rope_layers": [1, 1]}, [], "no_rope_layers .* a 0 or a 1 for each layer"),
        ({"no_rope_layers": [1, 1, "0", 1]}, [], "no_rope_layers .* a 0 or a 1 for each layer"),
        ({}, ["pad_token_id"], "default of 128004 is outside the vocabulary"),
    ],
)
def test_a_smollm3_config_that_makes_no_sense_is_refused(tmp_path, changes, omitted, message):
    model = model_without(tmp_path / "model", omitted, **SMOLLM3)
    with tiny.editing(model / "config.json") as config:
        config.update(changes)
    with pytest.raises(longtune.InputError, match=message):
        longtune.plan(model_name_or_path=model, max_length=8)
