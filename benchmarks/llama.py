"""Llama-150M in bfloat16, at the sparsities that language models are pruned to: bytes, memory and speed."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

import sparsetensor as st
from sparsetensor.model.summary import Summary

from .dense_baseline import products_taken
from .language_models import NEW_TOKENS, Sparsity, generate_call, heading, llama
from .memory import peak_megabytes
from .table import Row, Table, ratio
from .timing import DEVICE, Timed, Timing, compare
from .workloads import SEQUENCES

SPARSITIES: tuple[Sparsity, ...] = (None, 0.5, 0.6, 0.7, 0.8, 0.9, "2:4")


def frozen_llama(sparsity: Sparsity, **shape: int) -> nn.Module:
    return llama(sparsity, **shape).requires_grad_(requires_grad=False)


def generation(sparsity: Sparsity, **shape: int) -> Timed:
    """Build a frozen model, and return a call that generates with it."""
    return generate_call(frozen_llama(sparsity, **shape))


class TrainingStep:
    """A training step of two blocks on sequences of 120 tokens, with fused AdamW."""

    def __init__(self, sparsity: Sparsity, **shape: int) -> None:
        self.model = llama(sparsity, **{"num_hidden_layers": 2} | shape)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.text = torch.randint(512, (SEQUENCES, 120), device=DEVICE)

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.text, labels=self.text, use_cache=False).loss.backward()
        self.optimizer.step()


def _speeds_row(name: str, timings: dict[str, Timing]) -> Row:
    dense = timings["Dense"]
    return {"Speed relative to dense": name} | {
        column: dense if timing is dense else ratio(dense.over(timing)) for column, timing in timings.items()
    }


def _bytes_row(name: str, summaries: dict[str, Summary]) -> Row:
    shares = {column: one.packed_bytes / one.dense_bytes for column, one in summaries.items()}
    return {"Bytes relative to dense": name, **shares}


def _peaks_row(name: str, build: Callable[[Sparsity], Timed]) -> Row:
    return {"Peak MB": name} | {heading(s): peak_megabytes(partial(build, s)) for s in SPARSITIES}


def _measure_inference(speeds: list[Row], sizes: list[Row]) -> None:
    """Add the frozen models' rows to the two tables. The models are freed on return."""
    models = {heading(sparsity): frozen_llama(sparsity) for sparsity in SPARSITIES}
    for batch in (1, 8):
        calls = {name: generate_call(model, batch=batch) for name, model in models.items()}
        speeds.append(
            _speeds_row(f"`generate`, batch {batch}", compare(calls, rounds=15 if batch == 1 else 5))
        )
    prompt = torch.randint(512, (1, 512), device=DEVICE)
    with torch.no_grad():
        timings = compare({name: partial(model, prompt) for name, model in models.items()}, rounds=5)
    speeds.append(_speeds_row("A 512-token prompt", timings))
    blocks = {name: st.summary(model.model.layers) for name, model in models.items()}
    sizes.append(_bytes_row("Frozen blocks, with every cache", blocks))


def measure() -> Iterator[Table]:
    speeds: list[Row] = []
    sizes: list[Row] = []
    _measure_inference(speeds, sizes)
    steps = {heading(sparsity): TrainingStep(sparsity) for sparsity in SPARSITIES}
    speeds.append(_speeds_row("A training step", compare(steps, rounds=21)))
    states = {name: st.summary(step.model, step.optimizer) for name, step in steps.items()}
    sizes.append(_bytes_row("Training state", states))
    inference = products_taken(steps["Dense"].model, training=False)
    training = products_taken(steps["Dense"].model, training=True)
    del steps
    title = f"Llama-150M in bfloat16, generating {NEW_TOKENS} tokens"
    yield Table("speeds", f"{title} (dense inference: {inference}. Dense training: {training})", speeds)
    yield Table("bytes", "Llama-150M in bfloat16: bytes", sizes)
    peaks = [_peaks_row("Generating", generation), _peaks_row("Training", TrainingStep)]
    yield Table("peaks", "Llama-150M in bfloat16: peak memory", peaks)
