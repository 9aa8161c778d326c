"""The text inside a multimodal checkpoint trains, and the result is still the multimodal model."""

import functools
import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

import longtune
import multimodal
import probes
import quantized
import ranks
import reference
import runs
import sums
import tiny
import tolerance

ROWS = tiny.rows([45, 9])
STEP = {"dataset": ROWS, "max_steps": 1, "learning_rate": 0.01}
FILES = [(kind, "as published") for kind in multimodal.KINDS]
CHATS = [{"messages": tiny.conversation(word, "ok")} for word in ("one", "two")]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Tests leave these folders as they are."""

    @functools.cache
    def make(kind, names="as published"):
        return multimodal.write_model(tmp_path_factory.mktemp(kind), kind, names=names)

    return make


@pytest.fixture
def own(checkpoint, tmp_path):
    return lambda kind: shutil.copytree(checkpoint(kind), tmp_path / "own")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_loss_is(expected, train, model, **options):
    run = train(model_name_or_path=model, **STEP | options)
    assert run.logged("loss")[0] == pytest.approx(
        reference.loss(expected, ROWS), abs=tolerance.LOSS
    )
    return run


def assert_rest_is_unchanged(saved, source):
    """The names are the source's, and so are the bytes of all but the text model's weights."""
    before, after = runs.read_weights(source), runs.read_weights(saved)
    assert after.keys() == before.keys()
    for name, tensor in before.items():
        if not multimodal.is_text(name) or name.endswith("layer_scalar"):
            assert (after[name].dtype, after[name].shape) == (tensor.dtype, tensor.shape)
            assert torch.equal(
                *(each.flatten().view(torch.uint8) for each in (after[name], tensor))
            )
    for name, contents in multimodal.PROCESSOR_FILES.items():
        assert (saved / name).read_text() == contents


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        *FILES,
        ("mistral3", "in memory"),
        sums.slow("gemma3", "in memory"),
        sums.slow("gemma4_unified", "in memory"),
    ],
)
def test_full_fine_tuning_saves_the_multimodal_model(checkpoint, train, kind, names):
    model = checkpoint(kind, names)
    saved = assert_loss_is(multimodal.load(model), train, model).folder
    assert_rest_is_unchanged(saved, model)
    assert config_of(saved) == config_of(model)
    assert reference.loss(multimodal.load(saved), ROWS) < reference.loss(
        multimodal.load(model), ROWS
    )


@pytest.mark.parametrize(
    "kind", ["gemma4", "mistral3", *map(sums.slow, ["gemma3", "gemma4_unified"])]
)
def test_peft_loads_our_adapter_and_agrees_with_our_merge(checkpoint, train, out, kind):
    model = checkpoint(kind)
    beside = {"lora_modules_to_save": ["norm", "input_layernorm"], "trainable_token_indices": [5]}
    lora = {"use_peft": True, "lora_dropout": 0, "lora_target_modules": "all-linear"}
    run = train(model_name_or_path=model, **STEP | lora | beside)
    assert all(name.startswith("base_model.model.model.language_model.") for name in run.weights)
    adapted = multimodal.load(model, run.folder)
    assert_loss_is(adapted, train, model, adapter=run.folder)
    longtune.merge(adapter=run.folder, output_dir=out)
    assert_rest_is_unchanged(out, model)
    assert reference.loss(multimodal.load(out), ROWS) == pytest.approx(
        reference.loss(adapted, ROWS), abs=tolerance.LOSS
    )


@pytest.mark.parametrize("tied", [False, True])
def test_whole_ends_beside_lora(checkpoint, train, out, tied):
    model = checkpoint("gemma3")
    beside = {"lora_modules_to_save": ["lm_head"], "ensure_weight_tying": tied}
    run = train(model_name_or_path=model, use_peft=True, lora_dropout=0, **STEP | beside)
    adapted = peft.PeftModel.from_pretrained(multimodal.load(model), run.folder).double()
    longtune.merge(adapter=run.folder, output_dir=out)
    assert config_of(out)["tie_word_embeddings"] == tied
    assert_loss_is(adapted, train, out)
    assert_loss_is(multimodal.load(out), train, out)


def rename_keys(adapter, old, new):
    path = adapter / "adapter_model.safetensors"
    tensors = safetensors.torch.load_file(path)
    safetensors.torch.save_file(
        {name.replace(old, new): each.clone() for name, each in tensors.items()}, path
    )


@pytest.mark.parametrize(
    ("kind", "decoder"),
    [
        ("gemma3", "language_model.model."),
        ("gemma3", "model."),
        ("gemma4", "model.language_model."),
        sums.slow("gemma3", "model.language_model."),
        sums.slow("gemma4_unified", "model.language_model."),
        sums.slow("mistral3", "model.language_model."),
    ],
)
def test_we_load_their_adapter_from_any_class(checkpoint, train, tmp_path, capsys, kind, decoder):
    model = checkpoint(kind)
    targets = {"target_modules": r".*language_model.*_proj"} if decoder == "model." else {}
    adapter = multimodal.write_adapter(tmp_path / "adapter", model, **targets)
    expected = multimodal.load(model, adapter)
    rename_keys(adapter, "model.language_model.", decoder)
    if decoder == "model.":
        with tiny.editing(adapter / "adapter_config.json") as config:
            config["target_modules"] = ".*_proj"
    run = assert_loss_is(expected, train, model, adapter=adapter)
    assert ("would change nothing" in "".join(capsys.readouterr())) == (decoder != "model.")
    multimodal.load(model, run.folder)


def test_an_adapter_of_some_layers_keeps_its_shape(checkpoint, train, tmp_path):
    model = checkpoint("gemma4")
    fields = {
        "target_modules": r".*language_model.*[03]\.mlp\..*_proj",
        "rank_pattern": {"up_proj": 2},
    }
    adapter = multimodal.write_adapter(
        tmp_path / "adapter", model, modules_to_save=["lm_head"], **fields
    )
    run = assert_loss_is(multimodal.load(model, adapter), train, model, adapter=adapter)
    assert run.weights.keys() == runs.read_weights(adapter).keys()
    multimodal.load(model, run.folder)


def test_an_adapter_of_the_vision_tower_alone_is_refused(checkpoint, command, job, tmp_path):
    model = checkpoint("gemma3")
    targets = {"target_modules": ".*vision_tower.*q_proj", "trains_the_tower": True}
    adapter = multimodal.write_adapter(tmp_path / "adapter", model, **targets)
    command("sft", *job, *runs.words(model_name_or_path=model, adapter=adapter)).assert_refused(
        "outside the text model"
    )


def test_a_trained_vision_tower_is_never_lost(checkpoint, command, out, tmp_path, capfd):
    model = checkpoint("gemma3")
    adapter = multimodal.write_adapter(tmp_path / "adapter", model, trains_the_tower=True)
    command("merge", "--adapter", adapter, "--output_dir", out).assert_refused(
        "vision_tower", "merge_and_unload"
    )
    longtune.generate(
        adapter=adapter,
        dataset=tiny.prompts([5]),
        output_file=tmp_path / "a.jsonl",
        max_new_tokens=1,
    )
    assert "text never reaches" in "".join(capfd.readouterr())


ODD_TENSORS = {
    "model.audio_tower.count": torch.tensor(7),
    "model.audio_tower.mask": torch.tensor([True, False, True]),
    "model.audio_tower.codes.weight": torch.arange(5, dtype=torch.uint8),
    "model.audio_tower.eight_bits": torch.ones(3).to(torch.float8_e4m3fn),
    "model.audio_tower.nothing": torch.zeros(0, 3),
    "model.audio_tower.limit": torch.tensor(torch.inf, dtype=torch.float64),
    "model.audio_tower.rotary_emb.inv_freq": torch.ones(3, dtype=torch.float16),
}
UNUSED_KEYS = "model.language_model.layers.3.self_attn.k_proj.weight"


@pytest.mark.parametrize("lora", [False, True])
def test_any_tensor_is_carried_through_a_checkpoint(own, train, out, tmp_path, lora):
    model = own("gemma4")
    with quantized.editing_tensors(model) as tensors:
        tensors.update(ODD_TENSORS | {UNUSED_KEYS: torch.rand(20, 60)})
    options = STEP | {
        "max_steps": 2,
        "save_strategy": "steps",
        "save_steps": 1,
        "dtype": "bfloat16",
    }
    options |= {"model_name_or_path": model, "use_peft": lora}
    unbroken = train(**options)
    shutil.copytree(unbroken.folder / "checkpoint-1", out / "checkpoint-1")
    resumed = train(output_dir=out, resume_from_checkpoint=True, **options)
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    assert (resumed.folder / name).read_bytes() == (unbroken.folder / name).read_bytes()
    saved = (
        longtune.merge(adapter=out, output_dir=tmp_path / "merged")["output_dir"] if lora else out
    )
    assert_rest_is_unchanged(tmp_path / saved, model)
    assert torch.equal(
        *(runs.read_weights(each)[UNUSED_KEYS] for each in (tmp_path / saved, model))
    )


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dpo", {"dataset": tiny.pairs(), "max_steps": 1}),
        ("embed", {"dataset": [{"query": "a", "positive": "b", "negative": "c"}], "max_steps": 1}),
        ("spin", {"dataset": CHATS, "iterations": 2, "max_new_tokens": 2}),
    ],
    ids=["dpo", "embed", "spin"],
)
@pytest.mark.parametrize("lora", [False, True])
def test_the_other_commands_save_it_too(checkpoint, out, tmp_path, name, options, lora):
    model = checkpoint("mistral3")
    saved = runs.train(
        name, model_name_or_path=model, output_dir=out, use_peft=lora, **options
    ).folder
    if lora and name == "embed":
        transformers.AutoModel.from_pretrained(model).save_pretrained(tmp_path / "bare")
        multimodal.load(tmp_path / "bare", saved, transformers.AutoModel)
    if lora:
        longtune.merge(adapter=saved, output_dir=tmp_path / "merged")
        saved = tmp_path / "merged"
    assert_rest_is_unchanged(saved, model)
    multimodal.load(saved)


def test_gemma_3s_multimodal_class_has_no_cap_on_its_logits(own, train, capsys):
    model = own("gemma3")
    with tiny.editing(model / "config.json") as config:
        config["text_config"]["final_logit_softcapping"] = 1.0
    assert_loss_is(multimodal.load(model), train, model)
    assert "ignores final_logit_softcapping" in "".join(capsys.readouterr())


@pytest.mark.parametrize("tied", [False, True])
def test_without_the_key_the_files_say_whether_the_ends_are_tied(train, tmp_path, tied):
    text = {"model_type": "mistral", "rope_parameters": None, "sliding_window": 9}
    model = multimodal.write_model(
        tmp_path / "model", "mistral3", text=text, tie_word_embeddings=tied
    )
    with tiny.editing(model / "config.json") as config:
        del config["tie_word_embeddings"]
        config["text_config"]["layer_types"] = ["full_attention"] * 3
    saved = assert_loss_is(multimodal.load(model), train, model).folder
    assert_rest_is_unchanged(saved, model)


def test_the_text_models_stop_token_is_the_last_resort(own, tmp_path):
    model = own("gemma3")
    (model / "generation_config.json").unlink()
    with tiny.editing(model / "config.json") as config:
        config["text_config"]["eos_token_id"] = list(range(tiny.VOCABULARY))
    answers = tmp_path / "answers.jsonl"
    longtune.generate(
        model_name_or_path=model, dataset=tiny.prompts([5]), output_file=answers, max_new_tokens=9
    )
    assert len(runs.completions(answers)[0]) == 1


def test_new_tokens_and_a_new_scaling_go_into_the_text_config(train, tmp_path):
    model = multimodal.write_model(tmp_path / "model", "gemma3", text={"vocab_size": 101})
    scaling = {"rope_type": "linear", "factor": 2.0}
    saved = train(
        model_name_or_path=model,
        dataset=CHATS,
        additional_special_tokens=["<a>"],
        rope_scaling=scaling,
    ).folder
    text = multimodal.load(saved).config.text_config
    assert text.vocab_size == 102
    assert text.rope_parameters["full_attention"]["factor"] == 2
    assert "vocab_size" not in config_of(saved)


def test_a_processors_own_chat_template_is_saved(own, train):
    model = own("mistral3")
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    saved = train(model_name_or_path=model, additional_special_tokens=["<a>"], **STEP).folder
    assert list(saved.glob("chat_template.*"))


def in_fp8(folder, model):
    return quantized.write_fp8(folder, model, None)


@pytest.mark.parametrize("write", [in_fp8, quantized.write_four_bit], ids=["fp8", "4 bits"])
def test_a_quantized_tower_is_unpacked_with_the_rest(train, tmp_path, out, write):
    tower = multimodal.KINDS["gemma3"][1]["vision_config"] | {
        "hidden_size": 64,
        "intermediate_size": 64,
        "vision_use_head": False,
    }
    fields = {"text": quantized.WHOLE_BLOCKS, "names": "in memory", "vision_config": tower}
    packed, unpacked = write(
        tmp_path / "packed", multimodal.write_model(tmp_path / "model", "gemma3", **fields)
    )
    expected = multimodal.load(unpacked)
    run = assert_loss_is(expected, train, packed, use_peft=True)
    longtune.merge(adapter=run.folder, output_dir=out)
    assert "quantization_config" not in config_of(out)
    tolerance.assert_tensors_close(
        multimodal.load(out).model.vision_tower.state_dict(),
        expected.model.vision_tower.state_dict(),
        tolerance.FLOAT32_ROUNDING,
    )


@pytest.mark.parametrize("decoder", ["model.language_model", "language_model.model"])
def test_a_plan_follows_the_list_of_plain_modules(checkpoint, tmp_path, decoder):
    def planned(skipped):
        method = {
            "quant_method": "fp8",
            "weight_block_size": None,
            "modules_to_not_convert": skipped,
        }
        path = tmp_path / "config.json"
        path.write_text(
            json.dumps(config_of(checkpoint("mistral3")) | {"quantization_config": method})
        )
        return longtune.plan(model_name_or_path=path, max_length=8, use_peft=True)

    every, some = planned(["model.vision_tower"]), planned([f"{decoder}.layers.1.mlp"])
    assert every["quantized_parameters"] - some["quantized_parameters"] == 3 * 60 * 77


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda config: config.pop("text_config"), ["has no text_config"]),
        (
            lambda config: config["text_config"].update(model_type="llama"),
            ["text_config", "llama", "gemma3_text"],
        ),
        (
            lambda config: config["text_config"].update(num_hidden_layers=4, layer_types=None),
            ["language_model.model.layers.3."],
        ),
    ],
    ids=["no text", "another text", "a missing tensor"],
)
def test_a_wrong_config_is_refused(own, command, job, change, names):
    model = own("gemma3")
    with tiny.editing(model / "config.json") as config:
        change(config)
    command("sft", *job, "--model_name_or_path", model).assert_refused(*names)


def test_the_weights_of_a_text_model_are_refused(own, command, job):
    model = tiny.write_model(own("gemma3"), **tiny.FAMILIES["gemma3"])
    with tiny.editing(model / "config.json") as config:
        config.update(model_type="gemma3", text_config=dict(config))
    command("sft", *job, "--model_name_or_path", model).assert_refused("text model alone")


@pytest.mark.parametrize("kind", sums.first_is_quick(["mistral3", "gemma3", "gemma4_unified"]))
def test_gradients_reach_the_tensors_of_the_same_name(checkpoint, out, kind):
    model = checkpoint(kind, "in memory")
    _, gradients = probes.loss_and_gradients(model, ROWS, out)
    _, expected = reference.loss_and_gradients(multimodal.load(model), ROWS)
    expected = {name: each for name, each in expected.items() if multimodal.is_text(name)}
    tolerance.assert_tensors_close(
        {name: gradients[name] for name in expected}, expected, tolerance.GRADIENT
    )


def test_the_room_to_save_counts_what_is_carried(own, command, job):
    model, size = own("gemma4"), 1 << 42
    entry = {"dtype": "I64", "shape": [size // 8], "data_offsets": [0, size]}
    header = json.dumps({"model.audio_tower.huge": entry}).encode()
    with (model / "tower.safetensors").open("wb") as file:  # It is sparse, and takes no room.
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    (model / "model.safetensors").rename(model / "text.safetensors")
    shards = {"text": "text.safetensors", "tower": "tower.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    command("sft", *job, "--model_name_or_path", model).assert_refused("4.00 TiB", code=4)


@pytest.mark.slow
def test_several_ranks_write_one_file(checkpoint, tmp_path):
    model = checkpoint("gemma4")
    options = runs.DEFAULTS | STEP | {"model_name_or_path": model}
    axes = ["data", "context", "tensor"]
    jobs = [options | {"layout": {axis: 2}, "output_dir": tmp_path / axis} for axis in axes]
    ranks.run_all(2, tmp_path, jobs)
    for axis in axes:
        assert_rest_is_unchanged(tmp_path / axis, model)
        multimodal.load(tmp_path / axis)
