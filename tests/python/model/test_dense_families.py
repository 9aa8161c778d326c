"""What Gemma, Phi, OLMo and Ministral add to a layer holds under every layout and command."""

import numpy as np
import pytest
import torch
import transformers

import longtune
import probes
import quantized
import ranks
import reference
import runs
import sums
import tiny
import tolerance

# Three key heads, so that two tensor-parallel ranks have unequal parts.
UNEVEN = {"num_key_value_heads": 3}
SPLIT_APART = ["olmo2", "phi3-longrope", "gemma4-shared-per-layer"]
OTHERS = [
    name
    for name in tiny.FAMILIES
    if name.startswith(("gemma", "phi", "olmo", "ministral")) and name not in SPLIT_APART
]
ALL = SPLIT_APART + OTHERS
METHODS = ["full", "lora"]
LAYOUTS = {
    "tensor": {"tensor": 2},
    "tensor-offloaded": {"tensor": 2, "keep": "input", "homes": "host"},
    "ring": {"context": 2, "keep": "attention"},
    "data-on-disk": {"data": 2, "homes": "disk"},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Gives a family's model, and its adapter or None."""
    root = tmp_path_factory.mktemp("dense")

    def of(family, method="full"):
        model, adapter = root / family, root / f"{family}-lora"
        if not model.exists():
            fields = tiny.FAMILIES[family] | UNEVEN
            if "num_global_key_value_heads" in fields:
                fields["num_global_key_value_heads"] = 2
            tiny.write_model(model, **fields)
            tiny.write_tokenizer(model)
        if method == "lora" and not adapter.exists():
            tiny.write_adapter(adapter, model)
        return model, adapter if method == "lora" else None

    return of


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([(f, m, "tensor") for f in SPLIT_APART for m in METHODS], id="split apart"),
        sums.slow([(f, m, layout) for f in ALL for m in METHODS for layout in LAYOUTS], id="all"),
    ],
)
def test_two_ranks_have_the_gradients_of_transformers(files, tmp_path, record_property, cases):
    rows, jobs = tiny.rows([53, 5, 29]), []
    for at, (family, method, layout) in enumerate(cases):
        model, adapter = files(family, method)
        options = {"adapter": adapter, "layout": LAYOUTS[layout] | {"tile_tokens": 16}}
        jobs.append(runs.DEFAULTS | probes.probe(model, rows, tmp_path / str(at), **options))
    ranks.run_all(2, tmp_path, jobs)
    for case, job in zip(cases, jobs, strict=True):
        exact = reference.load(job["model_name_or_path"], job["adapter"])
        expected_loss, expected = reference.loss_and_gradients(exact, rows)
        loss, gradients = probes.probed(job)
        assert loss == pytest.approx(expected_loss, abs=tolerance.LOSS), case
        tolerance.assert_tensors_close(gradients, expected, tolerance.GRADIENT)
        error = max(tolerance.relative_error(gradients[n], expected[n]) for n in expected)
        record_property(" ".join(case), f"{abs(loss - expected_loss):.1e} {error:.1e}")


@pytest.mark.parametrize("length", [tiny.ORIGINAL_POSITIONS, tiny.ORIGINAL_POSITIONS + 1])
def test_longrope_goes_by_each_samples_own_length(files, out, length):
    probes.assert_parity(files("phi3-longrope")[0], tiny.rows([length, 70, 9]), out)


@pytest.mark.parametrize(
    "targets", sums.first_is_quick([["q_proj"], ["per_layer_model_projection"]])
)
def test_an_adapter_on_a_few_of_gemma_4s_projections(files, tmp_path, out, targets):
    model, _ = files("gemma4-shared-per-layer")
    adapter = tiny.write_adapter(tmp_path / "lora", model, target_modules=targets)
    probes.assert_parity(model, tiny.rows(), out, adapter=adapter, layout={"keep": "input"})


