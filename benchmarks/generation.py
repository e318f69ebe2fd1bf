"""Generating at batch 1: models of other widths and families, and one token's product beside a plain read."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import sparsetensor as st

from .dense_baseline import at_its_fastest
from .language_models import Sparsity, generating, keep, label, llama
from .table import Table
from .timing import DEVICE, compare
from .workloads import prepared

TOKENS = 16
SPARSITIES = (0.5, 0.7, 0.9)


def _shaped(
    blocks: int, width: int, hidden: int, heads: int, key_heads: int, **options: object
) -> Callable[[Sparsity], nn.Module]:
    shape = {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }
    return partial(llama, num_hidden_layers=blocks, **shape, **options)


def _gpt2(dtype: torch.dtype) -> Callable[[Sparsity], nn.Module]:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).to(DEVICE, dtype)
    return lambda sparsity: prepared(copy.deepcopy(model), "ours" if sparsity else "dense", sparsity)


def _models() -> Iterator[tuple[str, Callable[[Sparsity], nn.Module]]]:
    yield "Llama, 30 blocks of width 576", _shaped(30, 576, 1536, 9, 3)
    yield "Llama, 12 blocks of width 1000", _shaped(12, 1000, 2700, 10, 2)
    yield "Llama, 4 blocks of width 2048", _shaped(4, 2048, 5632, 32, 4)
    yield "Llama, 1 block of width 4096", _shaped(1, 4096, 14336, 32, 8)
    yield "Llama-150M, float16", partial(llama, dtype=torch.float16)
    yield "Llama-150M, float32", partial(llama, dtype=torch.float32)
    yield "Mixtral, 4 blocks of width 1024, 2 of 8 experts", _shaped(4, 1024, 2816, 8, 2, family="mixtral")
    yield "GPT-2 124M", _gpt2(torch.bfloat16)
    yield "GPT-2 124M, float32", _gpt2(torch.float32)


def _model_row(name: str, build: Callable[[Sparsity], nn.Module]) -> dict[str, object]:
    timings = compare({label(s): generating(build(s), 1, TOKENS) for s in (None, *SPARSITIES)}, rounds=5)
    dense = timings.pop("dense")
    return {"model": name, "dense, tokens a second": TOKENS / dense.median} | {
        peer: dense.over(t) for peer, t in timings.items()
    }


def _kernel_row(sparsity: float) -> dict[str, object]:
    """Twelve weights, so that each comes from memory."""
    dense = nn.ModuleList(
        nn.Linear(2048, 8192, bias=False, device=DEVICE, dtype=torch.bfloat16) for _ in range(12)
    )
    weights = [
        nn.Parameter(st.SparseTensor.from_dense(one.weight.detach(), keep(one.weight, sparsity)))
        for one in dense
    ]
    at_its_fastest(dense)
    x = torch.randn(1, 2048, device=DEVICE, dtype=torch.bfloat16)
    nbytes = st.summary(nn.ParameterList(weights)).packed_bytes
    plain = [torch.ones(nbytes // 48, device=DEVICE) for _ in weights]
    peers = {
        "dense": lambda: [layer(x) for layer in dense],
        "ours": lambda: [F.linear(x, weight) for weight in weights],
        "a sum over as many bytes": lambda: [one.sum() for one in plain],
    }
    with torch.no_grad():
        timings = compare(peers, rounds=21)
    return {
        "sparsity": label(sparsity),
        **timings,
        "speed-up": timings["dense"].over(timings["ours"]),
        "ours, GB/s": nbytes / timings["ours"].median / 1e9,
        "of the sum's speed": timings["a sum over as many bytes"].over(timings["ours"]),
    }


def run() -> Iterator[Table]:
    yield Table("One token by twelve 8192 x 2048 weights, bfloat16", [_kernel_row(s) for s in SPARSITIES])
    yield Table(
        f"Speed-up in generating {TOKENS} tokens at batch 1, bfloat16 unless named",
        [_model_row(*model) for model in _models()],
    )
