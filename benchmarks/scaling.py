"""Whether time and memory grow linearly, from GPT-29M and Llama-150M to models ten times as large."""

import copy
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from torch import nn

import sparsetensor as st

from .language_models import generate_call, random_weight_mask
from .llama import TrainingStep, frozen_llama, generation
from .memory import in_new_process, peak_megabytes
from .table import Row, Table, formatted
from .timing import Timing, compare
from .workloads import Step, Weights, gpt, random_mask


class LlamaSize(NamedTuple):
    """How a model differs from Llama-150M: by a multiple of its blocks, and in its configuration."""

    depth: int
    shape: dict[str, int]


GPTS = {"GPT-29M": {}, "40 blocks": {"blocks": 40}, "Width 2432": {"width": 2432, "heads": 38}}
LLAMAS = {
    "Llama-150M": LlamaSize(depth=1, shape={}),
    "10 times the blocks": LlamaSize(depth=10, shape={}),
    "Width 4864": LlamaSize(
        depth=1,
        shape={
            "hidden_size": 4864,
            "intermediate_size": 12928,
            "num_attention_heads": 38,
            "num_key_value_heads": 19,
        },
    ),
}


def _growth(figures: dict[str, float], template: str) -> Row:
    """Return the first model's figure, printed by `template`, and each other model's as a multiple of it."""
    (first, base), *larger = figures.items()
    return {first: formatted(template, base)} | {name: formatted("{}x", one / base) for name, one in larger}


def _time_growth(timings: dict[str, Timing]) -> Row:
    """Return the first model's time, and each other model's as a multiple of it, round by round."""
    (first, base), *larger = timings.items()
    return {first: base} | {name: formatted("{}x", one.over(base)) for name, one in larger}


def _medians(timings: dict[str, Timing]) -> dict[str, float]:
    return {name: timing.median for name, timing in timings.items()}


def _time_sparsify(model: nn.Module) -> float:
    """Pack a dense Llama at 50%, and return the seconds that it took."""
    mask = {name: random_weight_mask(p, 0.5) for name, p in model.named_parameters() if "_proj" in name}
    started = time.perf_counter()
    st.sparsify(model, mask)
    return time.perf_counter() - started


def _seconds_to_pack(shape: dict[str, int]) -> float:
    """Return the seconds to pack a Llama of this shape, after a small one has loaded the kernels."""
    _time_sparsify(frozen_llama(None, num_hidden_layers=1, hidden_size=192, intermediate_size=768))
    return _time_sparsify(frozen_llama(None, **shape))


def _llamas() -> Table:
    shapes = {name: {"num_hidden_layers": 6 * size.depth, **size.shape} for name, size in LLAMAS.items()}
    packing = {name: in_new_process(partial(_seconds_to_pack, shape)) for name, shape in shapes.items()}
    models = {name: frozen_llama(0.5, **shape) for name, shape in shapes.items()}
    generating = compare(
        {name: generate_call(model, new_tokens=8) for name, model in models.items()}, rounds=5
    )
    summaries = {name: st.summary(model) for name, model in models.items()}
    del models
    peaks = {name: peak_megabytes(partial(generation, 0.5, **shape)) for name, shape in shapes.items()}
    steps = {
        name: TrainingStep(0.5, num_hidden_layers=2 * size.depth, **size.shape)
        for name, size in LLAMAS.items()
    }
    figures = {
        "Parameters": _growth({name: one.numel / 1e6 for name, one in summaries.items()}, "{:.0f}M"),
        "`sparsify`": _growth(packing, "{} s"),
        "Generating 8 tokens": _growth(_medians(generating), "{} s"),
        "A training step": _growth(_medians(compare(steps, rounds=2)), "{} s"),
        "Weights": _growth({name: one.packed_bytes / 1e6 for name, one in summaries.items()}, "{} MB"),
        "Peak memory, generating": _growth(peaks, "{} MB"),
    }
    rows = [{"In bfloat16 at 50%": name, **cells} for name, cells in figures.items()]
    return Table("llamas", "Growth with model size, bfloat16 at 50%", rows)


def _gpts() -> Table:
    steps, packing = {}, {}
    for name, shape in GPTS.items():
        workload, seconds = gpt(**shape), []
        mask = random_mask(workload.model, 0.9)
        for _ in range(4):
            model = copy.deepcopy(workload.model)
            started = time.perf_counter()
            st.sparsify(model, mask)
            seconds.append(time.perf_counter() - started)
        packing[name] = Timing(seconds[1:])  # The first may load kernels.
        # The model is packed already, and `DENSE` leaves packed layers alone.
        steps[name] = Step(workload._replace(model=model), Weights.DENSE, in_place=True)
    timings = compare(steps, rounds=3)
    millions = {name: st.summary(step.model).numel / 1e6 for name, step in steps.items()}
    figures = {
        "Parameters": _growth(millions, "{:.0f}M"),
        "`sparsify`": _time_growth(packing),
        "A training step": _time_growth(timings),
    }
    rows = [{"In fp32 at 90%": name, **cells} for name, cells in figures.items()]
    return Table("gpts", "Growth with model size, fp32 at 90%", rows)


def measure() -> Iterator[Table]:
    yield _gpts()
    yield _llamas()
