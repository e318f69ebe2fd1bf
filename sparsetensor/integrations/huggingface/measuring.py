"""Cutting text into rows of tokens, and measuring a causal language model on them."""

import math
import statistics
import time

import torch
import torch.nn.functional as F
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

_PROMPT_TOKENS = 8
_NEW_TOKENS = 32
_ROUNDS = 3


def first_tokens(tokenizer: PreTrainedTokenizerBase, text: str, count: int) -> torch.Tensor:
    """Return the text's first `count` tokens, or all that it has. Only its start is tokenized."""
    length = 16 * count
    while True:
        ids = tokenizer(text[:length], verbose=False)["input_ids"]
        # The last tokens before a cut may differ from those of the whole text.
        if len(ids) > count + 64 or length >= len(text):
            return torch.tensor(ids[:count], dtype=torch.int64)
        length *= 4


@torch.no_grad()
def perplexity(model: PreTrainedModel, rows: torch.Tensor) -> float:
    """Return the perplexity of every token but each row's first, given those before it in its row."""
    total = 0.0
    for row in rows.to(model.device):
        logits = model(input_ids=row[None], use_cache=False).logits[0]
        total += F.cross_entropy(logits[:-1].float(), row[1:]).item()
    return math.exp(min(total / len(rows), 700))


def tokens_a_second(model: PreTrainedModel, row: torch.Tensor) -> float:
    """Return how fast the model continues the start of this row, at batch 1: the median of a few rounds."""
    prompt = row[None, : min(_PROMPT_TOKENS, len(row) // 2)].to(model.device)
    count = min(_NEW_TOKENS, len(row) - prompt.shape[1])
    config = GenerationConfig(min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0)
    seconds = []
    for _ in range(1 + _ROUNDS):  # The first round compiles kernels.
        started = time.perf_counter()
        model.generate(prompt, config, attention_mask=torch.ones_like(prompt)).tolist()
        seconds.append(time.perf_counter() - started)
    return count / statistics.median(seconds[1:])
