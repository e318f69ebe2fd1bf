"""Llama-150M in bfloat16, at the sparsities that language models are pruned to: bytes, memory and speed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import sparsetensor as st

from .dense_baseline import ways_of
from .language_models import NEW_TOKENS, Sparsity, generating, label, llama
from .memory import peak_megabytes
from .table import Table
from .timing import DEVICE, Timing, compare
from .workloads import ROWS

SPARSITIES: tuple[Sparsity, ...] = (None, 0.5, 0.6, 0.7, 0.8, 0.9, "2:4")


def frozen(sparsity: Sparsity, **shape: int) -> nn.Module:
    return llama(sparsity, **shape).requires_grad_(False)


def generation(sparsity: Sparsity, **shape: int) -> Callable[[], Any]:
    return generating(frozen(sparsity, **shape))


class Training:
    """A step of two blocks on 120 tokens a row, with fused AdamW."""

    def __init__(self, sparsity: Sparsity, **shape: int) -> None:
        self.model = llama(sparsity, **{"num_hidden_layers": 2} | shape)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.text = torch.randint(512, (ROWS, 120), device=DEVICE)

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.text, labels=self.text, use_cache=False).loss.backward()
        self.optimizer.step()


def _speed_ups(name: str, timings: dict[str, Timing]) -> dict[str, Any]:
    dense = timings["dense"]
    return {"over dense": name} | {
        peer: dense if peer == "dense" else dense.over(timing) for peer, timing in timings.items()
    }


def _peaks(name: str, build: Callable[[Sparsity], Callable[[], Any]]) -> dict[str, Any]:
    return {"over dense": name} | {label(s): peak_megabytes(partial(build, s)) for s in SPARSITIES}


def _inference() -> Iterator[dict[str, Any]]:
    models = {label(sparsity): frozen(sparsity) for sparsity in SPARSITIES}
    for batch in (1, 8):
        peers = {name: generating(model, batch) for name, model in models.items()}
        timings = compare(peers, rounds=15 if batch == 1 else 5)
        yield _speed_ups(f"speed of generating {NEW_TOKENS} tokens, batch {batch}", timings)
    prompt = torch.randint(512, (1, 512), device=DEVICE)
    with torch.no_grad():
        timings = compare({name: partial(model, prompt) for name, model in models.items()}, rounds=5)
    yield _speed_ups("speed of a 512-token prompt", timings)
    blocks = {name: st.summary(model.model.layers) for name, model in models.items()}
    yield {"over dense": "bytes of frozen blocks, with every cache"} | {
        name: one.packed_bytes / one.dense_bytes for name, one in blocks.items()
    }


def run() -> Iterator[Table]:
    rows = list(_inference())
    steps = {label(sparsity): Training(sparsity) for sparsity in SPARSITIES}
    rows.append(_speed_ups("speed of a training step", compare(steps, rounds=21)))
    states = {name: st.summary(step.model, step.optimizer) for name, step in steps.items()}
    rows.append(
        {"over dense": "bytes of training state"}
        | {name: one.packed_bytes / one.dense_bytes for name, one in states.items()}
    )
    ways = [ways_of(steps["dense"].model, training=training) for training in (False, True)]
    del steps
    rows += [_peaks("peak MB, generating", generation), _peaks("peak MB, training", Training)]
    yield Table(f"Llama-150M in bfloat16 (dense inference: {ways[0]}. Dense training: {ways[1]})", rows)
