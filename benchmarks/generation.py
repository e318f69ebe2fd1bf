"""Generating at batch 1: models of other widths and families, and one token's product beside a plain read."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import sparsetensor as st

from .dense_baseline import use_fastest_products
from .language_models import Sparsity, generate_call, heading, llama, random_weight_mask
from .table import Row, Table, ratio
from .timing import DEVICE, compare
from .workloads import dense_or_packed

TOKENS = 16
SPARSITIES = (0.5, 0.7, 0.9)

_Build = Callable[[Sparsity], nn.Module]


def _llama_like(
    *, blocks: int, width: int, hidden: int, heads: int, key_heads: int, family: str = "llama"
) -> _Build:
    return partial(
        llama,
        family=family,
        num_hidden_layers=blocks,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
    )


def _gpt2(dtype: torch.dtype) -> _Build:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).to(DEVICE, dtype)
    return lambda sparsity: dense_or_packed(copy.deepcopy(model), sparsity)


def _models() -> Iterator[tuple[str, _Build]]:
    """Yield each model's name, and a function that builds it at a sparsity."""
    yield (
        "Llama, 30 blocks of width 576",
        _llama_like(blocks=30, width=576, hidden=1536, heads=9, key_heads=3),
    )
    yield (
        "Llama, 12 blocks of width 1000",
        _llama_like(blocks=12, width=1000, hidden=2700, heads=10, key_heads=2),
    )
    yield (
        "Llama, 4 blocks of width 2048",
        _llama_like(blocks=4, width=2048, hidden=5632, heads=32, key_heads=4),
    )
    yield (
        "Llama, 1 block of width 4096",
        _llama_like(blocks=1, width=4096, hidden=14336, heads=32, key_heads=8),
    )
    yield "Llama-150M, float16", partial(llama, dtype=torch.float16)
    yield "Llama-150M, float32", partial(llama, dtype=torch.float32)
    yield (
        "Mixtral, 4 blocks of width 1024, 2 of 8 experts",
        _llama_like(blocks=4, width=1024, hidden=2816, heads=8, key_heads=2, family="mixtral"),
    )
    yield "GPT-2 124M", _gpt2(torch.bfloat16)
    yield "GPT-2 124M, float32", _gpt2(torch.float32)


def _model_row(name: str, build: _Build) -> Row:
    calls = {heading(s): generate_call(build(s), new_tokens=TOKENS) for s in (None, *SPARSITIES)}
    timings = compare(calls, rounds=5)
    dense = timings.pop("Dense")
    speed_ups = {sparsity: ratio(dense.over(timing)) for sparsity, timing in timings.items()}
    return {"Model": name, "Dense, tokens per second": TOKENS / dense.median, **speed_ups}


def _kernel_row(sparsity: float) -> Row:
    """Time one token's products with twelve weights, which are too many to stay in the cache."""
    dense = nn.ModuleList(
        nn.Linear(2048, 8192, bias=False, device=DEVICE, dtype=torch.bfloat16) for _ in range(12)
    )
    weights = [
        nn.Parameter(
            st.SparseTensor.from_dense(one.weight.detach(), random_weight_mask(one.weight, sparsity))
        )
        for one in dense
    ]
    use_fastest_products(dense)
    x = torch.randn(1, 2048, device=DEVICE, dtype=torch.bfloat16)
    nbytes = st.summary(nn.ParameterList(weights)).packed_bytes
    as_many_bytes = [torch.ones(nbytes // 48, device=DEVICE) for _ in weights]
    variants = {
        "Dense": lambda: [layer(x) for layer in dense],
        "Ours": lambda: [F.linear(x, weight) for weight in weights],
        "The sum": lambda: [one.sum() for one in as_many_bytes],
    }
    with torch.no_grad():
        timings = compare(variants, rounds=21)
    return {
        "Sparsity": heading(sparsity),
        **timings,
        "Speed-up": ratio(timings["Dense"].over(timings["Ours"])),
        "Ours, GB/s": nbytes / timings["Ours"].median / 1e9,
        "Of the sum's speed": ratio(timings["The sum"].over(timings["Ours"])),
    }


def measure() -> Iterator[Table]:
    yield Table(
        "kernel",
        "One token by twelve 8192 x 2048 weights in bfloat16, beside a sum over as many bytes",
        [_kernel_row(sparsity) for sparsity in SPARSITIES],
    )
    yield Table(
        "models",
        f"Speed-up in generating {TOKENS} tokens at batch 1, bfloat16 unless named",
        [_model_row(name, build) for name, build in _models()],
    )
