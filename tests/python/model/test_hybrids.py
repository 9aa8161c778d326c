"""Delta-rule layers give the recurrence's results under every layout, and keep samples apart."""

import shutil

import pytest
import torch
import transformers

import longtune
import probes
import ranks
import recurrence
import reference
import runs
import sums
import tiny
import tolerance

METHODS = ["full", "lora"]
# The longest sample is packed first. So with tiles of 8 or 24 tokens, samples begin on a tile's
# edge, and one token before and after one. The last three are shorter than the convolution.
LENGTHS = (144, 79, 65, 24, 17, 3, 2, 2)
PACKED = {"row_tokens": sum(LENGTHS)}
MODELS = [*tiny.HYBRIDS, "extreme"]
LAYOUTS = {
    3: {
        "ring": {"context": 3, "tile_tokens": 8},
        "ring from the disk": {"context": 3, "tile_tokens": 56, "keep": "input", "homes": "disk"},
        "tensor": {"tensor": 3, "tile_tokens": 24, "keep": "attention", "homes": "host"},
        "data": {"data": 3, "tile_tokens": 100},
    },
    7: {
        "ring": {"context": 7, "tile_tokens": 24, "keep": "attention"},
        "tiles shorter than the halo": {"context": 7, "tile_tokens": 2, "keep": "input"},
    },
}


