"""Our codes are bitsandbytes' own, and a quantized file is read rightly or refused."""

import json
import shutil

import pytest
import torch
import transformers

import longtune
import quantized
import runs
import tiny
import tolerance

WEIGHT = "model.layers.1.mlp.up_proj.weight"
STATE = f"{WEIGHT}.quant_state.bitsandbytes__nf4"
# Several groups of 256 scales, and several of the loader's tasks, in one matrix.
LARGE = {"hidden_size": 198, "intermediate_size": 701, "num_hidden_layers": 2}


@pytest.fixture
def unpack(tmp_path):
    """The weights as longtune reads them: merged with an adapter that adds nothing."""

    def read(model, plain, **options):
        adapter = tiny.write_adapter(tmp_path / "adapter", plain, lora_alpha=1e-60)
        options |= {"adapter": adapter, "output_dir": tmp_path / "merged", "dtype": "float32"}
        longtune.merge(model_name_or_path=model, **options)
        return runs.read_weights(tmp_path / "merged")

    return read


@pytest.mark.parametrize(
    ("quant_type", "stored"),
    [("nf4", torch.float32), ("nf4", torch.bfloat16), ("fp4", torch.float16)],
)
def test_the_codes_are_those_of_bitsandbytes(unpack, tmp_path, quant_type, stored):
    model = tiny.write_model(tmp_path / "model", stored=stored, **LARGE)
    with quantized.editing_tensors(model) as tensors:
        tensors[WEIGHT][3:5] = 0
    found = unpack(model, model, load_in_4bit=True, bnb_4bit_quant_type=quant_type)
    expected = runs.read_weights(quantized.write_rounded(tmp_path / "rounded", model, quant_type))
    tolerance.assert_same_bits(found, expected)


def test_double_quantization_is_that_of_bitsandbytes(unpack, tmp_path):
    """Its CPU quantizer misses the nearest 8-bit code of a few scales, by one."""
    model = tiny.write_model(tmp_path / "model", **LARGE)
    found = unpack(model, model, load_in_4bit=True, use_bnb_nested_quant=True)
    nested = runs.read_weights(quantized.write_rounded(tmp_path / "nested", model, nested=True))
    for name in filter(quantized.is_projection, found):
        is_equal = torch.isclose(found[name], nested[name], rtol=tolerance.FLOAT32_ROUNDING, atol=0)
        assert is_equal.float().mean() > 0.98
        assert torch.allclose(found[name], nested[name], rtol=0.015, atol=0)


def test_a_doubly_quantized_checkpoint_is_read_to_the_bit(unpack, tmp_path):
    model = tiny.write_model(tmp_path / "model", **LARGE)
    packed, unpacked = quantized.write_four_bit(
        tmp_path / "packed", model, bnb_4bit_use_double_quant=True
    )
    tolerance.assert_same_bits(unpack(packed, model), runs.read_weights(unpacked))


def test_fp8_is_read_as_transformers_reads_it(unpack, tmp_path):
    model = tiny.write_model(tmp_path / "model", **quantized.WHOLE_BLOCKS)
    packed, _ = quantized.write_fp8(tmp_path / "packed", model, [32, 64])
    expected = transformers.AutoModelForCausalLM.from_pretrained(
        packed,
        dtype=torch.float32,
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
    )
    tolerance.assert_same_bits(unpack(packed, model), expected.state_dict())


def test_fp8_with_a_scale_for_each_row(unpack, model, tmp_path):
    packed, unpacked = quantized.write_fp8(tmp_path / "packed", model, [1, 77])
    with tiny.editing(packed / "config.json") as config:
        del config["quantization_config"]["weight_block_size"]
    with quantized.editing_tensors(packed) as tensors:
        for name in list(tensors):
            tensors[name.removesuffix("_inv")] = tensors.pop(name)
        tensors["model.layers.0.self_attn.k_proj.output_scale"] = torch.tensor(0.5)
    tolerance.assert_same_bits(unpack(packed, model), runs.read_weights(unpacked))


