"""Llama-150M and its relatives, with random weights and random masks, and how they generate."""

from typing import Literal

import torch
from torch import nn

import sparsetensor as st

from .dense_baseline import use_fastest_products
from .timing import DEVICE, Timed

# The fraction that is pruned, two of every four, or None for the dense model.
Sparsity = float | Literal["2:4"] | None

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_150M = {
    "num_hidden_layers": 6,
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "vocab_size": 512,
}
PROMPT_TOKENS, NEW_TOKENS = 4, 32


def heading(sparsity: Sparsity) -> str:
    """Return the heading of a sparsity's column."""
    return "Dense" if sparsity is None else sparsity if isinstance(sparsity, str) else f"{sparsity:.0%}"


def random_weight_mask(weight: torch.Tensor, sparsity: float | Literal["2:4"]) -> torch.Tensor:
    """Return a random mask of the weight's shape."""
    if sparsity != "2:4":
        return torch.rand(weight.shape, device=weight.device) >= sparsity
    pairs = torch.combinations(torch.arange(4), 2)
    choices = torch.zeros(6, 4, dtype=torch.bool).scatter_(1, pairs, value=True).to(weight.device)
    return choices[torch.randint(6, (weight.numel() // 4,), dtype=torch.int32)].view(weight.shape)


def llama(
    sparsity: Sparsity,
    dtype: torch.dtype = torch.bfloat16,
    family: str = "llama",
    *,
    fastest: bool = True,
    **shape: int,
) -> nn.Module:
    """Build Llama-150M, with `shape` overriding its configuration, and prune the matrices of its blocks.

    Each matrix is packed as soon as it is made, as when a file is loaded. With `fastest`, the dense layers
    use the fastest products, which may keep further copies of their weights.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **LLAMA_150M | shape), dtype=dtype
        )
    for name, module in model.named_modules():
        module.to_empty(device=DEVICE, recurse=False)
        own = dict(module.named_parameters(recurse=False))
        for weight in own.values():
            nn.init.uniform_(weight, -0.03, 0.03) if weight.dim() > 1 else nn.init.ones_(weight)
        if sparsity is not None and own and name.endswith(("_proj", "experts")):
            st.sparsify(module, {key: random_weight_mask(weight, sparsity) for key, weight in own.items()})
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(DEVICE)
    return use_fastest_products(model) if fastest else model


def generate_call(model: nn.Module, *, batch: int = 1, new_tokens: int = NEW_TOKENS) -> Timed:
    """Return a call of Hugging Face's `generate` that greedily makes a fixed number of tokens."""
    prompt = torch.randint(3, 500, (batch, PROMPT_TOKENS), device=DEVICE)
    options = {
        "max_new_tokens": new_tokens,
        "min_new_tokens": new_tokens,
        "do_sample": False,
        "pad_token_id": 0,
    }
    return lambda: model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **options)
