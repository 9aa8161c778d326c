"""Small random models, adapters and rows, as Transformers and PEFT write them."""

import contextlib
import copy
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
ALTERNATING = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
ORIGINAL_POSITIONS = 40  # Some samples are shorter and some longer, and one answer passes it.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL_POSITIONS}
GEMMA4 = {
    "model_type": "gemma4_text",
    "sliding_window": WINDOW,
    "global_head_dim": 20,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.5,
            "rope_theta": 1000.0,
        },
    },
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SHARED_KEYS = {
    "num_hidden_layers": 5,
    "layer_types": [*ALTERNATING["layer_types"], "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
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
# Gemma, Phi, OLMo and Ministral.
NEWER_FAMILIES = {
    "gemma2": {
        "model_type": "gemma2",
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 7,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 7,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        **ALTERNATING,
    },
    "gemma4-keys-as-values": {**GEMMA4, **KEYS_AS_VALUES, "hidden_size_per_layer_input": 0},
    "gemma4-shared-per-layer": {
        **GEMMA4,
        **SHARED_KEYS,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gemma4-unified": {
        **GEMMA4,
        **KEYS_AS_VALUES,
        **SHARED_KEYS,
        "model_type": "gemma4_unified_text",
        "attention_bias": True,
    },
    "phi3-window": {"model_type": "phi3", "pad_token_id": 3, "sliding_window": WINDOW},
    "phi3-longrope": {
        "model_type": "phi3",
        "pad_token_id": 3,
        "tie_word_embeddings": True,
        "original_max_position_embeddings": ORIGINAL_POSITIONS,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.6,
            "short_factor": [1.1, 1.3, 1.5],
            "long_factor": [1.4, 3.0, 7.0],
        },
    },
    "olmo2": {"model_type": "olmo2", "attention_bias": True},
    "olmo3": {"model_type": "olmo3", "rope_scaling": YARN, **ALTERNATING},
    "ministral": {"model_type": "ministral", **ALTERNATING},
    "ministral3": {
        "model_type": "ministral3",
        "rope_parameters": {
            **YARN,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.4,
        },
    },
}
FAMILIES |= NEWER_FAMILIES
# Three tensor-parallel ranks have unequal parts of seven experts.
ROUTED = {"num_key_value_heads": 3, "num_experts_per_tok": 3, "router_aux_loss_coef": 0.0}
QWEN_EXPERTS = {**ROUTED, "num_experts": 7, "moe_intermediate_size": 21}
LOCAL_EXPERTS = {**ROUTED, "num_local_experts": 7, "intermediate_size": 21}
MIXTURES = {
    "qwen3_moe": {"model_type": "qwen3_moe", **QWEN_EXPERTS, "norm_topk_prob": True},
    "qwen2_moe": {
        "model_type": "qwen2_moe",
        **QWEN_EXPERTS,
        "shared_expert_intermediate_size": 35,
        "mlp_only_layers": [1],
    },
    "mixtral": {"model_type": "mixtral", **LOCAL_EXPERTS, "sliding_window": WINDOW},
    "granitemoe": {
        **FAMILIES["granite-biases"],
        "model_type": "granitemoe",
        **LOCAL_EXPERTS,
        "mlp_bias": False,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        **LOCAL_EXPERTS,
        **ALTERNATING,
        "swiglu_limit": 1.2,
        "rope_parameters": {**YARN, "truncate": False},
    },
    "gemma4-experts": {
        **GEMMA4,
        "num_key_value_heads": 3,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 21,
    },
}
# Three tensor-parallel ranks have unequal parts of four key heads.
HYBRID = {
    "num_key_value_heads": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "partial_rotary_factor": 0.5,
    "head_dim": 12,
}
SHARED_EXPERT = {**QWEN_EXPERTS, "shared_expert_intermediate_size": 35}
HYBRIDS = {
    "qwen3_5": {"model_type": "qwen3_5_text", **HYBRID},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", **HYBRID, **SHARED_EXPERT},
    "qwen3_next": {
        "model_type": "qwen3_next",
        **HYBRID,
        **SHARED_EXPERT,
        "mlp_only_layers": [1],
        "attention_bias": True,
    },
}
# Between them, these reach every kernel. Tests that are too slow to try each family try these.
RICHEST = ["llama-biases", "qwen2", "llama-one-key-head", "qwen3-biases-windows"]
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def fewest_key_heads(family):
    """No more tensor-parallel ranks are possible."""
    fields = SHAPE | FAMILIES[family]
    return min(count for key, count in fields.items() if key.endswith("key_value_heads"))


def write_model(folder, model_type="llama", *, stored=torch.float32, shard_size="1GB", **fields):
    # Transformers changes the lists and dictionaries that it is given.
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SHAPE | fields))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    if stored == torch.bfloat16 and model_type.startswith("gemma4"):
        _temper_scores(model)
    model.to(stored).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def _temper_scores(model):
    """Gemma 4 leaves attention's usual scale to its norms' weights, so this puts it there.

    Without it, rounding moves the loss by twice BFLOAT16_LOSS, in Transformers as in longtune.
    """
    for name, weight in model.named_parameters():
        if name.endswith("k_norm.weight"):
            weight.data *= len(weight) ** -0.5


def write_gpu_model(folder, head_dim=SHAPE["head_dim"], **fields):
    """In bfloat16, and with heads widened to a size that flash attention takes."""
    fields["head_dim"] = head_dim
    for key in {"head_dim", "global_head_dim", "hidden_size_per_layer_input"} & set(fields):
        fields[key] = -(-fields[key] // 8) * 8
    if fields.get("rope_parameters", {}).get("rope_type") == "longrope":
        # Transformers counts the factors by hidden_size, whatever head_dim is.
        fields["hidden_size"] = fields["head_dim"] * (SHAPE | fields)["num_attention_heads"]
        turning = 2 * len(fields["rope_parameters"]["long_factor"])
        fields["rope_parameters"] = fields["rope_parameters"] | {
            "partial_rotary_factor": turning / fields["head_dim"]
        }
    return write_model(folder, stored=torch.bfloat16, **fields)


def write_adapter(folder, model_folder, **fields):
    settings = {"r": 3, "lora_alpha": 5, "lora_dropout": 0, "target_modules": "all-linear"}
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(model_folder),
        peft.LoraConfig(task_type="CAUSAL_LM", **settings | fields),
    )
    randomize(model, matrix_scale=0.5)
    model.save_pretrained(folder)
    return folder


def randomize(model, matrix_scale=1.0):
    """Leaves no trained weight at 0 or 1, where it would hide a missing term."""
    generator = torch.Generator().manual_seed(0)
    norms_add_one = model.config.model_type.startswith(
        ("gemma2", "gemma3", "qwen3_5", "qwen3_next")
    )
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            is_matrix = weight.ndim > 1 and not name.endswith("bias")
            inputs = (
                weight.shape[1 if model.config.model_type == "gpt_oss" else -1] if is_matrix else 0
            )
            spread = matrix_scale * inputs**-0.5 if is_matrix else 0.2
            is_factor = "norm" in name or name.endswith("scale")
            adds_one = norms_add_one and "linear_attn" not in name
            weight.data.normal_(int(is_factor and not adds_one), spread, generator=generator)
            if name.endswith("A_log"):  # Some heads remember a few tokens, and some a whole sample.
                weight.data += torch.linspace(-5, 0, len(weight))
    generator.manual_seed(1)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2, generator=generator)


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
