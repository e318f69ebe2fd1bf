"""Regrouping the user's calibration batches into batches of about 512 tokens, without padding.

The rest of `prune` sees only the regrouped batches, so the user's batch size does not affect the result.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn

from ..batches import (
    as_keywords,
    check_has_tensors,
    each_batch,
    example_count,
    examples,
    map_tensors,
    tensors_in,
    without_padding,
)

# A batch has about this many tokens, unless one example has more, or that would give too few batches.
_TOKENS_PER_BATCH = 512
_FEWEST_BATCHES = 32
_FIRST_TOKENS = 16


def unpadded_batches(model: nn.Module, batches: Iterable[object]) -> list[Any]:
    """Return the batches without their padding, on the device of the model's first parameter."""
    device, result = next(model.parameters()).device, list[Any]()
    for batch in each_batch(batches):
        named = as_keywords(model, check_has_tensors(batch))
        if isinstance(named, dict) and "use_cache" in named:
            named["use_cache"] = False
        result += without_padding(model, map_tensors(lambda t: t.detach().to(device), named))
    if not result:
        raise ValueError("the batches hold nothing but padding")
    return result


def regrouped(batches: list[Any]) -> list[Any]:
    """Regroup the examples, so that the result does not depend on how they were batched."""
    alike: dict[Hashable, list[Any]] = defaultdict(list)
    for number, batch in enumerate(batches):
        alike[_shapes_of_an_example(batch) or number].append(batch)
    total, result = sum(example_count(batch) or 1 for batch in batches), []
    for batch, *others in alike.values():
        if others:
            batch = {name: torch.cat([one[name] for one in (batch, *others)]) for name in batch}
        if not (count := example_count(batch)):
            result.append(batch)
            continue
        size = max(1, min(total // _FEWEST_BATCHES, _TOKENS_PER_BATCH // _tokens_per_example(batch)))
        result += [examples(batch, slice(first, first + size)) for first in range(0, count, size)]
    return result


def first_tokens(model: Any, batch: object) -> object:
    """Shorten a causal language model's batch to its first tokens. Return any other batch unchanged.

    An encoder's input is never shortened, since an encoder may change its layers for a short input, as
    BigBird does.
    """
    is_causal = (
        hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
    )
    if not (is_causal and isinstance(batch, dict) and "input_ids" in batch):
        return batch
    if any(tensor.shape != batch["input_ids"].shape for tensor in tensors_in(batch)):
        return batch
    return map_tensors(lambda tensor: tensor[..., :_FIRST_TOKENS], batch)


def _shapes_of_an_example(batch: object) -> Hashable:
    """Return what batches must have in common to be joined, or None if this one cannot be joined."""
    if not isinstance(batch, dict) or example_count(batch) is None:
        return None
    if all(isinstance(part, torch.Tensor) and part.dim() for part in batch.values()):
        return tuple((name, part.shape[1:], part.dtype) for name, part in batch.items())
    return None


def _tokens_per_example(batch: object) -> int:
    """Estimate the number of tokens per example: one for each integer, or for each vector of floats."""
    counts = (t.shape[1 : -1 if t.is_floating_point() else None].numel() for t in tensors_in(batch))
    return max(1, *counts)
