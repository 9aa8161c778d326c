"""LLM2Vec's configs, its E5 folder and its masking."""

import json
import random
import string

import pytest
import safetensors.torch
import torch

import longtune
import probes
import runs
import tiny
import tolerance
from encoders import MARKER, Encoder

INSTRUCTIONS = {"short": "Find it", "long": ["Either", "Or"]}
FILES = {
    name: [
        {"query": f"{name} {n}?", "positive": f"{n}" * size, "negative": "no" * size}
        for n in range(count)
    ]
    for name, size, count in (("long", 20, 5), ("short", 1, 7))
}
COMMON = {
    "per_device_eval_batch_size": 64,
    "gradient_accumulation_steps": 1,
    "do_train": True,
    "overwrite_output_dir": True,
    "lora_r": 4,
    "gradient_checkpointing": True,
    "torch_dtype": "float32",
    "attn_implementation": "flash_attention_2",
}
SUPERVISED = COMMON | {
    "bidirectional": True,
    "pooling_mode": "mean",
    "dataset_name": "E5",
    "dataset_file_path": "e5",
    "remove_unused_columns": False,
    "learning_rate": 1e-2,
    "num_train_epochs": 3,
    "warmup_steps": 1,
    "per_device_train_batch_size": 2,
    "disable_tqdm": False,
    "max_seq_length": 512,
    "output_dir": "out",
    "logging_steps": 1,
    "save_steps": 200,
    "save_only_model": True,
    "stop_after_n_steps": 5,
    "seed": 42,
}
MNTP = COMMON | {
    "dataset_name": "texts.txt",
    "per_device_train_batch_size": 2,
    "do_eval": True,
    "max_seq_length": 32,
    "mask_token_type": "blank",
    "data_collator_type": "default",
    "mlm_probability": 0.2,
    "output_dir": "mntp",
    "evaluation_strategy": "steps",
    "eval_steps": 100,
    "save_steps": 200,
    "stop_after_n_steps": 3,
}


@pytest.fixture
def run(command, model, tmp_path):
    (tmp_path / "e5").mkdir()
    for name, rows in FILES.items():
        tiny.write_rows(tmp_path / "e5" / f"{name}.jsonl", rows)
    (tmp_path / "instructions.json").write_text(json.dumps(INSTRUCTIONS))
    (tmp_path / "texts.txt").write_text("A line of some length, to cut into blocks.\n\n" * 30)

    def embed(config, *words):
        (tmp_path / "config.json").write_text(
            json.dumps({"model_name_or_path": str(model)} | config)
        )
        return command("embed", "config.json", "--threads=1", *words)

    return embed


def test_an_mntp_config_and_then_a_supervised_one(run, model, out, tmp_path):
    outcome = run(MNTP)
    assert (outcome.code, outcome.err) == (0, "")
    assert "--learning_rate 5e-5 --objective mntp --use_peft true" in outcome.out
    assert len(runs.logged(tmp_path / "mntp", "eval_loss")) == 1

    config = SUPERVISED | {"peft_model_name_or_path": "mntp"}
    outcome = run(config, "--instructions=instructions.json")
    assert (outcome.code, outcome.err) == (0, "")
    adapter = json.loads((out / "adapter_config.json").read_text())
    assert [adapter[key] for key in ("r", "lora_alpha", "lora_dropout")] == [4, 8, 0.05]
    assert len(adapter["target_modules"]) == 7
    assert runs.logged(out, "learning_rate")[-1] == pytest.approx(1e-2 * 11 / 14)  # of 15 steps

    texts = ["One text", f"Find: {MARKER}another"]
    expected = Encoder(model, out, merged=tmp_path / "mntp").vectors(texts)
    longtune.merge(adapter=out, output_dir=tmp_path / "merged")
    for source in ({"adapter": out}, {"model_name_or_path": tmp_path / "merged"}):
        found = torch.from_numpy(longtune.encode(texts, **source))
        assert tolerance.relative_error(found, expected.detach()) < 10 * tolerance.FLOAT32_ROUNDING


def test_a_merged_adapter_is_not_rounded_to_the_models_type(tmp_path, out):
    tiny.write_tokenizer(tmp_path / "model")
    model = tiny.write_model(tmp_path / "model", stored=torch.bfloat16)
    merged = tiny.write_adapter(tmp_path / "merged", model)
    adapter = tiny.write_adapter(tmp_path / "adapter", model, r=2, target_modules=["v_proj"])
    rows = FILES["long"][:2]
    options = probes.probe(model, rows, out, adapter=adapter, peft_model_name_or_path=merged)
    runs.train("embed", **options)
    loss, gradients = Encoder(model, adapter, merged).contrast(rows)
    assert probes.probed(options)[0] == pytest.approx(loss, abs=tolerance.LOSS)
    tolerance.assert_tensors_close(probes.probed(options)[1], gradients, tolerance.GRADIENT)