@pytest.fixture(scope="module")
def checkpoints(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    nested = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return {
        "nf4": quantized.write_four_bit(folder / "nf4", model, **nested)[0],
        "fp8": quantized.write_fp8(folder / "fp8", model, [16, 16])[0],
    }


@pytest.fixture
def refusal(command, job, out):
    def check(folder, *words):
        command("sft", *job, "--use_peft", "--model_name_or_path", folder).assert_refused(*words)
        assert not list(out.glob("*.safetensors"))

    return check


def with_state(**fields):
    def change(state):
        text = json.dumps(json.loads(bytes(state.tolist())) | fields)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


def shorter(tensor):
    return tensor[:-1].clone()


def not_a_number(tensor):
    return torch.full(tensor.shape, torch.nan).to(tensor.dtype)


@pytest.mark.parametrize(
    ("kind", "name", "change", "words"),
    [
        ("nf4", WEIGHT, shorter, "not 4 bits for each value"),
        ("nf4", WEIGHT, None, f"comes without {WEIGHT}"),
        ("nf4", f"{WEIGHT}.absmax", shorter, "has 72 values, and its weight needs 73"),
        ("nf4", f"{WEIGHT}.absmax", torch.Tensor.float, "should be uint8"),
        ("nf4", f"{WEIGHT}.absmax", None, "comes without"),
        ("nf4", f"{WEIGHT}.quant_map", torch.neg, "values of nf4"),
        ("nf4", f"{WEIGHT}.nested_absmax", not_a_number, "not finite"),
        ("nf4", f"{WEIGHT}.nested_quant_map", shorter, "needs 256"),
        ("nf4", STATE, None, "without its weight's quant_state"),
        ("nf4", STATE, shorter, "quant_state"),
        ("nf4", STATE, with_state(shape=[60, 77]), "config calls for [77, 60]"),
        ("nf4", STATE, with_state(shape=[4620]), "two sizes"),
        ("nf4", STATE, with_state(blocksize=128), "needs 37"),
        ("nf4", STATE, with_state(quant_type="fp4"), "name says otherwise"),
        ("fp8", WEIGHT, not_a_number, "not finite"),
        ("fp8", f"{WEIGHT}_scale_inv", None, "comes without"),
        ("fp8", f"{WEIGHT}_scale_inv", lambda scales: scales.T.contiguous(), "calls for [5, 4]"),
        ("fp8", f"{WEIGHT}_scale_inv", lambda scales: scales[:1, :1].clone(), "calls for [5, 4]"),
    ],
)
def test_tensors_that_disagree(checkpoints, refusal, tmp_path, kind, name, change, words):
    folder = shutil.copytree(checkpoints[kind], tmp_path / "damaged")
    with quantized.editing_tensors(folder) as tensors:
        tensor = tensors.pop(name)
        if change:
            tensors[name] = change(tensor)
    refusal(folder, WEIGHT, words)


@pytest.mark.parametrize("kind", ["nf4", "fp8"])
def test_a_file_cut_short_and_a_config_that_hides_the_quantization(
    checkpoints, refusal, tmp_path, kind
):
    folder = shutil.copytree(checkpoints[kind], tmp_path / "damaged")
    with tiny.editing(folder / "config.json") as config:
        del config["quantization_config"]
    refusal(folder, "no quantization_config")
    shutil.copy(checkpoints[kind] / "config.json", folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    refusal(folder, "are missing")


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "awq"}, "AWQ"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "8-bit"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
    ],
)
def test_other_quantizations_are_refused_by_name(own_model, refusal, fields, name):
    with tiny.editing(own_model / "config.json") as config:
        config["quantization_config"] = fields
    refusal(own_model, name, "--load_in_4bit")


def test_plain_weights_under_a_quantized_config(checkpoints, own_model, refusal):
    shutil.copy(checkpoints["nf4"] / "config.json", own_model)
    refusal(own_model, "no weight is quantized")


def test_weights_that_are_not_finite_are_not_quantized(own_model, command, job):
    with quantized.editing_tensors(own_model) as tensors:
        tensors[WEIGHT][5, 5] = torch.nan
    words = ["--model_name_or_path", own_model, "--use_peft", "--load_in_4bit"]
    command("sft", *job, *words).assert_refused(WEIGHT, "not finite")


def test_only_an_adapter_trains_on_4_bit_weights(command, job):
    command("sft", *job, "--load_in_4bit").assert_refused("--use_peft")


def test_a_plan_from_the_config_alone_is_the_plan_from_the_files(model, tmp_path):
    skipped = {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp", "v_proj"]}
    folder, _ = quantized.write_four_bit(tmp_path / "packed", model, **skipped)
    options = {"model_name_or_path": folder, "use_peft": True, "max_length": 50}
    from_files = longtune.plan(**options)
    (folder / "model.safetensors").unlink()
    from_config = longtune.plan(**options)
    assert from_config["quantized_parameters"] == from_files["quantized_parameters"] > 0
    assert from_config["device"]["parts"] == from_files["device"]["parts"]
