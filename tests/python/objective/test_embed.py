"""Encoders learn as in float64, from the reference's files too, and load elsewhere."""

import functools
import json
import random
import string

import numpy
import pytest
import torch

import longtune
import probes
import ranks
import runs
import shapes
import sums
import tiny
import tolerance
from encoders import MARKER, Encoder

POOLINGS = ["mean", "weighted_mean", "last_token"]
AXES = ["data", "context", "tensor"]
PASSES = {"one pass": 400, "two passes": 48}


def texts(*lengths, seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices(string.ascii_letters, k=length)) for length in lengths]


TEXTS = texts(9, 41, 1, 20, 33, 5, 17, 12, 28, 3, 8, 14)
ROWS = [
    {"query": f"Find it: {MARKER}{TEXTS[0]}", "positive": TEXTS[1], "negative": TEXTS[2]},
    {"query": TEXTS[3], "positive": TEXTS[4]},
    {"query": TEXTS[5], "positive": TEXTS[6], "negative": TEXTS[7:9]},
    {"query": TEXTS[9], "positive": TEXTS[10], "negative": TEXTS[11]},
]
MASKED = [
    row
    | {"labels": [label if at % 3 == 1 else tiny.NO_LOSS for at, label in enumerate(row["labels"])]}
    for row in tiny.rows([41, 9, 33, 20], seed=1)
]


@pytest.fixture
def embed(model, out):
    files = {"model_name_or_path": model, "output_dir": out, "overwrite_output_dir": True}
    return functools.partial(runs.train, "embed", dataset=ROWS, **files)


def write_model(folder, family):
    tiny.write_tokenizer(folder)
    return tiny.write_model(folder, **tiny.FAMILIES[family])


def step(model, adapter, folder, objective, row, **layout):
    """The options of a probe. An objective is a pooling, or mntp."""
    chosen = {"objective": "mntp"} if objective == "mntp" else {"pooling_mode": objective}
    layout |= {"tile_tokens": 16, "row_tokens": row}
    rows = MASKED if objective == "mntp" else ROWS
    return runs.DEFAULTS | probes.probe(
        model, rows, folder, adapter=adapter, layout=layout, **chosen
    )


@functools.cache
def expected_of(model, adapter, objective):
    if objective == "mntp":
        return Encoder(model, adapter).predict(MASKED)
    return Encoder(model, adapter, pooling=objective).contrast(ROWS)


def check_step(options, record, expected=None):
    objective = options.get("objective") or options.get("pooling_mode")
    expected = expected or expected_of(options["model_name_or_path"], options["adapter"], objective)
    loss, gradients = probes.probed(options)
    if "lm_head.weight" not in expected[1]:
        assert not gradients.pop("lm_head.weight", torch.zeros(1)).any()
    assert loss == pytest.approx(expected[0], abs=tolerance.LOSS)
    tolerance.assert_tensors_close(gradients, expected[1], tolerance.GRADIENT)
    record("loss_error", abs(loss - expected[0]))
    record("error", max(tolerance.relative_error(gradients[n], g) for n, g in expected[1].items()))


@pytest.mark.each_value_once
@pytest.mark.parametrize("passes", PASSES)
@pytest.mark.parametrize("objective", [*POOLINGS, "mntp"])
def test_loss_and_gradients(model, adapter_or_none, out, record_property, objective, passes):
    options = step(model, adapter_or_none, out, objective, PASSES[passes])
    runs.assert_peak_is_the_plan(runs.Run(longtune.embed(**options)))
    check_step(options, record_property)