@pytest.mark.parametrize(
    ("family", "nested"),
    sums.product(ALL, [False, True], quick=[("phi3-longrope", False), (SPLIT_APART[2], False)]),
)
def test_qlora_on_what_bitsandbytes_stored(files, tmp_path, out, family, nested):
    plain, adapter = files(family, "lora")
    stored, unpacked = quantized.write_four_bit(
        tmp_path / "stored", plain, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    rows = tiny.rows()
    expected = reference.loss_and_gradients(reference.load(unpacked, adapter), rows)
    probes.assert_parity(stored, rows, out, expected=expected, adapter=adapter)
    if not nested:  # Its nested codes are not always the nearest, and ours are.
        options = {"adapter": adapter, "load_in_4bit": True}
        probes.assert_parity(plain, rows, tmp_path / "on load", expected=expected, **options)


@pytest.mark.slow
def test_fused_quantized_matrices_on_tensor_parallel_ranks(files, tmp_path):
    plain, adapter = files("phi3-longrope", "lora")
    rows, prompts = tiny.rows(), tiny.prompts([33, 4])
    folders = [
        quantized.write_four_bit(tmp_path / "nf4", plain, bnb_4bit_quant_type="nf4"),
        quantized.write_fp8(tmp_path / "fp8", plain, [7, 24]),
    ]
    common = runs.DEFAULTS | {"adapter": adapter, "layout": {"tensor": 3}}
    steps = [
        common | probes.probe(stored, rows, stored / ".." / f"{stored.name}-out")
        for stored, _ in folders
    ]
    answering = {"command": "generate", "dataset": prompts, "max_new_tokens": 12, "threads": 1}
    answering |= {"adapter": adapter, "tensor_parallel": 3}
    answers = [
        answering | {"model_name_or_path": stored, "output_file": tmp_path / f"{stored.name}.jsonl"}
        for stored, _ in folders
    ]
    ranks.run_all(3, tmp_path, steps + answers)
    ids = [row["input_ids"] for row in prompts]
    for (_, unpacked), step, answered in zip(folders, steps, answers, strict=True):
        _, expected = reference.loss_and_gradients(reference.load(unpacked, adapter), rows)
        tolerance.assert_tensors_close(probes.probed(step)[1], expected, tolerance.GRADIENT)
        greedy = reference.greedy_answers(unpacked, ids, adapter, max_new_tokens=12)
        assert runs.completions(answered["output_file"]) == greedy


@pytest.mark.parametrize(
    ("family", "method"), sums.product(ALL, METHODS, quick=[(SPLIT_APART[2], "lora")])
)
def test_dpo_has_the_gradients_of_the_reference(files, out, family, method):
    model, adapter = files(family, method)
    pairs = tiny.pairs()
    options = probes.probe(model, pairs, out, adapter=adapter, beta=0.3)
    runs.train("dpo", **options)
    _, expected = reference.preference_loss_and_gradients(
        reference.load(model, adapter), reference.load(model, adapter), pairs, "sigmoid", 0.3
    )
    tolerance.assert_tensors_close(probes.probed(options)[1], expected, tolerance.GRADIENT)


@pytest.mark.parametrize(
    ("family", "method"),
    sums.product(ALL, METHODS, quick=[("phi3-longrope", "lora"), (SPLIT_APART[2], "full")]),
)
def test_a_run_with_8_bit_moments_resumes_to_the_same_bits(files, train, family, method):
    model, adapter = files(family, method)
    options = {"model_name_or_path": model, "adapter": adapter, "optim": "adamw_8bit"}
    options |= {"max_steps": 3, "batch_size": 2, "layout": {"homes": "host"}}
    whole = train(**options, save_strategy="steps", save_steps=2)
    resumed = train(**options, resume_from_checkpoint=whole.folder / "checkpoint-2")
    tolerance.assert_same_bits(resumed.weights, whole.weights)
    runs.assert_peak_is_the_plan(resumed)


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL)
def test_a_causal_encoder_gives_the_mean_of_transformers_states(files, tmp_path, family):
    model, _ = files(family)
    texts = ["A text that is longer than the window, and than the original positions.", "Short"]
    path = tmp_path / "vectors.npy"
    longtune.encode(
        model_name_or_path=model,
        dataset=[{"text": text} for text in texts],
        output_file=path,
        bidirectional=False,
        threads=1,
    )
    decoder = reference.load(model).model
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    for text, vector in zip(texts, torch.from_numpy(np.load(path)), strict=True):
        states = decoder(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0]
        assert torch.cosine_similarity(vector.double(), states.mean(0), 0) > 1 - tolerance.LOSS


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ALL)
def test_embed_and_spin_save_what_transformers_loads(files, tmp_path, family, method):
    data = {
        "embed": {"dataset": [{"query": "a b", "positive": "c"}, {"query": "d", "positive": "ef"}]},
        "spin": {
            "dataset": [{"messages": tiny.conversation(word, "yes")} for word in "abc"],
            "iterations": 2,
            "max_new_tokens": 4,
        },
    }
    model, _ = files(family)
    rows = tiny.rows([30])
    for name, options in data.items():
        out, lora = tmp_path / name, method == "lora"
        settings = {"use_peft": lora, "max_steps": 2, "learning_rate": 1e-4}
        runs.train(name, model_name_or_path=model, output_dir=out, **options | settings)
        saved = max(out.rglob("adapter_config.json" if lora else "config.json")).parent
        if lora:
            longtune.merge(adapter=saved, output_dir=tmp_path / f"merged-{name}")
            saved = tmp_path / f"merged-{name}"
        before = reference.loss(reference.load(model), rows)
        assert 0 < abs(reference.loss(reference.load(saved), rows) - before) < 0.3
