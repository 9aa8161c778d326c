"""On quantized weights, every command computes what it does on their unpacked values."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import longtune
import probes
import quantized
import ranks
import reference
import runs
import shapes
import tiny
import tolerance

NF4 = {"bnb_4bit_quant_type": "nf4"}
SOME_PLAIN = ["lm_head", "model.layers.1.mlp", "model.layers.0.self_attn.k_proj"]


@dataclass
class Case:
    model: Path
    unpacked: Path
    adapter: Path
    options: dict

    def expected(self, rows):
        return reference.loss_and_gradients(reference.load(self.unpacked, self.adapter), rows)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    odd = tiny.write_model(folder / "odd", attention_bias=True, **quantized.THREE_WAYS)
    whole = tiny.write_model(
        folder / "whole", stored=torch.bfloat16, **quantized.WHOLE_BLOCKS | quantized.THREE_WAYS
    )
    adapters = {plain: tiny.write_adapter(f"{plain}-lora", plain) for plain in (odd, whole)}

    def on_load(name, plain, kind):
        rounded = quantized.write_rounded(folder / name, plain, kind)
        options = {"load_in_4bit": True, "bnb_4bit_quant_type": kind}
        return Case(plain, rounded, Path(adapters[plain]), options)

    def stored(write, name, plain, *arguments, **fields):
        return Case(*write(folder / name, plain, *arguments, **fields), Path(adapters[plain]), {})

    return {
        "nf4": on_load("nf4", whole, "nf4"),
        "fp4-across-rows": on_load("fp4", odd, "fp4"),
        "stored-nested-some-plain": stored(
            quantized.write_four_bit,
            "nested",
            whole,
            **NF4,
            bnb_4bit_use_double_quant=True,
            llm_int8_skip_modules=SOME_PLAIN,
        ),
        "stored-as-floats-with-head": stored(
            quantized.write_four_bit,
            "floats",
            odd,
            bnb_4bit_quant_storage="float32",
            llm_int8_skip_modules=["model.layers.2.mlp"],
        ),
        "fp8-blocks": stored(quantized.write_fp8, "blocks", whole, [128, 128], torch.bfloat16),
        "fp8-odd-blocks": stored(quantized.write_fp8, "e8m0", odd, [7, 24], torch.float8_e8m0fnu),
        "fp8-one-scale": stored(quantized.write_fp8, "one", whole, None),
    }


NAMES = [
    "nf4",
    "fp4-across-rows",
    "stored-nested-some-plain",
    "stored-as-floats-with-head",
    "fp8-blocks",
    "fp8-odd-blocks",
    "fp8-one-scale",
]


@pytest.fixture(params=NAMES)
def case(cases, request):
    return cases[request.param]


def test_the_loss_and_gradients_are_pefts(case, out):
    rows = tiny.rows()
    options = case.options | {"adapter": case.adapter, "layout": {"tile_tokens": 16}}
    probes.assert_parity(case.model, rows, out, expected=case.expected(rows), **options)


@pytest.mark.parametrize(
    "options", [{"layout": {"homes": "disk", "keep": "input"}}, {"backend": "torch"}]
)
def test_offloaded_and_on_the_torch_back_end(cases, train, out, options):
    case, rows = cases["stored-nested-some-plain"], tiny.rows()
    options = options | {"adapter": case.adapter}
    probes.assert_parity(case.model, rows, out, expected=case.expected(rows), **options)
    runs.assert_peak_is_the_plan(train(model_name_or_path=case.model, max_steps=1, **options))


def test_on_a_ring_of_three_and_split_three_ways(cases, tmp_path, record_property):
    rows = tiny.rows([41, 7])
    layouts = [{"context": 3, "tile_tokens": 7, "replicated_layers": 1}, {"tensor": 3}]
    jobs = [
        (
            case,
            runs.DEFAULTS
            | probes.probe(case.model, rows, tmp_path / f"{name}-{at}", adapter=case.adapter)
            | case.options
            | {"layout": layout},
        )
        for name, case in cases.items()
        for at, layout in enumerate(layouts)
    ]
    ranks.run_all(3, tmp_path, [job for _, job in jobs])
    for case, job in jobs:
        (loss, gradients), (expected_loss, expected) = probes.probed(job), case.expected(rows)
        assert loss == pytest.approx(expected_loss, abs=tolerance.LOSS), job["output_dir"]
        tolerance.assert_tensors_close(gradients, expected, tolerance.GRADIENT)
        record_property("loss_error", abs(loss - expected_loss))
        record_property(
            "error", max(tolerance.relative_error(gradients[n], expected[n]) for n in expected)
        )


def test_greedy_answers_are_those_of_the_unpacked_model(case, tmp_path):
    """The prompts are unpacked for, and the answers multiply the codes."""
    prompts, path = tiny.prompts((70, 1, 9)), tmp_path / "answers.jsonl"
    ids = [row["input_ids"] for row in prompts]
    expected = reference.greedy_answers(case.unpacked, ids, case.adapter, max_new_tokens=9)
    for more in ({}, {"batch_size": 1, "layout": {"homes": "host"}}):
        longtune.generate(
            model_name_or_path=case.model,
            adapter=case.adapter,
            dataset=prompts,
            max_new_tokens=9,
            output_file=path,
            overwrite_output_file=True,
            threads=1,
            **case.options | more,
        )
        assert runs.completions(path) == expected


@pytest.mark.parametrize("name", ["nf4", "fp4-across-rows", "fp8-blocks"])
def test_in_bfloat16_decoding_rounds_the_weights_as_training_does(cases, tmp_path, name):
    """Without that rounding, about half of these answers would change."""

    def answers(model, **options):
        path, prompts = tmp_path / model.name, tiny.prompts([1] * 8)
        options |= {"dtype": "bfloat16", "max_new_tokens": 40, "threads": 1}
        longtune.generate(model_name_or_path=model, dataset=prompts, output_file=path, **options)
        return runs.completions(path)

    assert answers(cases[name].model, **cases[name].options) == answers(cases[name].unpacked)


def test_generation_on_several_ranks(cases, tmp_path):
    case, prompts = cases["fp4-across-rows"], tiny.prompts((20, 3))
    expected = reference.greedy_answers(
        case.unpacked, [row["input_ids"] for row in prompts], max_new_tokens=6
    )
    job = {"command": "generate", "model_name_or_path": case.model, "dataset": prompts}
    job |= case.options | {"max_new_tokens": 6, "threads": 1}
    axes = ["tensor_parallel", "pipeline_parallel"]
    ranks.run_all(3, tmp_path, [job | {axis: 3, "output_file": tmp_path / axis} for axis in axes])
    assert [runs.completions(tmp_path / axis) for axis in axes] == [expected] * 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dpo", {"dataset": tiny.pairs()}),
        (
            "embed",
            {"dataset": [{"query": "a b", "positive": "c"}, {"query": "d", "positive": "ef"}]},
        ),
        (
            "spin",
            {
                "dataset": [{"messages": tiny.conversation(word, "yes")} for word in "abc"],
                "iterations": 2,
                "max_new_tokens": 4,
            },
        ),
    ],
)
def test_the_other_objectives(model, tmp_path, name, options):
    def weights(folder, **more):
        out = tmp_path / f"out-{len(more)}"
        settings = {"use_peft": True, "max_steps": 2, "optim": "sgd", "learning_rate": 0.1}
        runs.train(name, model_name_or_path=folder, output_dir=out, **options | settings | more)
        return runs.read_weights(sorted(out.rglob("adapter_config.json"))[-1].parent)

    rounded = quantized.write_rounded(tmp_path / "rounded", model)
    tolerance.assert_tensors_close(
        weights(model, load_in_4bit=True), weights(rounded), tolerance.GRADIENT
    )


def test_merge_adds_the_adapter_to_the_unpacked_values(case, command, out):
    words = runs.words(model_name_or_path=case.model, adapter=case.adapter, **case.options)
    said = command("merge", *words, "--output_dir", out)
    assert "merged into the unpacked values" in said.out + said.err
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    merged = runs.read_weights(out)
    assert {weight.dtype for weight in merged.values()} == {torch.bfloat16}
    expected = reference.load(case.unpacked, case.adapter).merge_and_unload().state_dict()
    tolerance.assert_tensors_close(merged, expected, tolerance.BFLOAT16_ROUNDING)


def test_without_the_option_merge_takes_the_original_weights(train, model, command, out):
    adapter = train(load_in_4bit=True, use_peft=True, learning_rate=0.01).folder
    said = command("merge", "--adapter", adapter, "--output_dir", out)
    assert "trained on 4-bit weights (--load_in_4bit)" in said.out + said.err
    assert "original weights" in said.out + said.err
    expected = reference.load(model, adapter).merge_and_unload().state_dict()
    tolerance.assert_tensors_close(runs.read_weights(out), expected, tolerance.BFLOAT16_ROUNDING)


def test_an_adapter_records_the_quantization_that_was_used(cases, train, command, out):
    ignored = {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}
    stored = cases["stored-nested-some-plain"].model
    adapter = train(model_name_or_path=stored, use_peft=True, max_steps=1, **ignored).folder
    words = runs.words(adapter=adapter, model_name_or_path=cases["nf4"].model, output_dir=out)
    said = command("merge", *words)
    assert "(--load_in_4bit --use_bnb_nested_quant)" in said.out + said.err
    assert {weight.dtype for weight in runs.read_weights(out).values()} == {torch.bfloat16}


@pytest.mark.parametrize("name", ["stored-nested-some-plain", "fp8-odd-blocks"])
def test_full_fine_tuning_unpacks_a_checkpoint(cases, train, capfd, name):
    run = train(model_name_or_path=cases[name].model, max_steps=2)
    assert "unpacked first, for full fine-tuning" in "".join(capfd.readouterr())
    plain = train(model_name_or_path=cases[name].unpacked, max_steps=2)
    tolerance.assert_same_bits(run.weights, plain.weights)
    assert "quantization_config" not in json.loads((run.folder / "config.json").read_text())


def test_a_run_resumes_to_the_same_bits_and_only_with_the_same_weights(train, out):
    options = {"use_peft": True, "load_in_4bit": True, "max_steps": 4, "batch_size": 2}
    whole = train(**options, save_strategy="steps", save_steps=2)
    options |= {"resume_from_checkpoint": whole.folder / "checkpoint-2"}
    tolerance.assert_same_bits(train(**options).weights, whole.weights)
    for change in ({"load_in_4bit": False}, {"use_bnb_nested_quant": True}):
        with pytest.raises(longtune.InputError, match="--load_in_4bit"):
            train(**options | change)


def test_answers_are_not_continued_from_other_weights(model, tmp_path):
    options = {"model_name_or_path": model, "output_file": tmp_path / "a", "max_new_tokens": 2}
    longtune.generate(dataset=tiny.prompts([3]), **options)
    with pytest.raises(longtune.InputError, match="model weights"):
        longtune.generate(dataset=tiny.prompts([3, 4]), load_in_4bit=True, **options)


def test_a_quantized_weight_takes_four_and_a_half_bits(tmp_path):
    config = shapes.write_config(tmp_path, "Llama-3.1-8B")
    plan = longtune.plan(
        "generate", model_name_or_path=config, hardware="H100", max_length=64, load_in_4bit=True
    )
    count = plan["quantized_parameters"]
    assert count == plan["parameters"] - (2 * 128256 + 65) * 4096
    bits = 8 * plan["device"]["parts"]["weights"] - 16 * (plan["parameters"] - count)
    assert 4.5 <= bits / count <= 4.501


@pytest.mark.slow
def test_the_process_shrinks_as_the_plan_does(job, tmp_path):
    """So the plain weights are never all in memory."""
    wide = {"hidden_size": 1152, "intermediate_size": 4096, "head_dim": 64, "num_hidden_layers": 16}
    model = tiny.write_model(tmp_path / "wide", stored=torch.bfloat16, **wide)

    def measure(**options):
        out = tmp_path / f"out-{len(options)}"
        words = runs.words(model_name_or_path=model, output_dir=out, use_peft=True, **options)
        subprocess.run([*runs.PROGRAM, "sft", *job, *words], check=True)
        record = json.loads((out / "run.json").read_text())
        planned = sum(record["plan"][place]["arena_bytes"] for place in ("device", "host"))
        return record["measured"][0]["process_peak_bytes"], planned

    plain, packed = measure(), measure(load_in_4bit=True, use_bnb_nested_quant=True)
    assert plain[0] - packed[0] == pytest.approx(plain[1] - packed[1], rel=tolerance.PROCESS_GROWTH)