@pytest.mark.parametrize(
    "cases", sums.in_one_launch([False, True], [*POOLINGS, "mntp"], AXES, PASSES.values())
)
def test_loss_and_gradients_on_three_ranks(tmp_path, record_property, cases):
    model = write_model(tmp_path / "model", "llama-ungrouped")
    adapter = tiny.write_adapter(tmp_path / "adapter", model)
    jobs = [
        step(
            model,
            adapter if lora else None,
            tmp_path / f"{lora} {objective} {axis} {row}",
            objective,
            row,
            **{axis: 3},
        )
        for lora, objective, axis, row in cases
    ]
    encodings = [
        {"model_name_or_path": model, "texts": TEXTS, "output_file": tmp_path / f"{axis}.npy"}
        | {"command": "encode", "layout": {axis: 3, "tile_tokens": 8}, "batch_size": 5}
        for axis in AXES
    ]
    ranks.run_all(3, tmp_path, [*({"command": "embed"} | job for job in jobs), *encodings])
    for job in jobs:
        check_step(job, record_property)
    for job in encodings:
        assert_vectors(numpy.load(job["output_file"]), Encoder(model).vectors(TEXTS))


@pytest.mark.parametrize("family", ["llama-tied", "mistral-window", "qwen3-biases-windows"])
def test_other_families_and_their_windows(tmp_path, out, record_property, family):
    options = step(write_model(tmp_path / "model", family), None, out, "mean", 48, homes="disk")
    longtune.embed(**options)
    check_step(options, record_property)


def test_causal_attention_and_another_scale(model, out, record_property):
    options = step(model, None, out, "last_token", 48) | {"bidirectional": False, "loss_scale": 7}
    longtune.embed(**options)
    encoder = Encoder(model, pooling="last_token", bidirectional=False)
    check_step(options, record_property, encoder.contrast(ROWS, scale=7))


def test_dropout_is_the_same_in_both_passes(model, adapter, tmp_path):
    def gradients(name, dropout):
        options = step(model, adapter, tmp_path / f"{name} {dropout}", "mean", PASSES[name])
        longtune.embed(**options, lora_dropout=dropout)
        return probes.probed(options)

    loss, once = gradients("one pass", 0.5)
    tolerance.assert_tensors_close(gradients("two passes", 0.5)[1], once, tolerance.GRADIENT)
    assert abs(loss - gradients("one pass", 0)[0]) > 0.01


def test_on_a_gpu_it_is_as_close_as_the_cpu_in_bfloat16(gpu, tmp_path):
    tiny.write_tokenizer(tmp_path / "model")
    model = tiny.write_gpu_model(tmp_path / "model")

    def gradients(device):
        options = step(model, None, tmp_path / device, "weighted_mean", 48)
        longtune.embed(**options, device=device, dtype="bfloat16", loss_scale=2)
        return {name: g for name, g in probes.probed(options)[1].items() if name in exact}

    encoder = Encoder(model, pooling="weighted_mean")
    _, exact = encoder.contrast(ROWS, scale=2)
    tolerance.assert_as_close_as(gradients("cuda"), gradients("cpu"), exact)
    found = longtune.encode(
        TEXTS, model_name_or_path=tmp_path / "model", device="cuda", pooling_mode="weighted_mean"
    )
    assert_vectors(found, encoder.vectors(TEXTS), 4 * tolerance.BFLOAT16_ROUNDING)


def assert_vectors(found, expected, bound=10 * tolerance.FLOAT32_ROUNDING):
    assert found.dtype == numpy.float32
    by_row = [dict(enumerate(torch.as_tensor(each).detach())) for each in (found, expected)]
    tolerance.assert_tensors_close(*by_row, bound)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_vector_does_not_depend_on_its_neighbours(model, pooling):
    encode = functools.partial(longtune.encode, model_name_or_path=model, pooling_mode=pooling)
    expected = Encoder(model, pooling=pooling).vectors(TEXTS)
    assert_vectors(encode(TEXTS, batch_size=1), expected)
    assert_vectors(encode(TEXTS[::-1], layout={"tile_tokens": 7})[::-1].copy(), expected)
    assert_vectors(encode(TEXTS, layout={"homes": "disk", "row_tokens": 50}), expected)