def test_e5_steps_are_whole_batches_of_one_file(run, model, out):
    still = SUPERVISED | {"learning_rate": 0, "stop_after_n_steps": 10}
    outcome = run(still, "--instructions=instructions.json", "--shuffle=false")
    assert "leaves out 2 rows" in outcome.out
    turns = {"long": ["Either", "Or"], "short": ["Find it"] * 2}
    batches = [
        [
            row | {"query": f"{turn}; {MARKER}{row['query']}"}
            for row, turn in zip(rows[at:], turns[name], strict=False)
        ]
        for name, rows in FILES.items()
        for at in range(0, len(rows) - 1, 2)
    ]
    expected = [Encoder(model).contrast(batch)[0] for batch in batches]
    assert runs.logged(out, "loss") == pytest.approx(expected * 2, abs=tolerance.LOSS)

    run(still, "--instructions=instructions.json")
    is_long = [tokens > 100 for tokens in runs.logged(out, "tokens")]
    assert all(tokens == 40 or tokens > 140 for tokens in runs.logged(out, "tokens"))
    assert (sum(is_long[:5]), sum(is_long[5:])) == (2, 2)
    assert is_long[:5] != is_long[5:]


def test_instructions_come_from_an_installed_package_or_a_file(run, tmp_path, monkeypatch):
    run(SUPERVISED).assert_refused("--instructions", "llm2vec")
    (tmp_path / "some.yaml").write_text("short.jsonl: Find it")
    run(SUPERVISED, "--instructions=some.yaml").assert_refused("no instruction for long.jsonl")
    run(SUPERVISED, "--instructions=instructions.json", "--batch_size=8").assert_refused(
        "no file has"
    )

    package = tmp_path / "site" / "llm2vec"
    (package / "dataset").mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError")
    (package / "dataset" / "E5Data.py").write_text("E5_EMBEDDING_PROMPTS = {'short': 'Find it'}")
    monkeypatch.syspath_prepend(package.parent)
    outcome = run(SUPERVISED)
    assert outcome.code == 0
    assert "no instruction for them: long.jsonl" in outcome.out


@pytest.mark.parametrize("collator", ["default", "all_mask"])
def test_mntp_predicts_each_masked_token_from_the_position_before(model, out, collator):
    """The masks are drawn here as the docs describe them."""

    def derive(key, *values):
        for value in values:
            bits = (key + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
            bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
            key = bits ^ bits >> 31
        return key

    encoder = Encoder(model)
    tokenizer, block = encoder.tokenizer, 60
    words = random.Random(0).choices([*string.ascii_letters, "</s>"], k=4 * block + 7)
    ids = tokenizer("".join(words))["input_ids"]
    rows = []
    for number in range(4):
        row = tiny.row(ids[number * block : (number + 1) * block], prompt=block)
        for at, token in enumerate(row["input_ids"]):
            lot = derive(42, *b"mask", 1, number, at)
            if lot / 2**64 < 0.2 and token != tokenizer.eos_token_id:
                fate = 0 if collator == "all_mask" else derive(lot, 0) / 2**64
                other = derive(lot, 1) % len(tokenizer) if fate < 0.9 else token
                row["input_ids"][at] = tokenizer.get_vocab()["_"] if fate < 0.8 else other
                row["labels"][at] = token
        rows.append(row)

    options = probes.probe(
        model, [{"text": "".join(some)} for some in (words[:100], [], words[100:])], out
    )
    runs.train(
        "embed", **options | {"batch_size": 4}, max_length=block, data_collator_type=collator
    )
    loss, gradients = encoder.predict(rows)
    assert probes.probed(options)[0] == pytest.approx(loss, abs=tolerance.LOSS)
    tolerance.assert_tensors_close(probes.probed(options)[1], gradients, tolerance.GRADIENT)


def test_a_new_adapter_has_llm2vecs_names_and_says_what_it_is(run, command, model, tmp_path):
    run(MNTP)
    names = safetensors.torch.load_file(tmp_path / "mntp" / "adapter_model.safetensors")
    assert all(name.startswith("base_model.model.layers.") for name in names)
    outcome = command(
        "generate",
        "--adapter=mntp",
        "--dataset_name=texts.txt",
        "--output_file=a.jsonl",
        "--max_new_tokens=1",
    )
    assert "trained as an encoder" in outcome.err
