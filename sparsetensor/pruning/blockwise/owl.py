"""The OWL budget (Yin et al.), which prunes a block less if its Wanda scores have more outliers."""

from collections.abc import Iterable, Sequence

import torch

# A score is an outlier if it exceeds this many times its block's mean score.
_OUTLIER = 5
# The most by which two blocks' sparsities differ, which is twice the paper's lambda.
_SPREAD = 0.16


def outlier_share(scores: Sequence[torch.Tensor]) -> float:
    """Return the share of outliers among the scores of one block's weights."""
    count = sum(score.numel() for score in scores)
    mean = sum(score.sum().item() for score in scores) / max(1, count)
    return sum(int((score > _OUTLIER * mean).sum()) for score in scores) / max(1, count)


def block_sparsities(shares: Iterable[float], sizes: Iterable[int], sparsity: float) -> list[float]:
    """Return a sparsity for each block, from its share of outliers, so that all together have `sparsity`."""
    outliers, weights = (torch.tensor(list(x), dtype=torch.float64, device="cpu") for x in (shares, sizes))
    span = (outliers.max() - outliers.min()).item()
    if not span:
        return [sparsity] * len(outliers)
    # Near a sparsity of 0 or 1 the spread narrows, so that no block loses all its weights.
    spread = min(_SPREAD, sparsity, 0.8 * (1 - sparsity))
    offsets = (outliers - (outliers * weights).sum() / weights.sum()) * spread / span
    return (sparsity - offsets).clamp(0, 1).tolist()
