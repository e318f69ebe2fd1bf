"""Tiny Hugging Face models with random weights, and text for them."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from tests.reference import DEVICE

TOKENS = torch.randint(3, 50, (48, 12), generator=torch.Generator().manual_seed(1))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
_COMMON = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
_BUILDERS = {
    # Input-major weights, a tied head and dropout.
    "gpt2": lambda: GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2, n_positions=32, **_COMMON)),
    "llama": lambda: LlamaForCausalLM(
        LlamaConfig(
            num_hidden_layers=2, hidden_size=32, intermediate_size=48, num_attention_heads=2, **_COMMON
        )
    ),
}
NAMES = list(_BUILDERS)


def language_model(name, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return _BUILDERS[name]().to(DEVICE, dtype)


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS[:4].to(DEVICE)).logits
