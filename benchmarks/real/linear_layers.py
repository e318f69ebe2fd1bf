"""Linear layers of the sizes that small models have: for many tokens, and for one."""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

from ..dense_baseline import use_fastest_products
from ..layers import dense_and_packed, forward_and_backward
from ..table import Row, Table, formatted, ratio
from ..timing import DEVICE, Timed, compare
from .models import MODELS, SMOLLM2, Pruning, blocks, dtype_name, packed

TOKENS, SPARSITY = 512, 0.9
# Outputs and inputs.
SHAPES = [(384, 384), (576, 576), (1536, 576), (576, 1536), (3072, 768), (4096, 1536)]


def _many_tokens_row(outputs: int, inputs: int) -> Row:
    dense, sparse = dense_and_packed(inputs, outputs, SPARSITY)
    layers = {"Dense": use_fastest_products(dense), "Ours": sparse}
    calls = {name: forward_and_backward(layer, dense, tokens=TOKENS) for name, layer in layers.items()}
    timings = compare(calls, rounds=21)
    gigaflop_a_weight = 6 * TOKENS / 1e9
    return {
        "Outputs x inputs": f"{outputs} x {inputs}",
        **timings,
        "Speed-up": ratio(timings["Dense"].over(timings["Ours"])),
        "Dense GFLOP/s": gigaflop_a_weight * outputs * inputs / timings["Dense"].median,
        "Our GFLOP/s on kept weights": gigaflop_a_weight * sparse.weight.nnz / timings["Ours"].median,
    }


def _linear_layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in blocks(model).modules() if isinstance(module, nn.Linear)]


def _one_token(model: nn.Module, *, by_module: bool = False) -> Timed:
    """Return a call that multiplies one token by each linear layer of the blocks, in turn."""
    layers = _linear_layers(model)
    inputs = [torch.randn(1, 1, layer.in_features, dtype=model.dtype, device=DEVICE) for layer in layers]
    weights = [layer.weight for layer in layers]
    if by_module:
        return torch.no_grad()(lambda: [layer.forward(x) for x, layer in zip(inputs, layers)])
    return torch.no_grad()(lambda: [F.linear(x, weight) for x, weight in zip(inputs, weights)])


def _one_token_row(dtype: torch.dtype) -> Row:
    model = MODELS[SMOLLM2].load(dtype)
    calls = {f"{one:.0%}": _one_token(packed(model, Pruning(one))) for one in (0.5, 0.9, 0.98)}
    calls["Stock"] = _one_token(model)
    calls["Fastest"] = _one_token(use_fastest_products(copy.deepcopy(model)), by_module=True)
    timings = compare(calls, rounds=21)
    dense = min(timings.pop("Stock"), timings.pop("Fastest"), key=lambda timing: timing.median)
    return {
        "dtype": dtype_name(dtype),
        "Dense, per layer": formatted("{} µs", dense.median * 1e6 / len(_linear_layers(model))),
        **{name: ratio(dense.over(timing)) for name, timing in timings.items()},
    }


def measure() -> Iterator[Table]:
    title = f"Forward and backward of {TOKENS} tokens at {SPARSITY:.0%}"
    yield Table("many-tokens", title, [_many_tokens_row(*shape) for shape in SHAPES])
    title = f"One token through the linear layers of {SMOLLM2}: speed-up over dense"
    yield Table("one-token", title, [_one_token_row(dtype) for dtype in (torch.bfloat16, torch.float32)])
