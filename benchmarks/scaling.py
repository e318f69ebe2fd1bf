"""Whether time and memory grow linearly, from GPT-29M and Llama-150M to models ten times as large."""

import copy
import time
from collections.abc import Iterator
from functools import partial

from torch import nn

import sparsetensor as st

from .language_models import generating, keep
from .llama import Training, frozen, generation
from .memory import in_new_process, peak_megabytes
from .table import Table
from .timing import Timing, compare
from .workloads import Step, gpt, random_mask

SHAPES = {"GPT-29M": {}, "40 blocks": {"blocks": 40}, "width 2432": {"width": 2432, "heads": 38}}


# The blocks' multiple, and the rest of the shape.
LLAMAS = {
    "Llama-150M": (1, {}),
    "60 blocks": (10, {}),
    "width 4864": (
        1,
        {
            "hidden_size": 4864,
            "intermediate_size": 12928,
            "num_attention_heads": 38,
            "num_key_value_heads": 19,
        },
    ),
}


def _packed_in(model: nn.Module) -> float:
    """The seconds that it takes to pack a dense model at 50%."""
    mask = {name: keep(weight, 0.5) for name, weight in model.named_parameters() if "_proj" in name}
    started = time.perf_counter()
    st.sparsify(model, mask)
    return time.perf_counter() - started


def _seconds_to_pack(shape: dict[str, int]) -> float:
    _packed_in(
        frozen(None, num_hidden_layers=1, hidden_size=192, intermediate_size=768)
    )  # Loads the kernels.
    return _packed_in(frozen(None, **shape))


def _llamas() -> Table:
    shapes = {name: {"num_hidden_layers": 6 * times, **shape} for name, (times, shape) in LLAMAS.items()}
    figures = {
        "sparsify, s": {
            name: in_new_process(partial(_seconds_to_pack, shape)) for name, shape in shapes.items()
        }
    }
    models = {name: frozen(0.5, **shape) for name, shape in shapes.items()}
    timings = compare({name: generating(model, 1, 8) for name, model in models.items()}, rounds=5)
    figures["generating 8 tokens, s"] = {name: timing.median for name, timing in timings.items()}
    summaries = {name: st.summary(model) for name, model in models.items()}
    figures["weights, MB"] = {name: one.packed_bytes / 1e6 for name, one in summaries.items()}
    del models
    figures["peak MB"] = {
        name: peak_megabytes(partial(generation, 0.5, **shape)) for name, shape in shapes.items()
    }
    steps = {
        name: Training(0.5, num_hidden_layers=2 * times, **shape) for name, (times, shape) in LLAMAS.items()
    }
    figures["training step, s"] = {name: timing.median for name, timing in compare(steps, rounds=2).items()}
    figures = {"parameters, millions": {name: one.numel / 1e6 for name, one in summaries.items()}} | figures
    first, *larger = LLAMAS
    rows = [
        {"figure": figure, first: each[first]}
        | {f"{name}, growth": each[name] / each[first] for name in larger}
        for figure, each in figures.items()
    ]
    return Table("Growth with model size, bfloat16 at 50%", rows)


def _gpts() -> Table:
    steps, packing = {}, {}
    for name, shape in SHAPES.items():
        workload, seconds = gpt(**shape), []
        mask = random_mask(workload.model, 0.9)
        for _ in range(4):
            model = copy.deepcopy(workload.model)
            started = time.perf_counter()
            st.sparsify(model, mask)
            seconds.append(time.perf_counter() - started)
        packing[name] = Timing(seconds[1:])  # The first may load kernels.
        steps[name] = Step(workload._replace(model=model), "dense", in_place=True)  # Packed already.
    timings = compare(steps, rounds=3)
    sizes = {name: st.summary(step.model).numel for name, step in steps.items()}
    rows = [
        {
            "model": name,
            "size": sizes[name] / sizes["GPT-29M"],
            "sparsify": packing[name],
            "sparsify, growth": packing[name].over(packing["GPT-29M"]),
            "step": timings[name],
            "step, growth": timings[name].over(timings["GPT-29M"]),
        }
        for name in SHAPES
    ]
    return Table("Growth with model size, 90% sparse", rows)


def run() -> Iterator[Table]:
    yield _gpts()
    yield _llamas()
