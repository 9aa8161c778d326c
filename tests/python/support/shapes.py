"""The shapes of public models, which is all that a plan needs of them."""

import json


def _shape(vocabulary, hidden, intermediate, layers, heads, key_heads, positions, **more):
    return {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": positions,
    } | more


def _hybrid(model_type, hidden, layers, heads, key_heads, value_heads, **more):
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "max_position_embeddings": 262144,
        "dtype": "bfloat16",
    } | more


SHAPES = {
    "SmolLM2-135M": _shape(49152, 576, 1536, 30, 9, 3, 8192, tie_word_embeddings=True),
    "Llama-3.2-1B": _shape(128256, 2048, 8192, 16, 32, 8, 131072, tie_word_embeddings=True),
    "Llama-2-7B": _shape(32000, 4096, 11008, 32, 32, 32, 4096),
    "Mistral-7B": _shape(
        32000, 4096, 14336, 32, 32, 8, 32768, model_type="mistral", sliding_window=None
    ),
    "Llama-3.1-8B": _shape(128256, 4096, 14336, 32, 32, 8, 131072),
    "Qwen1.5-14B": _shape(152064, 5120, 13696, 40, 40, 40, 32768, model_type="qwen2"),
    "deepseek-llm-7b": _shape(102400, 4096, 11008, 30, 32, 32, 4096),
    "Llama-3.1-70B": _shape(128256, 8192, 28672, 80, 64, 8, 131072),
    "Qwen3-8B": _shape(151936, 4096, 12288, 36, 32, 8, 40960, model_type="qwen3")
    | {"head_dim": 128, "torch_dtype": "bfloat16"},
    "Qwen3-30B-A3B": _shape(151936, 2048, 6144, 48, 32, 4, 40960, model_type="qwen3_moe")
    | {"head_dim": 128, "norm_topk_prob": True, "torch_dtype": "bfloat16"},
    "gpt-oss-20b": _shape(201088, 2880, 2880, 24, 64, 8, 131072, model_type="gpt_oss")
    | {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
    "Qwen3.5-9B": _hybrid("qwen3_5_text", 4096, 32, 16, 4, 32, intermediate_size=12288),
    "Qwen3.5-27B": _hybrid("qwen3_5_text", 5120, 64, 24, 4, 48, intermediate_size=17408),
    "Qwen3.5-35B-A3B": _hybrid("qwen3_5_moe_text", 2048, 40, 16, 2, 32),
    "Qwen3.5-122B-A10B": _hybrid("qwen3_5_moe_text", 3072, 48, 32, 2, 64)
    | {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    "Qwen3.5-397B-A17B": _hybrid("qwen3_5_moe_text", 4096, 60, 32, 2, 64)
    | {"num_experts": 512, "num_experts_per_tok": 10}
    | {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    "Qwen3-Next-80B-A3B": _hybrid("qwen3_next", 2048, 48, 16, 2, 32),
}


def write_config(folder, name):
    path = folder / f"{name}.json"
    path.write_text(json.dumps(SHAPES[name]))
    return path
