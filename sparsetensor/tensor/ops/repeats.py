"""Repeating a product of a few tokens, without checking its operands and choosing its kernel again.

Generation runs the same product for every token. On a GPU, or with a narrow layer, the checks and the choice
take about as long as the kernel. So a pattern remembers the last such product that passed the checks, and one
comparison shows whether the next call's operands are of the same kind.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from ...backends.interface import PreparedProduct
from ...compat.torch_private import like_these
from ..pattern import Pattern


class _LastProduct(NamedTuple):
    accepts: Callable[..., bool]
    kernel: PreparedProduct
    out_shape: tuple[int, ...]


def remember(
    pattern: Pattern,
    key: Hashable,
    operands: tuple[torch.Tensor, ...],
    kernel: PreparedProduct,
    out_shape: tuple[int, ...],
) -> None:
    """Record that a kernel can read `operands` as they are: the values, the input, and the bias if any.

    `key` must hold everything else on which the product depends.
    """
    pattern.tables["last product", key, len(operands)] = _LastProduct(
        like_these(*operands), kernel, out_shape
    )


def repeat(
    pattern: Pattern, key: Hashable, values: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor | None:
    """Return the product if the one remembered under `key` had operands like these, and otherwise None."""
    operands = (values, x) if bias is None else (values, x, bias)
    last = pattern.tables.get(("last product", key, len(operands)))
    if last is None or x.is_nested or (bias is not None and bias.is_nested) or not last.accepts(*operands):
        return None
    last.kernel(values, x, bias, out := x.new_empty(*last.out_shape))
    return out
