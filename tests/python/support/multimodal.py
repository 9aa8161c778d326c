"""Small random multimodal checkpoints and their adapters, as Transformers and PEFT write them."""

import copy
import warnings

import peft
import torch
import transformers

import tiny

_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_PIXTRAL = _TOWER | {"model_type": "pixtral", "image_size": 16, "patch_size": 4, "head_dim": 8}
# For each: the family of its text model, and the rest of its config.
KINDS = {
    "gemma3": (
        "gemma3",
        {"vision_config": _TOWER | {"image_size": 16, "patch_size": 4}, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "gemma4-shared-per-layer",
        {
            "vision_config": _TOWER
            | {
                "num_key_value_heads": 2,
                "head_dim": 8,
                "patch_size": 4,
                "position_embedding_size": 16,
                "use_clipped_linears": True,
            }
        },
    ),
    "gemma4_unified": (
        "gemma4-unified",
        {
            "vision_config": {
                "patch_size": 2,
                "mm_embed_dim": 8,
                "mm_posemb_size": 4,
                "output_proj_dims": 8,
            },
            "audio_config": {"audio_embed_dim": 8},
        },
    ),
    "mistral3": (
        "ministral3",
        {"vision_config": _PIXTRAL, "image_token_index": 500, "tie_word_embeddings": False},
    ),
}
_QWENS_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 16,
    "out_hidden_size": tiny.SHAPE["hidden_size"],
}
HYBRID_KINDS = {
    kind: (kind, {"vision_config": _QWENS_TOWER}) for kind in ("qwen3_5", "qwen3_5_moe")
}
PROCESSOR_FILES = {
    "preprocessor_config.json": '{"size": 16}',
    "processor_config.json": '{"patch_size": 4}',
    "video_preprocessor_config.json": '{"fps": 2}',
}


def write_model(folder, kind, *, text=None, names="as published", stored=torch.float32, **fields):
    family, outer = (KINDS | HYBRID_KINDS)[kind]
    text = tiny.SHAPE | (tiny.FAMILIES | tiny.HYBRIDS)[family] | (text or {})
    config = transformers.AutoConfig.for_model(
        kind, **copy.deepcopy({"text_config": text} | outer | fields)
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny.randomize(model)
    model.to(stored).save_pretrained(
        folder, save_original_format=names == "as published", max_shard_size="1GB"
    )
    tiny.write_tokenizer(folder)
    for name, contents in PROCESSOR_FILES.items():
        (folder / name).write_text(contents)
    return folder


def write_adapter(folder, model_folder, *, trains_the_tower=False, **fields):
    """As TRL leaves one after training on text: what text does not reach is as it started."""
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    base = transformers.AutoModelForImageTextToText.from_pretrained(model_folder)
    model = peft.get_peft_model(base, peft.LoraConfig(**settings | fields))
    for name, weight in model.named_parameters():
        weight.requires_grad &= trains_the_tower or is_text(name)
    tiny.randomize(model, matrix_scale=0.5)
    model.save_pretrained(folder)
    return folder


def is_text(name):
    return "language_model." in name or "lm_head" in name


def load(folder, adapter=None, auto=transformers.AutoModelForImageTextToText):
    """In float64. Every key of the files must have a place, and every place a key."""
    model, report = auto.from_pretrained(
        folder,
        dtype=torch.float64,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    if adapter is None:
        return model
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    stored = peft.load_peft_weights(str(adapter))
    assert (
        stored.keys() == peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    )
    return model.double().eval()