def test_an_instruction_is_attended_to_and_not_pooled(model):
    rows = [{"text": f"Find it: {MARKER}this"}, {"text": "this", "instruction": "Find it:"}]
    found = longtune.encode(dataset=[*rows, {"text": "this"}], model_name_or_path=model)
    assert_vectors(found, Encoder(model).vectors([rows[0]["text"], rows[0]["text"], "this"]))
    assert tolerance.relative_error(*torch.from_numpy(found[1:])) > 0.01


def test_the_instruct_models_get_a_users_turn_which_their_adapters_record(embed, own_model, out):
    with tiny.editing(own_model / "config.json") as config:
        config["_name_or_path"] = "mistralai/Mistral-7B-Instruct-v0.2"
    expected = Encoder(own_model).vectors([f"[INST] Find: {MARKER}this [/INST]"])
    assert_vectors(
        longtune.encode([f"Find: {MARKER}this "], model_name_or_path=own_model), expected
    )
    embed(model_name_or_path=own_model, use_peft=True, max_steps=1)
    assert json.loads((out / "longtune.json").read_text())["text_template"] == "[INST] {} [/INST]"


@pytest.mark.parametrize("lora", [False, True])
def test_the_result_records_its_pooling_and_loads_as_the_docs_say(embed, out, tmp_path, lora):
    embed(use_peft=lora, pooling_mode="weighted_mean", learning_rate=1e-2, max_steps=2)
    if lora:
        longtune.merge(adapter=out, output_dir=tmp_path / "merged")
    folder = tmp_path / "merged" if lora else out
    found = longtune.encode(TEXTS, **{"adapter" if lora else "model_name_or_path": out})
    assert_vectors(found, Encoder(folder, pooling="weighted_mean").vectors(TEXTS))
    assert_vectors(longtune.encode(TEXTS, model_name_or_path=folder), found)

    embed(use_peft=lora, learning_rate=1e-2, max_steps=2)
    names = {"folder": str(out)}
    exec(runs.example_in("encoders.md", "def embed"), names)
    elsewhere = torch.stack([names["embed"](text) for text in TEXTS])
    assert_vectors(
        longtune.encode(TEXTS, **{"adapter" if lora else "model_name_or_path": out}), elsewhere
    )


def test_evaluation_ranks_each_query_among_all_held_out_texts(embed, model):
    rows = [{"query": text[:6], "positive": text} for text in texts(*[9] * 12, seed=3)]
    run = embed(eval_dataset=[*rows, rows[0]], batch_size=2, max_steps=1, learning_rate=0)
    scores = Encoder(model).scores([*rows, rows[0]])
    places = 1 + (scores > scores.diagonal()[:, None] + 1e-9).sum(1)
    assert 0 < (places == 1).sum() < len(places)
    assert run.logged("eval_accuracy") == pytest.approx([(places == 1).double().mean().item()])
    assert run.logged("eval_mrr") == pytest.approx([(1 / places).mean().item()])


def test_a_stopped_run_resumes_to_the_same_bits(embed, tmp_path, stop_after):
    options = {"dataset": ROWS * 2, "batch_size": 3, "max_steps": 5, "shuffle": True}
    unbroken = embed(output_dir=tmp_path / "unbroken", **options)
    embed(stop_after_n_steps=2, save_strategy="steps", **options)
    with pytest.raises(longtune.InputError, match="change of encoder"):
        embed(resume_from_checkpoint=True, pooling_mode="last_token", **options)
    tolerance.assert_same_bits(
        embed(resume_from_checkpoint=True, **options).weights, unbroken.weights
    )


