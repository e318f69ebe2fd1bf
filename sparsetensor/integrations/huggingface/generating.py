"""Greedy generation with a causal language model, ignoring the model's own generation config."""

import sys
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...base.arguments import check_count
from ...pruning.model_state import evaluating, preserve_rng

_CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def longest_context(config: PreTrainedConfig) -> int:
    """Return the model's maximum context length, or `sys.maxsize` if its config sets none."""
    limits = (getattr(config.get_text_config(), name, None) for name in _CONTEXT_SETTINGS)
    return min((most for most in limits if isinstance(most, int) and most > 0), default=sys.maxsize)


def check_context(config: PreTrainedConfig, context: int) -> None:
    check_count(context, "the context", least=2)
    if context > (most := longest_context(config)):
        raise ValueError(f"the context is {context:,} tokens, and this model takes at most {most:,}")


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens with which the model ends a document or a reply."""
    stated = model.generation_config.eos_token_id
    tokens = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return [token for token in tokens if token is not None]


def generate_greedily(
    model: PreTrainedModel, prompts: torch.Tensor, count: int, **options: Any
) -> torch.Tensor:
    """Generate `count` greedy tokens after each prompt, or fewer if `options` set an end token."""
    prompts = prompts.to(model.device)
    original_config = model.generation_config
    # Replace the config, or `generate` would apply the model's own penalties, end tokens and beams.
    model.generation_config = GenerationConfig(max_new_tokens=count, do_sample=False, use_cache=True)
    try:
        with evaluating(model), preserve_rng(model):
            tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    finally:
        model.generation_config = original_config
    return tokens[:, prompts.shape[1] :].cpu()  # type: ignore[no-any-return]