def write_model(folder, name):
    family = "qwen3_5" if name == "extreme" else name
    tiny.write_model(folder, **tiny.HYBRIDS[family], eos_token_id=0, max_position_embeddings=512)
    if name == "extreme":  # From heads that never forget, to ones whose decay is below 1e-1000.
        model = reference.load(folder)
        for key, weight in model.named_parameters():
            if key.endswith("A_log"):
                weight.data = torch.linspace(-16, 9, len(weight))
        model.float().save_pretrained(folder)
    tiny.write_tokenizer(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Gives a model, and its adapter or None."""
    root = tmp_path_factory.mktemp("hybrids")

    def of(name, method="full"):
        model, adapter = root / name, root / f"{name}-lora"
        if not model.exists():
            write_model(model, name)
        if method == "lora" and not adapter.exists():
            tiny.write_adapter(adapter, model)
        return model, adapter if method == "lora" else None

    return of


@pytest.fixture(scope="module")
def errors_of():
    """Holds a probe that has run to the float64 recurrence, and to Transformers' own rule."""
    known = {}

    def references(model, adapter, rows):
        with recurrence.in_place_of_chunks(exact := reference.load(model, adapter)):
            by_tokens = reference.loss_and_gradients(exact, rows)
        return by_tokens, reference.loss_and_gradients(reference.load(model, adapter), rows)

    def check(probe):
        case = probe["model_name_or_path"], probe["adapter"], probe["dataset"]
        if str(case) not in known:
            known[str(case)] = references(*case)
        loss, gradients = probes.probed(probe)
        errors = []
        # Transformers sums the log-decays in float32, which the extreme ones are too much for.
        for expected_loss, expected in known[str(case)][: 1 if case[0].name == "extreme" else 2]:
            assert loss == pytest.approx(expected_loss, abs=tolerance.LOSS)
            tolerance.assert_tensors_close(gradients, expected, tolerance.GRADIENT)
            worst = max(tolerance.relative_error(gradients[key], expected[key]) for key in expected)
            errors.append(f"{abs(loss - expected_loss):.1e} {worst:.1e}")
        return ", ".join(errors)

    return check


def probe_of(files, output_dir, layout, rows=None):
    model, adapter = files
    rows = rows or tiny.rows(LENGTHS)
    return runs.DEFAULTS | probes.probe(
        model, rows, output_dir, adapter=adapter, layout=PACKED | layout
    )


@pytest.mark.parametrize(
    ("name", "method", "tile"),
    sums.product(
        MODELS,
        METHODS,
        [336, 24, 1],
        quick=[("qwen3_5", "full", 336), ("qwen3_next", "lora", 24), ("extreme", "full", 336)],
    ),
)
def test_one_device_has_the_gradients_of_the_recurrence(
    files, errors_of, out, record_property, name, method, tile
):
    probe = probe_of(files(name, method), out, {"tile_tokens": tile})
    runs.assert_peak_is_the_plan(runs.sft(**probe))
    record_property("errors", errors_of(probe))


@pytest.mark.parametrize(
    ("count", "cases"),
    [
        pytest.param(
            3,
            [("qwen3_5", "full", "ring from the disk"), ("qwen3_next", "lora", "tensor")],
            id="two",
        ),
        *[
            sums.slow(
                count,
                [(name, method, layout) for name in MODELS for method in METHODS],
                id=f"{count} {layout}",
            )
            for count, layouts in LAYOUTS.items()
            for layout in layouts
        ],
    ],
)
def test_so_have_several(files, errors_of, tmp_path, record_property, count, cases):
    jobs = [
        probe_of(files(name, method), tmp_path / str(at), LAYOUTS[count][layout])
        for at, (name, method, layout) in enumerate(cases)
    ]
    ranks.run_all(count, tmp_path, jobs)
    for case, job in zip(cases, jobs, strict=True):
        record_property(str(case), errors_of(job))


@pytest.mark.slow
def test_so_have_ranks_that_get_no_tokens(files, errors_of, tmp_path):
    jobs = [
        probe_of(files("qwen3_5"), tmp_path / str(length), {"context": 7}, tiny.rows([length]))
        for length in (4, 10)
    ]
    ranks.run_all(7, tmp_path, jobs)
    for job in jobs:
        errors_of(job)


@pytest.mark.parametrize("count", sums.first_is_quick([1, 3, 7]))
def test_changing_a_packed_sample_changes_no_bit_of_the_others(files, tmp_path, count):
    """Only the second token of every other sample is trained, and all after it are changed."""

    def rows_with(seed):
        rows = tiny.rows(LENGTHS)
        for row, other in list(zip(rows, tiny.rows(LENGTHS, seed=seed), strict=True))[::2]:
            row["input_ids"][2:] = other["input_ids"][2:]
            row["labels"] = row["input_ids"][:2] + [tiny.NO_LOSS] * (len(row["labels"]) - 2)
        return rows

    layout = {"context": count, "tile_tokens": 56}
    jobs = [
        probe_of(files("qwen3_5"), tmp_path / str(seed), layout, rows_with(seed)) for seed in (1, 2)
    ]
    if count > 1:
        ranks.run_all(count, tmp_path, jobs)
    else:
        for job in jobs:
            runs.sft(**job)
    (loss, gradients), (other_loss, other_gradients) = map(probes.probed, jobs)
    assert loss == other_loss
    tolerance.assert_same_bits(gradients, other_gradients)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_bfloat16_is_as_close_as_in_transformers(tmp_path, out, method):
    model = tiny.write_model(tmp_path / "model", stored=torch.bfloat16, **tiny.HYBRIDS["qwen3_5"])
    adapter = tiny.write_adapter(tmp_path / "adapter", model) if method == "lora" else None
    probes.Bfloat16Parity(model, adapter).check(out, layout={"tile_tokens": 24})


@pytest.mark.slow
def test_weight_decay_spares_what_transformers_spares(files, tmp_path):
    model, _ = files("qwen3_5")

    def after(decay):
        options = {"weight_decay": decay, "learning_rate": 0.1}
        probe = probes.probe(model, tiny.rows([9]), tmp_path / str(decay), **options)
        return runs.sft(**probe).weights

    plain, decayed = after(0), after(0.5)
    expected = transformers.Trainer.get_decay_parameter_names(None, reference.load(model))
    assert {name for name in plain if not torch.equal(plain[name], decayed[name])} == set(expected)


def generation_of(files, output_file, layout):
    model, adapter = files
    job = {"dataset": tiny.prompts(), "max_new_tokens": 24, "threads": 1, "layout": layout}
    return job | {"model_name_or_path": model, "adapter": adapter, "output_file": output_file}


def assert_answers_of_transformers(job):
    ids = [row["input_ids"] for row in job["dataset"]]
    expected = reference.answers(job["model_name_or_path"], ids, job["adapter"], max_new_tokens=24)
    assert runs.completions(job["output_file"]) == expected


@pytest.mark.parametrize(
    ("name", "method", "home"),
    sums.product(tiny.HYBRIDS, METHODS, ["device", "disk"], quick=[("qwen3_5", "lora", "device")]),
)
def test_greedy_answers_are_those_of_transformers(files, tmp_path, name, method, home):
    layout = {"homes": home, "tile_tokens": 32}
    job = generation_of(files(name, method), tmp_path / "answers.jsonl", layout)
    longtune.generate(**job)
    assert_answers_of_transformers(job)


def test_an_answer_ends_with_the_turn_that_the_config_does_not_name(files, tmp_path):
    model = shutil.copytree(files("qwen3_5")[0], tmp_path / "model")
    job = generation_of((model, None), tmp_path / "whole.jsonl", {})
    longtune.generate(**job)
    whole = runs.completions(job["output_file"])[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    end = next(token for token in whole[1:-1] if token < len(tokenizer))
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    tokenizer.save_pretrained(model)
    longtune.generate(**job | {"output_file": tmp_path / "ended.jsonl"})
    assert runs.completions(tmp_path / "ended.jsonl")[0] == whole[: whole.index(end) + 1]


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor", "pipeline", "data"])
def test_so_are_those_of_three_devices(files, tmp_path, split):
    jobs = [
        generation_of(files(name, "lora"), tmp_path / f"{name}.jsonl", {split: 3})
        for name in tiny.HYBRIDS
    ]
    ranks.run_all(3, tmp_path, [job | {"command": "generate"} for job in jobs])
    for job in jobs:
        assert_answers_of_transformers(job)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_dpo_has_the_gradients_of_the_reference(files, out, method):
    model, adapter = files("qwen3_5", method)
    probe = probes.probe(model, tiny.pairs(), out, adapter=adapter, beta=0.3)
    runs.train("dpo", **probe)
    exact, start = reference.load(model, adapter), reference.load(model, adapter)
    expected = reference.preference_loss_and_gradients(exact, start, tiny.pairs(), "sigmoid", 0.3)
    loss, gradients = probes.probed(probe)
    assert loss == pytest.approx(expected[0], abs=tolerance.LOSS)
    tolerance.assert_tensors_close(gradients, expected[1], tolerance.GRADIENT)
