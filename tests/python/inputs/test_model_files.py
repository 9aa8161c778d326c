"""Models as they are published: the first Qwen, pickles, and files that cannot be trained."""

import json
import os

import pytest
import safetensors.torch
import torch

import longtune
import probes
import reference
import runs
import sums
import tiny
import tolerance

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def as_first_qwen(weights):
    found = {
        "transformer.wte.weight": weights["model.embed_tokens.weight"],
        "transformer.ln_f.weight": weights["model.norm.weight"],
        "lm_head.weight": weights["lm_head.weight"],
    }
    names = {
        "ln_1": "input_layernorm",
        "ln_2": "post_attention_layernorm",
        "attn.c_proj": "self_attn.o_proj",
    }
    names |= {"mlp.w1": "mlp.up_proj", "mlp.w2": "mlp.gate_proj", "mlp.c_proj": "mlp.down_proj"}
    for layer in range(tiny.SHAPE["num_hidden_layers"]):
        first, later = f"transformer.h.{layer}", f"model.layers.{layer}"
        found |= {
            f"{first}.{old}.weight": weights[f"{later}.{new}.weight"] for old, new in names.items()
        }
        for kind in ("weight", "bias"):
            parts = [weights[f"{later}.self_attn.{part}_proj.{kind}"] for part in "qkv"]
            found[f"{first}.attn.c_attn.{kind}"] = torch.cat(parts)
    return found


@pytest.fixture
def qwens(tmp_path):
    """The same weights as the first generation has them, and as Qwen2."""
    later = tiny.write_model(tmp_path / "later", "qwen2", num_key_value_heads=6, rope_theta=500.0)
    first = tmp_path / "first"
    first.mkdir()
    safetensors.torch.save_file(
        as_first_qwen(runs.read_weights(later)), first / "model.safetensors"
    )
    config = {
        key: tiny.SHAPE[key]
        for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    }
    config |= {
        "model_type": "qwen",
        "intermediate_size": 2 * 77,
        "kv_channels": 10,
        "seq_length": 128,
    }
    config |= {"layer_norm_epsilon": 1e-3, "rotary_emb_base": 500, "use_dynamic_ntk": True}
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_qwen.QWenLMHeadModel"}
    (first / "config.json").write_text(json.dumps(config))
    (first / "modeling_qwen.py").write_text("raise SystemExit('This ran.')")
    return first, later


def test_the_first_qwen_trains_as_qwen2_and_is_saved_as_itself(qwens, out):
    first, later = qwens
    loss, gradients = reference.loss_and_gradients(reference.load(later), tiny.rows())
    probes.assert_parity(first, tiny.rows(), out, expected=(loss, as_first_qwen(gradients)))
    assert json.loads((out / "config.json").read_text())["model_type"] == "qwen"
    assert (out / "modeling_qwen.py").exists()


def test_its_adapters_train_resume_and_merge(qwens, train, tmp_path):
    merged = []
    for model in qwens:
        options = {
            "model_name_or_path": model,
            "use_peft": True,
            "output_dir": tmp_path / f"{model.name}-out",
        }
        train(max_steps=2, stop_after_n_steps=1, save_strategy="steps", **options)
        run = train(max_steps=2, resume_from_checkpoint=True, **options)
        longtune.merge(adapter=run.folder, output_dir=tmp_path / f"{model.name}-merged")
        merged.append(runs.read_weights(tmp_path / f"{model.name}-merged"))
    tolerance.assert_same_bits(merged[0], as_first_qwen(merged[1]))


def test_pickled_shards_train_as_safetensors_do(train, tmp_path):
    model = tiny.write_model(tmp_path / "model", tie_word_embeddings=True, stored=torch.float16)
    expected = train(model_name_or_path=model).weights
    weights = runs.read_weights(model)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    places = {name: f"pytorch_model-{int('layers' in name)}.bin" for name in weights}
    for shard in set(places.values()):
        torch.save({name: w for name, w in weights.items() if places[name] == shard}, model / shard)
    (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (model / "model.safetensors").rename(tmp_path / "aside")
    for _ in range(2):
        tolerance.assert_same_bits(train(model_name_or_path=model).weights, expected)


@pytest.mark.slow
def test_a_pickle_is_converted_again_when_replaced_with_its_size_and_date(own_model, train):
    path, weights = own_model / "pytorch_model.bin", runs.read_weights(own_model)
    (own_model / "model.safetensors").unlink()
    for factor in (1, 2):
        scaled = {name: factor * weight for name, weight in weights.items()}
        torch.save(scaled, path)
        os.utime(path, (0, 0))
        tolerance.assert_same_bits(
            train(model_name_or_path=own_model, learning_rate=0).weights, scaled
        )


def test_a_pickle_with_code_is_not_run(command, job, own_model, tmp_path):
    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (own_model / "model.safetensors").unlink()
    torch.save({"weight": Code()}, own_model / "pytorch_model.bin")
    command("sft", *job, f"--model_name_or_path={own_model}").assert_refused("holds code")
    assert not (tmp_path / "ran").exists()


def test_a_tokenizers_code_runs_only_when_trusted(command, job, own_model, tmp_path):
    (own_model / "tokenization_own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w')\n"
        "class Own(transformers.PreTrainedTokenizerFast): pass"
    )
    with tiny.editing(own_model / "tokenizer_config.json") as config:
        config |= {
            "tokenizer_class": "Own",
            "auto_map": {"AutoTokenizer": [None, "tokenization_own.Own"]},
        }
    data = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": "abc"}])
    words = [
        "sft",
        *job,
        f"--model_name_or_path={own_model}",
        f"--dataset_name={data}",
        "--preview",
    ]
    command(*words)
    assert not (tmp_path / "ran").exists()
    assert command(*words, "--trust_remote_code").code == 0
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"model.safetensors": POINTER}, "Git LFS pointer"),
        ({"config.json": POINTER}, "Git LFS pointer"),
        sums.slow({"model.safetensors": None, "pytorch_model.bin": POINTER}, "Git LFS pointer"),
        sums.slow(
            {"model.safetensors": None, "pytorch_model.bin": "PK cut"}, "not a whole PyTorch file"
        ),
        ({"model.safetensors": None, "q4.gguf": "GGUF"}, "llama.cpp"),
        ({"config.json": None, "weights.bin": "tjgg"}, "llama.cpp"),
        (
            {"config.json": '{"model_type": "llama", "quantization_config": {"bits": 4}}'},
            "quantized",
        ),
        ({"config.json": json.dumps(dict.fromkeys(range(20_000), 0))}, "16,384 keys"),
        *(
            ({"model.safetensors": None, index: json.dumps({"weight_map": {"a": shard}})}, "inside")
            for index in ("model.safetensors.index.json", "pytorch_model.bin.index.json")
            for shard in ("../rows.jsonl", "..", "a/../../rows.jsonl")
        ),
        (
            {
                "model.safetensors": None,
                "model.safetensors.index.json": '{"weight_map": {"a": "b"}}',
            },
            "lacks b",
        ),
    ],
)
def test_files_that_cannot_be_trained_are_named(command, job, own_model, files, named):
    for name, text in files.items():
        (own_model / name).unlink() if text is None else (own_model / name).write_text(text)
    command("sft", *job, f"--model_name_or_path={own_model}").assert_refused(named)
