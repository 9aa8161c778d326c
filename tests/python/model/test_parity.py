"""The loss and every gradient equal those of Transformers and PEFT in float64."""

import pytest
import torch

import reference
import sums
import tiny
from probes import Bfloat16Parity, assert_parity
from tiny import FAMILIES, WINDOW

TILES = {"tile_tokens": 16}

THETA = 300.0
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 32}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"rope_type": "yarn", **ORIGINAL},
    "yarn-ramp": {
        "rope_type": "yarn",
        "beta_fast": 4,
        "beta_slow": 0.5,
        "truncate": False,
        **ORIGINAL,
    },
    "yarn-attention-factor": {"rope_type": "yarn", "attention_factor": 1.3, **ORIGINAL},
    "yarn-mscale": {"rope_type": "yarn", "mscale": 1.5, "mscale_all_dim": 0.5, **ORIGINAL},
}


def cases(table):
    return [pytest.param(value, id=name) for name, value in table.items()]


@pytest.fixture(params=["full", "lora"])
def check(request, tmp_path, out):
    """Checks a model folder's parity: once fully trained, and once with LoRA everywhere."""

    def run(model, rows=None, *, like=None, **options):
        rows = rows or tiny.rows()
        adapter = tiny.write_adapter(tmp_path / "lora", model) if request.param == "lora" else None
        expected = reference.loss_and_gradients(reference.load(like or model, adapter), rows)
        options = {"layout": TILES, "adapter": adapter} | options
        assert_parity(model, rows, out, expected=expected, **options)

    return run


@pytest.fixture
def write(tmp_path):
    return lambda name="model", **fields: tiny.write_model(tmp_path / name, **fields)


@pytest.mark.each_value_once
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(check, write, family):
    check(write(**FAMILIES[family]))


@pytest.mark.parametrize("family", sums.first_is_quick(FAMILIES))
def test_the_torch_back_end(check, write, family):
    check(write(**FAMILIES[family]), backend="torch")


@pytest.mark.parametrize(
    ("family", "keep", "homes"),
    sums.product(
        ["llama-biases", "qwen2", "qwen3-biases-windows"],
        ["all", "attention", "input"],
        ["device", "host"],
    ),
)
def test_every_keep_and_home(check, write, family, keep, homes):
    layout = {**TILES, "row_tokens": 80, "keep": keep, "homes": homes}
    check(write(**FAMILIES[family]), layout=layout)


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    "options",
    cases(
        {
            "planned": {"layout": {}},
            "odd-tiles": {"layout": {"tile_tokens": 7, "row_tokens": 70}},
            "one-row": {"layout": {**TILES, "row_tokens": sum(tiny.LENGTHS)}},
            "one-tile": {"layout": {"tile_tokens": 256, "row_tokens": 256}},
            "three-threads": {"threads": 3},
            "torch-on-host": {
                "backend": "torch",
                "layout": {**TILES, "keep": "input", "homes": "host"},
            },
        }
    ),
)
def test_other_layouts(check, model, options):
    check(model, **options)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_the_padding_token_may_occur_in_the_data(check, write, tied):
    check(write(pad_token_id=3, tie_word_embeddings=tied), tiny.rows(tokens=range(8)))


@pytest.mark.each_value_once
@pytest.mark.parametrize("length", [WINDOW - 1, WINDOW, WINDOW + 1, 6 * WINDOW])
def test_pitfall_9_the_window_reaches_the_kernel(check, write, length):
    # The last token of a sample is only a target, so `length` tokens attend.
    check(write(**FAMILIES["mistral-window"]), tiny.rows([length + 1, length]))


@pytest.mark.each_value_once
@pytest.mark.parametrize("scaling", cases(SCALINGS))
def test_pitfall_18_rope_parameters_are_read(check, write, scaling):
    check(write(rope_parameters={"rope_theta": THETA, **scaling}))


@pytest.mark.parametrize(
    ("name", "type_key"), sums.product(["linear", "llama3", "yarn"], ["rope_type", "type"])
)
def test_pitfall_18_the_older_rope_scaling_is_read(check, write, name, type_key):
    scaled = {"rope_theta": THETA, **SCALINGS[name]}
    older = write("older", rope_parameters=dict(scaled))
    with tiny.editing(older / "config.json") as config:
        scaling = config["rope_scaling"] = config.pop("rope_parameters")
        config["rope_theta"] = scaling.pop("rope_theta")
        scaling[type_key] = scaling.pop("rope_type")
    check(older, like=write("newer", rope_parameters=scaled))


@pytest.mark.each_value_once
@pytest.mark.parametrize("name", ["linear", "llama3", "yarn"])
def test_the_rope_scaling_option_replaces_the_scaling_and_keeps_theta(check, write, name):
    own = write(rope_parameters={"rope_theta": THETA, "rope_type": "linear", "factor": 2.0})
    scaled = write("scaled", rope_parameters={"rope_theta": THETA, **SCALINGS[name]})
    check(own, like=scaled, rope_scaling=SCALINGS[name])


@pytest.mark.parametrize(
    ("stored", "backend"),
    sums.product([torch.float32, torch.bfloat16, torch.float16], ["auto", "torch"]),
    ids=str,
)
def test_weights_in_shards_of_any_float_type(check, write, stored, backend):
    model = write(stored=stored, shard_size="40KB", **FAMILIES["qwen2"])
    assert len(list(model.glob("model-*.safetensors"))) > 2
    check(model, backend=backend)


@pytest.mark.parametrize(
    ("family", "lora"), sums.product(["llama-tied", "qwen3-wide-heads"], [False, True])
)
def test_bfloat16_is_as_close_as_in_transformers(write, tmp_path, record_ratio, family, lora):
    model = write(stored=torch.bfloat16, **FAMILIES[family])
    adapter = tiny.write_adapter(tmp_path / "lora", model) if lora else None
    parity = Bfloat16Parity(model, adapter)
    for backend in ("auto", "torch"):
        record_ratio(parity.check(tmp_path / backend, layout=TILES, backend=backend))


@pytest.mark.parametrize(
    "fields",
    cases(
        {
            "query-and-value": {"target_modules": ["q_proj", "v_proj"]},
            "key-and-up": {"target_modules": ["k_proj", "up_proj"]},
            "down-alone": {"target_modules": ["down_proj"]},
            "rank-one": {"r": 1},
            "rank-stabilized": {"use_rslora": True},
        }
    ),
)
def test_other_adapters(model, tmp_path, out, fields):
    adapter = tiny.write_adapter(tmp_path / "lora", model, **fields)
    assert_parity(model, tiny.rows(), out, adapter=adapter, layout=TILES)