def test_a_stopped_encoding_goes_on(model, tmp_path, stop_after, capfd):
    encode = functools.partial(longtune.encode, TEXTS, model_name_or_path=model, batch_size=2)
    unbroken, path = encode(), tmp_path / "vectors.npy"
    stop_after(40)
    with pytest.raises(longtune.StoppedError, match="of 12 vectors kept"):
        encode(output_file=path)
    assert not path.exists()
    stop_after(None)
    assert (encode(output_file=path) == unbroken).all()
    assert "An earlier run had encoded" in capfd.readouterr().out
    assert list(tmp_path.iterdir()) == [path]


def test_job_4_fits_and_its_memory_does_not_grow_with_the_batch(tmp_path):
    plan = functools.partial(
        longtune.plan,
        "embed",
        model_name_or_path=shapes.write_config(tmp_path, "Llama-3.1-8B"),
        lora_r=16,
        max_length=512,
        offload="none",
    )
    assert plan(hardware="10xRTX4090", per_device_train_batch_size=64)["fits"]
    assert plan(hardware="RTX4090", batch_size=640)["fits"]
    small = plan(hardware="RTX4090", batch_size=64)
    large = plan(hardware="RTX4090", batch_size=4096, layout=small["layout"])
    assert small["trained_parameters"] == 41_943_040
    assert large["fits"]
    assert large["device"]["arena_bytes"] == small["device"]["arena_bytes"]
    assert large["device"]["reserve_bytes"] == pytest.approx(
        small["device"]["reserve_bytes"], rel=0.1
    )


@pytest.mark.parametrize(
    ("rows", "words", "named"),
    [
        ([ROWS[0], {"query": " ", "positive": "a"}], [], ["line 2", "'query' is empty"]),
        ([ROWS[0], {"query": f"Find: {MARKER}", "positive": "a"}], [], ["line 2", "is empty"]),
        ([ROWS[0], {"query": "a", "negative": "b"}], [], ["line 2", "'positive' is missing"]),
        ([ROWS[0], {"query": "a", "positive": "b", "negative": [""]}], [], ["'negative' is empty"]),
        ([{"query": f"a{MARKER}b", "positive": "c", "instruction": "d"}], [], ["more than one"]),
        ([{"query": "a", "positive": "b", "negatives": ["c"]}], [], ["'negatives' would not"]),
        ([{"text": "a"}], [], ["line 1", "--objective mntp"]),
        (ROWS, ["--batch_size=1"], ["no negative at all", "1 row"]),
        (ROWS[1:2], [], ["no negative at all"]),
        (ROWS, ["--max_length=5"], ["line 1", "leaves nothing"]),
        (ROWS, ["--simcse_dropout=0.3"], ["SimCSE"]),
        (ROWS, ["--objective=simcse"], ["simcse", "supervised, mntp"]),
        (ROWS, ["--text_template=[INST]"], ["must hold {}"]),
        ([MASKED[0], {"text": "a"}], ["--objective=mntp"], ["line 2", "'labels'"]),
    ],
)
def test_bad_rows_are_refused(command, job, out, tmp_path, rows, words, named):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    command("embed", *job, f"--dataset_name={data}", *words).assert_refused(*named)
    assert not out.exists()


def test_a_last_batch_without_a_negative_is_left_out_and_counted(embed, capfd):
    assert embed(batch_size=3, num_train_epochs=2).logged("step") == [1, 2]
    assert "leaves out 1 row" in capfd.readouterr().out


def test_encode_refuses_an_empty_text_and_another_kind_of_file(command, model, tmp_path):
    data = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": "a"}, {"text": ""}])
    words = ["encode", *runs.words(model_name_or_path=model, dataset_name=data)]
    command(*words, "--output_file=out.npy").assert_refused("line 2", "'text' is empty")
    command(*words, f"--output_file={data}").assert_refused("no NumPy file")
    for name, text in (("gap.csv", 'text\na\n""\nb\n'), ("gap.txt", "a\nb\n\nc\n")):
        (tmp_path / name).write_text(text)
        outcome = command(*words, f"--dataset_name={name}", "--output_file=out.npy")
        outcome.assert_refused("line 3 is empty")
