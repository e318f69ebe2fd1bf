"""Tiny Hugging Face models with random weights, and sentences for them."""

import pytest
import torch
from torch import nn

_COMMON = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _COMMON | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
_MIXTURE = _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
_VISION = _COMMON | {"intermediate_size": 48, "image_size": 16, "patch_size": 4}
_TWO_SIDES = {"vocab_size": 64, "d_model": 32, "decoder_start_token_id": 0, "pad_token_id": 0}
_FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "gemma3": (
        "Gemma3ForCausalLM",
        _DECODER | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gpt2": ("GPT2LMHeadModel", _COMMON | {"bos_token_id": 0, "eos_token_id": 0}),
    "bert": ("BertForSequenceClassification", _COMMON | {"intermediate_size": 48}),
    "albert": ("AlbertForSequenceClassification", _COMMON | {"intermediate_size": 48, "embedding_size": 16}),
    "mamba": (
        "MambaForCausalLM",
        {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "time_step_rank": 4},
    ),
    "mixtral": ("MixtralForCausalLM", _MIXTURE | {"experts_implementation": "eager"}),
    "gpt_oss": ("GptOssForCausalLM", _MIXTURE | {"experts_implementation": "eager"}),
    "llama4": ("Llama4ForCausalLM", _MIXTURE | {"intermediate_size_mlp": 48}),
    "jetmoe": (
        "JetMoeForCausalLM",
        {key: _MIXTURE[key] for key in _MIXTURE.keys() - {"num_attention_heads", "head_dim"}}
        | {"kv_channels": 8},
    ),
    "vit": ("ViTForImageClassification", _VISION),
    "swin": (
        "SwinForImageClassification",
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2, 2],
            "num_heads": [2, 2],
            "window_size": 2,
        },
    ),
    "t5": (
        "T5ForConditionalGeneration",
        _TWO_SIDES | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    ),
    "marian": (
        "MarianMTModel",
        _TWO_SIDES
        | {"max_position_embeddings": 32}
        | {
            f"{side}_{name}": value
            for side in ("encoder", "decoder")
            for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
        },
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": _DECODER | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 63,
            "vision_feature_layer": -1,
        },
    ),
}


def tiny(family, **changes):
    """Return a float64 model in eval mode."""
    name, settings = _FAMILIES[family]
    model_class = getattr(pytest.importorskip("transformers"), name)
    return model_class(model_class.config_class(**settings | changes)).double().eval()


def sentences():
    return [torch.randint(1, 60, (length,)) for length in (9, 30, 9, 17, 24, 5)]


def padded(texts, side="right"):
    ids = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}
