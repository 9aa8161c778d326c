"""Mixtures of experts with `device="cuda"`.

In bfloat16, a token whose last choice is nearly tied may go to another expert than in float64, in
Transformers too. That one token would outweigh all rounding, so these tests avoid such ties.
"""

import pytest
import torch

import longtune
import probes
import reference
import runs
import sums
import tiny
import tolerance

# Several times what rounding to bfloat16 moves a router's logit, as a share of the logits' spread.
CLEAR_LEAD = 0.06
SETTINGS = {
    "fused": {"layout": {"tile_tokens": 64}},
    "fused-host": {"layout": {"tile_tokens": 16, "keep": "input", "homes": "host"}},
    "plain": {"backend": "torch", "layout": {"tile_tokens": 32}},
}
ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


class Leads(torch.overrides.TorchFunctionMode):
    """Notes by how much each token's last chosen logit leads the next one, in every router."""

    def __init__(self):
        super().__init__()
        self.of_layers = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function.__name__ == "topk":
            scores = arguments[0]
            logits = scores.log() if torch.allclose(scores.sum(-1), scores.new_ones(1)) else scores
            best = logits.topk(result.values.shape[-1] + 1).values
            self.of_layers.append((best[..., -2] - best[..., -1]) / logits.std(-1).mean())
        return result


def near_ties(model, ids):
    with torch.no_grad(), Leads() as leads:
        model(ids, use_cache=False)
    return torch.stack(leads.of_layers).amin(0).view_as(ids) < CLEAR_LEAD


def rows_without_ties(model, count, length):
    """Tied tokens are drawn again. That changes only later tokens, so it comes to an end."""
    generator = torch.Generator().manual_seed(0)

    def drawn():
        return torch.randint(model.config.vocab_size, (count, length), generator=generator)

    ids = drawn()
    while (tied := near_ties(model, ids)).any():
        ids = torch.where(tied, drawn(), ids)
    return [tiny.row(each) for each in ids.tolist()]


def write_mixture(folder, family, **fields):
    return tiny.write_gpu_model(folder / "model", **tiny.MIXTURES[family] | fields)


@pytest.mark.parametrize(
    ("family", "method", "setting"),
    [
        ("gpt_oss", "full", "fused"),
        *[sums.slow(family, "lora", "fused") for family in tiny.MIXTURES],
        *[sums.slow(family, "full", "fused-host") for family in tiny.MIXTURES],
        sums.slow("gpt_oss", "lora", "plain"),
        sums.slow("qwen2_moe", "full", "plain"),
    ],
)
def test_every_mixture(gpu, record_ratio, tmp_path, out, family, method, setting):
    model = write_mixture(tmp_path, family)
    adapter = None
    if method == "lora":
        adapter = tiny.write_adapter(tmp_path / "adapter", model, **ON_EXPERTS)
    # Gemma 4 trains one scale for each expert. So few values need more batches to rule out luck.
    steps = 9 if (family, method) == ("gemma4-experts", "full") else 3
    rows = rows_without_ties(reference.load(model, adapter), count=4 * steps, length=24)
    parity = probes.Bfloat16Parity(model, adapter, batches=[rows[at::steps] for at in range(steps)])
    record_ratio(parity.check(out, device="cuda", **SETTINGS[setting]))


@pytest.mark.slow
def test_experts_that_are_wide_and_busy_enough_for_the_large_tiles(
    gpu, record_ratio, tmp_path, out
):
    model = write_mixture(tmp_path, "qwen3_moe", hidden_size=136, moe_intermediate_size=72)
    rows = rows_without_ties(reference.load(model), count=36, length=24)
    parity = probes.Bfloat16Parity(model, None, batches=[rows[at::3] for at in range(3)])
    record_ratio(parity.check(out, device="cuda", layout={"tile_tokens": 512, "row_tokens": 512}))


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_4_bit_experts_train_as_their_unpacked_values_do(gpu, tmp_path, setting):
    model = write_mixture(tmp_path, "qwen3_moe", hidden_size=128, moe_intermediate_size=72)
    nothing = tiny.write_adapter(tmp_path / "nothing", model, lora_alpha=1e-60)
    unpacked = tmp_path / "unpacked"
    longtune.merge(adapter=nothing, load_in_4bit=True, output_dir=unpacked)
    adapter = tiny.write_adapter(tmp_path / "adapter", model)
    rows = rows_without_ties(reference.load(unpacked, adapter), count=2, length=32)
    options = {"device": "cuda", "adapter": adapter, **SETTINGS[setting]}
    packed = probes.loss_and_gradients(model, rows, tmp_path / "a", load_in_4bit=True, **options)
    plain = probes.loss_and_gradients(unpacked, rows, tmp_path / "b", **options)
    assert packed[0] == pytest.approx(plain[0], abs=tolerance.LOSS)
    tolerance.assert_tensors_close(packed[1], plain[1], tolerance.BFLOAT16_ROUNDING)


@pytest.mark.parametrize(
    "family", sums.first_is_quick(sorted(tiny.MIXTURES, key=lambda name: name != "gpt_oss"))
)
def test_every_token_after_a_clear_choice_is_about_the_likeliest(gpu, tmp_path, family):
    model, path = write_mixture(tmp_path, family), tmp_path / "answers.jsonl"
    exact = reference.load(model)
    prompts = [row["input_ids"] for row in rows_without_ties(exact, count=3, length=9)]
    dataset = [{"input_ids": prompt} for prompt in prompts]
    options = {"device": "cuda", "max_new_tokens": 8, "threads": 1}
    longtune.generate(model_name_or_path=model, dataset=dataset, output_file=path, **options)
    shortfalls = []
    for prompt, answer in zip(prompts, runs.completions(path), strict=True):
        choosing = slice(len(prompt) - 1, -1)
        logits = reference.logits(exact, {"input_ids": prompt + answer})[choosing]
        shortfall = (logits.max(1).values - logits[range(len(answer)), answer]) / logits.std()
        tied = near_ties(exact, torch.tensor([prompt + answer]))[0, choosing]
        shortfalls += shortfall[~tied].tolist()
    assert len(shortfalls) > 2 * len(prompts)
    assert max(shortfalls) < 0.1
