"""Models with delta-rule layers, with `device="cuda"`."""

import pytest

import longtune
import probes
import reference
import runs
import sums
import tiny

SETTINGS = {
    "fused": {"layout": {"tile_tokens": 256}},
    "fused-host": {"layout": {"tile_tokens": 32, "keep": "input", "homes": "host"}},
    "plain": {"backend": "torch", "layout": {"tile_tokens": 32}},
}
REAL_HEADS = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}


def write_hybrid(folder, **fields):
    return tiny.write_gpu_model(folder / "model", **tiny.HYBRIDS["qwen3_5"] | fields)


@pytest.mark.parametrize(
    ("method", "setting"),
    sums.product(["full", "lora"], SETTINGS, quick=[("full", "fused")]),
)
def test_gradients(gpu, record_ratio, tmp_path, out, method, setting):
    model = write_hybrid(tmp_path)
    adapter = tiny.write_adapter(tmp_path / "adapter", model) if method == "lora" else None
    parity = probes.Bfloat16Parity(model, adapter)
    record_ratio(parity.check(out, device="cuda", **SETTINGS[setting]))


@pytest.mark.slow
def test_the_interleaved_projections_of_qwen3_next(gpu, record_ratio, tmp_path, out):
    """Without experts, whose nearly tied choices would outweigh all rounding."""
    fields = tiny.HYBRIDS["qwen3_next"] | {"mlp_only_layers": [0, 1, 2]}
    model = tiny.write_gpu_model(tmp_path / "model", **fields)
    # On fewer tokens, rounding alone moves this model's loss too far, in Transformers too.
    parity = probes.Bfloat16Parity(model, None, lengths=tiny.LENGTHS * 4)
    record_ratio(parity.check(out, device="cuda", **SETTINGS["fused"]))


@pytest.mark.slow
def test_a_real_models_heads(gpu, record_ratio, tmp_path, out):
    parity = probes.Bfloat16Parity(write_hybrid(tmp_path, **REAL_HEADS), None, lengths=[90, 30])
    record_ratio(parity.check(out, device="cuda", **SETTINGS["fused"]))


@pytest.mark.parametrize("backend", sums.first_is_quick(["auto", "torch"]))
def test_every_token_is_about_the_likeliest(gpu, tmp_path, backend):
    model, path = write_hybrid(tmp_path), tmp_path / "answers.jsonl"
    dataset = tiny.prompts([70, 2, 9])
    options = {"device": "cuda", "backend": backend, "max_new_tokens": 6, "threads": 1}
    longtune.generate(model_name_or_path=model, dataset=dataset, output_file=path, **options)
    exact = reference.load(model)
    for row, answer in zip(dataset, runs.completions(path), strict=True):
        prompt = row["input_ids"]
        logits = reference.logits(exact, {"input_ids": prompt + answer})[len(prompt) - 1 : -1]
        shortfall = logits.max(1).values - logits[range(len(answer)), answer]
        assert shortfall.max() < 0.1 * logits.std()
