"""Tiny packed models of many families, and what it means for one to come back from a folder."""

import torch

import sparsetensor as st
from tests.pruning.models import _DECODER, _FAMILIES, _MIXTURE, _TWO_SIDES, _VISION
from tests.reference import assert_same_state

_SIDES = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
FAMILIES = _FAMILIES | {
    "tied llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "gpt_neox": ("GPTNeoXForCausalLM", _DECODER),
    "phi3": ("Phi3ForCausalLM", _DECODER | {"bos_token_id": 1, "eos_token_id": 2}),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        _MIXTURE | {"num_experts": 11, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 24},
    ),
    "bart": ("BartForConditionalGeneration", _TWO_SIDES | _SIDES | {"max_position_embeddings": 32}),
    "gemma3 with vision": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _DECODER,
            "vision_config": _VISION,
            "mm_tokens_per_image": 4,
            "image_token_index": 63,
        },
    ),
}


def dense_model(family, dtype=torch.float32):
    import transformers

    name, settings = FAMILIES[family]
    model_class = getattr(transformers, name)
    config = model_class.config_class(**{k: v for k, v in settings.items() if k != "experts_implementation"})
    return model_class._from_config(config, dtype=dtype).eval()


def packed_model(family, dtype=torch.float32, density=0.5):
    """Every matrix is packed, embeddings too. Some kept entries hold zero, so zeros are not the mask."""
    model = dense_model(family, dtype)
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad and p.any())
    matrices = {name: p for name, p in trained if p.dim() > 1 and p.numel() > 64}
    with torch.no_grad():
        for matrix in matrices.values():
            matrix.mul_(torch.rand(matrix.shape) > 0.02)
    return st.sparsify(model, {name: torch.rand(p.shape) < density for name, p in matrices.items()})


@torch.no_grad()
def outputs(model):
    generator = torch.Generator().manual_seed(0)
    ids, pixels = (
        torch.randint(1, 60, (2, 7), generator=generator),
        torch.rand(2, 3, 16, 16, generator=generator),
    )
    inputs = (
        {"input_ids": ids}
        if model.main_input_name == "input_ids"
        else {"pixel_values": pixels.to(model.dtype)}
    )
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    return model(**inputs).logits


def ties_of(model):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return sorted(names.values())


def assert_same_model(loaded, model):
    assert type(loaded) is type(model)
    assert_same_state(loaded, model)
    assert ties_of(loaded) == ties_of(model)
    assert torch.equal(outputs(loaded), outputs(model))
