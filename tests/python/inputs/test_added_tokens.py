"""New tokens grow the model, are trained, and reach Transformers and PEFT."""

import io
import json
import shutil

import peft
import pytest
import torch
import transformers

import longtune
import probes
import ranks
import reference
import runs
import tiny
import tolerance

START, END = NEW = ["<|start|>", "<|end|>"]
KNOWN = 101  # the size of the tiny tokenizer
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role[0] }}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a{% endif %}"
)
CHATS = [{"messages": tiny.conversation(word, "ok")} for word in ("one", "two", "six")]
ROWS = [*tiny.rows([30], tokens=range(KNOWN + 2)), tiny.row([KNOWN, 7, KNOWN + 1, KNOWN, 9])]
MODELS = {
    "tied": {"tie_word_embeddings": True, "vocab_size": KNOWN},
    "untied": {"vocab_size": KNOWN},
    "one spare row": {"vocab_size": KNOWN + 1},
    "padded": {"vocab_size": 128},
}
LORA = {"use_peft": True, "lora_dropout": 0}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind, fields in MODELS.items():
        shape = {"num_hidden_layers": 1, "num_key_value_heads": 3, "eos_token_id": 0}
        tiny.write_tokenizer(tiny.write_model(folder / kind, **shape | fields))
    return {kind: folder / kind for kind in MODELS}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """Only a tokenizer, with a template and the tokens that it needs."""
    folder = tmp_path_factory.mktemp("chat")
    tiny.write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(NEW, special_tokens=True)
    tokenizer.chat_template, tokenizer.eos_token = TEMPLATE, END
    tokenizer.save_pretrained(folder)
    return folder


def grown(folder):
    """The model with room for the new tokens, whose rows are the mean of the others."""
    model = reference.load(folder)
    size = model.config.vocab_size
    model.resize_token_embeddings(max(size, KNOWN + 2), mean_resizing=False)
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        end.weight.data[size:] = end.weight.data[:size].mean(0)
    return model


def in_peft(adapter):
    return peft.AutoPeftModelForCausalLM.from_pretrained(adapter).double()


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
def test_new_rows_of_a_16_bit_model_are_its_rounded_mean(train, tmp_path, stored):
    model = tiny.write_model(tmp_path / "half", stored=stored, **MODELS["untied"])
    tiny.write_tokenizer(model)
    run = train(
        model_name_or_path=model, dataset=ROWS, additional_special_tokens=NEW, learning_rate=0
    )
    mean = runs.read_weights(model)["lm_head.weight"].double().mean(0).to(stored)
    assert torch.equal(run.weights["lm_head.weight"][KNOWN], mean.float())


