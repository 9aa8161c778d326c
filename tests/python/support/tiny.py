"""Small random models, adapters and rows, as Transformers and PEFT write them."""

import contextlib
import json
import random
import string

import peft
import tokenizers
import torch
import transformers

VOCABULARY = 131
NO_LOSS = -100
LENGTHS = (70, 5, 33, 2, 49)

# No size is a multiple of 8, so vector loops have tails.
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
}
WINDOW = 21
LATER_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
FAMILIES = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-ungrouped": {"num_key_value_heads": 6},
    "llama-one-key-head": {"num_key_value_heads": 1},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "mistral-window": {"model_type": "mistral", "sliding_window": WINDOW},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2-later-windows": {"model_type": "qwen2", **LATER_WINDOWS},
    "qwen3-wide-heads": {"model_type": "qwen3", "head_dim": 18},
    "qwen3-biases-windows": {"model_type": "qwen3", "attention_bias": True, **LATER_WINDOWS},
    "smollm3-windows": {
        "model_type": "smollm3",
        "pad_token_id": 3,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
    },
    "granite-biases": {
        "model_type": "granite",
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
        "attention_bias": True,
        "mlp_bias": True,
    },
}
# Between them, these reach every kernel. Tests that are too slow to try each family try these.
RICHEST = ["llama-biases", "qwen2", "llama-one-key-head", "qwen3-biases-windows"]
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_model(folder, model_type="llama", *, stored=torch.float32, shard_size="1GB", **fields):
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    _randomize(model)
    model.to(stored).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def write_gpu_model(folder, head_dim=SHAPE["head_dim"], **fields):
    """In bfloat16, and with heads widened to a size that flash attention takes."""
    return write_model(folder, stored=torch.bfloat16, head_dim=-(-head_dim // 8) * 8, **fields)


def write_adapter(folder, model_folder, **fields):
    settings = {"r": 3, "lora_alpha": 5, "lora_dropout": 0, "target_modules": "all-linear"}
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(model_folder),
        peft.LoraConfig(task_type="CAUSAL_LM", **settings | fields),
    )
    _randomize(model, matrix_scale=0.5)
    model.save_pretrained(folder)
    return folder


def _randomize(model, matrix_scale=1.0):
    """Leaves no trained weight at 0 or 1, where it would hide a missing term."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            spread = matrix_scale * weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.2
            weight.data.normal_(1 if "norm" in name else 0, spread, generator=generator)


def write_tokenizer(folder):
    """One token for each character."""
    vocabulary = {token: index for index, token in enumerate(["</s>", *string.printable])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    core.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def rows(lengths=LENGTHS, *, seed=0, tokens=range(VOCABULARY)):
    """Random samples. The first quarter of each is a prompt, which is not trained."""
    generator = random.Random(seed)
    return [row(generator.choices(tokens, k=length), prompt=length // 4) for length in lengths]


def row(ids, prompt=0):
    return {"input_ids": ids, "labels": [NO_LOSS] * prompt + ids[prompt:]}


def prompts(lengths=LENGTHS):
    return [{"input_ids": each["input_ids"]} for each in rows(lengths)]


def pairs(lengths=((9, 30, 41), (1, 1, 2), (25, 7, 3), (4, 18, 18))):
    """Random prompts, each with a chosen and a rejected answer."""
    generator = random.Random(0)
    keys = ("prompt_ids", "chosen_ids", "rejected_ids")
    return [
        {key: generator.choices(range(VOCABULARY), k=k) for key, k in zip(keys, three, strict=True)}
        for three in lengths
    ]


def conversation(*texts):
    return [
        {"role": ("user", "assistant")[turn % 2], "content": text}
        for turn, text in enumerate(texts)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@contextlib.contextmanager
def editing(path):
    """The contents of a JSON file, which are written back afterwards."""
    contents = json.loads(path.read_text())
    yield contents
    path.write_text(json.dumps(contents))
