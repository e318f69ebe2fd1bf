"""Running a 16-bit model at a usable speed on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ..compat.torch_private import map_instances, tensors_in_tree
from ..tensor import SparseTensor

_PRODUCTS = {
    F.linear,
    F.scaled_dot_product_attention,
    torch.addmm,
    torch.bmm,
    torch.matmul,
    torch.Tensor.matmul,
    torch.Tensor.__matmul__,
}
# A large weight, or attention's keys, are converted to float32 this many entries at a time. The copies then
# stay in the CPU's cache, and need no new pages.
_ENTRIES_AT_ONCE = 2**20


def wide_products(model: nn.Module) -> AbstractContextManager[object]:
    """Return a context that computes dense 16-bit matrix products in float32 on a CPU that is slow at them.

    The results are rounded back to 16 bits. Packed weights do this by themselves. The model is not changed,
    and no copy of a weight is kept. Attention is computed in float32 on every CPU, since PyTorch's 16-bit
    kernel takes up to four times as long for few queries.
    """
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_cpu}
    if not (narrow := dtypes & {torch.bfloat16, torch.float16}):
        return nullcontext()
    from ..backends.cpu.vendor import dense_dtype  # This loads Numba.

    return _WideProducts(narrow, slow={dtype for dtype in narrow if dense_dtype(dtype) is not dtype})


class _WideProducts(TorchFunctionMode):
    def __init__(self, narrow: set[torch.dtype], slow: set[torch.dtype]) -> None:
        super().__init__()
        self._narrow, self._slow = narrow, slow

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _PRODUCTS or "out" in kwargs or torch.is_autocast_enabled("cpu"):
            return function(*args, **kwargs)
        floats = [tensor for tensor in tensors_in_tree((args, kwargs)) if tensor.is_floating_point()]
        slow = self._narrow if function is F.scaled_dot_product_attention else self._slow
        if not floats or any(
            isinstance(t, SparseTensor) or not t.is_cpu or t.dtype not in slow for t in floats
        ):
            return function(*args, **kwargs)
        if function is F.linear:
            return _linear(*args, **kwargs)
        if function is F.scaled_dot_product_attention and _is_one_new_token(floats):
            return _attention_by_parts(*args, **kwargs)
        return _in_float32(function, *args, **kwargs).to(floats[0].dtype)


def _in_float32(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    args, kwargs = map_instances(
        torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, (args, kwargs)
    )
    return function(*args, **kwargs)


def _is_one_new_token(inputs: list[torch.Tensor]) -> bool:
    """Return whether these are attention's inputs in a step of generation, where the keys are most of it."""
    return all(t.dim() == 4 and not t.is_nested and t.numel() for t in inputs) and inputs[0].shape[2] == 1


def _attention_by_parts(query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Attend for a few examples at a time. An argument that is broadcast over the examples is not cut."""
    examples, results = len(query), []
    at_once = max(1, _ENTRIES_AT_ONCE * examples // key.numel())

    def cut(first: int, tensor: torch.Tensor) -> torch.Tensor:
        is_cut = tensor.dim() == 4 and len(tensor) == examples
        return tensor[first : first + at_once] if is_cut else tensor

    for first in range(0, examples, at_once):
        some, options = map_instances(torch.Tensor, partial(cut, first), ((query, key, *args), kwargs))
        results.append(_in_float32(F.scaled_dot_product_attention, *some, **options))
    return torch.cat(results).to(query.dtype)


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if weight.dim() != 2 or input.shape[:-1].numel() <= 1:  # For one token, torch's own kernel is fast.
        return F.linear(input, weight, bias)
    wide, rows = input.float(), max(1, _ENTRIES_AT_ONCE // weight.shape[1])
    result = input.new_empty(*input.shape[:-1], len(weight))
    for first in range(0, len(weight), rows):
        part = slice(first, first + rows)
        result[..., part] = F.linear(wide, weight[part].float(), None if bias is None else bias[part].float())
    return result