def test_full_training_starts_from_the_mean_on_every_layout(models, tmp_path):
    layouts = [{"context": 3, "tile_tokens": 7}, {"tensor": 3}]
    jobs = [
        runs.DEFAULTS
        | probes.probe(
            model, ROWS, tmp_path / f"{kind} {at}", layout=layout, additional_special_tokens=NEW
        )
        for kind, model in models.items()
        for at, layout in enumerate(layouts)
    ]
    ranks.run_all(3, tmp_path, jobs)
    for job in jobs:
        model = grown(job["model_name_or_path"])
        loss, expected = reference.loss_and_gradients(model, ROWS)
        moved = runs.changes(reference.trained(model), runs.read_weights(job["output_dir"]))
        gradients = {name: change.detach() / -probes.PROBING_RATE for name, change in moved.items()}
        assert runs.logged(job["output_dir"], "loss") == pytest.approx([loss], abs=tolerance.LOSS)
        tolerance.assert_tensors_close(gradients, expected, tolerance.GRADIENT)
        assert reference.load(job["output_dir"]).config.vocab_size == model.config.vocab_size


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        *((kind, {}) for kind in MODELS),
        ("tied", {"lora_modules_to_save": ["lm_head"]}),
        ("tied", {"lora_modules_to_save": ["embed_tokens"]}),
        ("tied", {"lora_modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        (
            "untied",
            {"lora_modules_to_save": ["lm_head"], "trainable_token_indices": [7, KNOWN + 1]},
        ),
    ],
    ids=str,
)
def test_an_adapter_with_new_tokens_loads_in_peft_and_here(models, train, tmp_path, kind, more):
    job = {
        "model_name_or_path": models[kind],
        "dataset": ROWS,
        "max_steps": 1,
        "learning_rate": 0.1,
    }
    job |= LORA | more | {"additional_special_tokens": NEW}
    first = train(**job)
    second = train(**job, adapter=first.folder)
    longtune.merge(adapter=first.folder, output_dir=tmp_path / "merged")
    merged = reference.load(tmp_path / "merged")

    start, trained = grown(models[kind]), reference.loss(in_peft(first.folder), ROWS)
    losses = [*first.logged("loss"), *second.logged("loss"), reference.loss(merged, ROWS)]
    expected = [reference.loss(start, ROWS), trained, trained]
    assert losses == pytest.approx(expected, abs=tolerance.LOSS)
    for end in ("model.embed_tokens", "lm_head"):
        moved = merged.get_submodule(end).weight - start.get_submodule(end).weight
        changed = moved.abs().amax(1).gt(1e-3).nonzero().flatten().tolist()
        assert {KNOWN, KNOWN + 1} <= set(changed)
        assert more or changed == [KNOWN, KNOWN + 1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert tokenizer.encode(f"{END}{START}") == [KNOWN + 1, KNOWN]
    assert set(NEW) <= set(tokenizer.all_special_tokens)


@pytest.mark.parametrize(
    "method", [{}, LORA | {"lora_target_modules": "all-linear"}], ids=["full", "lora"]
)
def test_another_models_template_brings_its_tokens(
    models, chat_model, train, command, monkeypatch, tmp_path, method
):
    job = {"model_name_or_path": models["untied"], "chat_template_path": chat_model}
    result = train(**job, **method, dataset=CHATS, max_steps=60, learning_rate=0.02).folder
    prompts = [{"prompt": tiny.conversation("one")}]
    longtune.generate(model_name_or_path=result, dataset=prompts, output_file=tmp_path / "a.jsonl")
    assert runs.read_rows(tmp_path / "a.jsonl")[0]["completion"] == "ok"
    monkeypatch.setattr("sys.stdin", io.StringIO("two\n"))
    assert longtune.chat(model_name_or_path=result)["messages"] == tiny.conversation("two", "ok")

    if method:
        longtune.merge(adapter=result, output_dir=(result := tmp_path / "merged"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(result)
    prompt = tokenizer.encode(f"{START}uone{END}{START}a")
    [answer] = reference.answers(result, [prompt], max_new_tokens=9)
    assert tokenizer.decode(answer) == f"ok{END}"
    assert (
        tokenizer.eos_token_id in json.loads((result / "config.json").read_text())["eos_token_id"]
    )
    command("chat", *runs.words(**job)).assert_refused(END, "Only training adds tokens")


def test_a_template_that_ends_with_a_known_token_adds_none(
    models, chat_model, train, tmp_path, capfd
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model, eos_token="</s>")
    tokenizer.save_pretrained(tmp_path / "chat")
    job = {"model_name_or_path": models["tied"], "chat_template_path": tmp_path / "chat"}
    run = train(**job, dataset=CHATS, max_steps=1)
    assert len(run.weights["model.embed_tokens.weight"]) == KNOWN
    assert f"{START} {END} are plain text" in "".join(capfd.readouterr())


def test_tokens_that_the_tokenizer_has_are_trained_too(models, command, job, out):
    words = ["--model_name_or_path", models["padded"], "--use_peft", "--dataset_name"]
    words.append(tiny.write_rows(out.parent / "chats.jsonl", CHATS))
    tokens = json.dumps(["</s>", "a, b"])
    assert command("sft", *job, *words, "--additional_special_tokens", tokens).code == 0
    config = json.loads((out / "adapter_config.json").read_text())
    assert config["trainable_token_indices"] == {"embed_tokens": [0, KNOWN], "lm_head": [0, KNOWN]}


@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["tied", "padded"])
def test_resuming_is_exact_and_needs_the_same_tokens(models, train, method, kind):
    job = {"model_name_or_path": models[kind], "dataset": tiny.rows(tokens=range(KNOWN)), **method}
    job |= {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.01}
    whole = train(**job, additional_special_tokens=NEW)
    job["resume_from_checkpoint"] = whole.folder / "checkpoint-1"
    tolerance.assert_same_bits(train(**job, additional_special_tokens=NEW).weights, whole.weights)
    with pytest.raises(longtune.InputError, match="change of method"):
        train(**job)


@pytest.mark.parametrize(
    "method",
    [{}, LORA, LORA | {"lora_modules_to_save": ["lm_head", "norm"]}],
    ids=["full", "rows", "whole"],
)
def test_self_play(models, chat_model, out, method):
    job = {"model_name_or_path": models["tied"], "chat_template_path": chat_model, **method}
    job |= {"dataset": CHATS, "max_new_tokens": 4, "max_steps": 2, "learning_rate": 1e-3}
    whole = runs.train("spin", **job, iterations=3, output_dir=out / "whole")
    runs.train("spin", **job, iterations=1, output_dir=out / "parts")
    parts = runs.train(
        "spin", **job, iterations=3, output_dir=out / "parts", resume_from_checkpoint="auto"
    )
    last = [runs.read_weights(out / run / "iteration-2" / "model") for run in ("whole", "parts")]
    tolerance.assert_same_bits(*last)
    assert whole.result.keys() == parts.result.keys()
    load = in_peft if method else reference.load
    assert load(out / "whole" / "iteration-2" / "model").config.vocab_size == KNOWN + 2


@pytest.mark.parametrize("kind", ["tied", "untied"])
@pytest.mark.parametrize(
    "second", [{}, LORA | {"lora_modules_to_save": ["norm"]}], ids=["full", "lora"]
)
def test_an_encoder_on_top_of_an_adapter_with_new_tokens(models, out, kind, second):
    texts = [f"{START}one{END}", f"two{END}", "six", f"{START}ten"]
    job = {"model_name_or_path": models[kind], "max_steps": 2, "learning_rate": 0.01}
    masked = {
        "objective": "mntp",
        "mlm_probability": 0.5,
        "max_length": 8,
        "dataset": [{"text": text} for text in texts],
    }
    runs.train(
        "embed", **job | masked | LORA, additional_special_tokens=NEW, output_dir=out / "first"
    )
    pairs = [{"query": texts[at], "positive": texts[at + 1]} for at in (0, 2)]
    job |= second | {"peft_model_name_or_path": out / "first", "dataset": pairs}
    result = runs.train(
        "embed", **job, additional_special_tokens=["<more>"], output_dir=out / "second"
    ).folder
    vectors = longtune.encode(texts, model_name_or_path=result)
    if second:
        longtune.merge(adapter=result, output_dir=(result := out / "merged"))
        theirs = transformers.AutoModel.from_pretrained(models[kind])
        for size, adapter in ((KNOWN + 2, "first"), (KNOWN + 3, "second")):
            theirs.resize_token_embeddings(size)
            theirs = peft.PeftModel.from_pretrained(theirs, out / adapter).merge_and_unload()
        ours = reference.load(result).model.state_dict()
        tolerance.assert_tensors_close(ours, theirs.state_dict(), tolerance.FLOAT32_ROUNDING)
    assert reference.load(result).lm_head.out_features == KNOWN + 3
    again = longtune.encode(texts, model_name_or_path=result)
    assert tolerance.relative_error(torch.tensor(vectors), torch.tensor(again)) < tolerance.LOSS


def test_a_plan_counts_the_new_rows_even_without_a_tokenizer(models, command):
    words = ["plan", "sft", "--max_length=8", "--use_peft", "--additional_special_tokens", *NEW]
    outputs = [
        command(*words, "--model_name_or_path", model).out
        for model in (models["tied"], models["tied"] / "config.json")
    ]
    trained = 16 * (60 + 60) + 16 * (60 + 30) + 2 * 60
    assert all(f"{trained:,} trained" in text for text in outputs)
    assert f"--additional_special_tokens '{START},{END}'" in outputs[0]


def test_bad_input(models, command, job, tmp_path):
    bare = shutil.copytree(
        models["tied"], tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*")
    )
    words = ["sft", *job, "--additional_special_tokens", START]
    command(*words, "--model_name_or_path", bare).assert_refused("needs a tokenizer")
    command(*words, "--eos_token", END).assert_refused(END, "--additional_special_tokens")
    for tokens in ([1], ["a", ""], {"a": "b"}):
        with pytest.raises(longtune.InputError, match="additional_special_tokens"):
            longtune.plan(model_name_or_path=bare, additional_special_tokens=tokens)


@pytest.mark.parametrize("text", ["['<a>','<b>']", '["<a>",1]'])
def test_a_malformed_list_adds_no_tokens(command, job, text):
    command("sft", *job, "--additional_special_tokens", text).assert_refused("JSON list")


def test_a_run_does_not_resume_with_other_new_tokens(models, train):
    job = LORA | {"model_name_or_path": models["untied"], "dataset": ROWS, "max_steps": 2}
    first = train(**job, additional_special_tokens=NEW, save_strategy="steps", save_steps=1)
    job["resume_from_checkpoint"] = first.folder / "checkpoint-1"
    with pytest.raises(longtune.InputError, match="--additional_special_tokens"):
        train(**job, additional_special_tokens=["<x>", "<y>"])


@pytest.mark.parametrize(("own", "other"), [("untied", "padded"), ("padded", "one spare row")])
def test_another_models_head_does_not_resize_the_model(models, command, tmp_path, own, other):
    adapter = tiny.write_adapter(tmp_path / "adapter", models[own], modules_to_save=["lm_head"])
    words = runs.words(adapter=adapter, model_name_or_path=models[other], output_dir="merged")
    command("merge", *words).assert_refused("Name the model that it was trained on")


def test_a_merged_model_stops_at_the_adapters_own_eos(models, chat_model, tmp_path, out):
    """TRL saves it only in the tokenizer."""
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    peft.get_peft_model(grown(models["untied"]).float(), config).save_pretrained(tmp_path / "a")
    transformers.AutoTokenizer.from_pretrained(chat_model).save_pretrained(tmp_path / "a")
    longtune.merge(adapter=tmp_path / "a", output_dir=out)
    assert KNOWN + 1 in transformers.GenerationConfig.from_pretrained(out).eos_token_id


def test_qlora_with_new_tokens_and_a_whole_head(models, train, tmp_path):
    job = {
        "model_name_or_path": models["untied"],
        "dataset": ROWS,
        "max_steps": 1,
        "load_in_4bit": True,
    }
    more = {"additional_special_tokens": NEW, "lora_modules_to_save": ["lm_head"]}
    first = train(**job | LORA | more, learning_rate=0.1)
    longtune.merge(
        adapter=first.folder, output_dir=tmp_path / "merged", load_in_4bit=True, dtype="float32"
    )
    expected = reference.loss(reference.load(tmp_path / "merged"), ROWS)
    assert train(**job, adapter=first.folder).logged("loss") == pytest.approx(
        [expected], abs=tolerance.LOSS
    )
