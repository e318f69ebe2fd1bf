"""A training step of each model: its speed, its state, and where its time goes."""

import re
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import sparsetensor as st

from ..table import Row, Table, formatted, ratio
from ..timing import Timing, compare
from ..workloads import SEQUENCES, Step, Weights, Workload
from .models import MODELS, PRUNINGS, Published, packed, speed_ups

# The parts of a step, each with a regular expression for the profiler's names of its ops.
_PARTS = {
    "Packed products": r"Product(Backward)?$",
    "Dense products": r"aten::(add)?mm|mkldnn::_linear",
    "Attention": r"aten::(_?scaled_dot_product|bmm|_softmax)",
    "Loss": r"aten::(_log_softmax|nll_loss)",
    "Dropout": r"aten::bernoulli",
    "Optimizer": r"Optimizer",
}


def training_step(published: Published, model: nn.Module, weights: Weights = Weights.DENSE) -> Step:
    """Return a step of this model. By default its dense layers take the fastest products of stock torch."""
    batch = published.batch(model, SEQUENCES, labelled=True)
    return Step(Workload(model.train(), lambda trained: trained(**batch).loss), weights, in_place=True)


def _steps(published: Published, dtype: torch.dtype, columns: list[str]) -> dict[str, Step]:
    dense = published.load(dtype)
    models = {"Dense": dense} | {column: packed(dense, PRUNINGS[column]) for column in columns}
    return {column: training_step(published, model) for column, model in models.items()}


def _shares(step: Step) -> Counter[str]:
    """Profile one step, and return the fraction of its time that each of _PARTS takes."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler, torch.profiler.record_function("step"):
        step()
    (whole,) = (event for event in profiler.events() if event.name == "step")
    shares, unseen = Counter[str](), [whole]
    while unseen:
        event = unseen.pop()
        part = next((part for part, names in _PARTS.items() if re.match(names, event.name)), None)
        if part is None:
            unseen += event.cpu_children
        else:
            shares[part] += event.cpu_time_total / whole.cpu_time_total
    return shares


def _profile_row(name: str, step: Step, own: Timing, dense: Timing) -> Row:
    shares = _shares(step)
    cells = {part: shares[part] for part in _PARTS} | {"Other": 1 - shares.total()}
    return {
        "Model": name,
        **{part: formatted("{:.0%}", share) for part, share in cells.items()},
        "Speed-up": ratio(dense.over(own)),
        "Limit of the speed-up": ratio(dense.over(own) / (1 - shares["Packed products"])),
    }


def measure() -> Iterator[Table]:
    speeds = Table("speeds", "A float32 training step: speed-up over dense")
    state = Table("state", "Weights, masks, gradients and optimizer state, in MB")
    parts = Table("parts", "Where the time of a step at 90% goes")
    for name, published in MODELS.items():
        steps = _steps(published, torch.float32, list(PRUNINGS))
        timings = compare(steps, rounds=9)
        dense = timings["Dense"]
        speeds.rows.append({"Model": name, "Dense step": dense, **speed_ups(dense, timings)})
        sizes = {
            column: formatted("{:,.0f}", st.summary(step.model, step.optimizer).packed_bytes / 1e6)
            for column, step in steps.items()
            if column != "90%, random mask"
        }
        state.rows.append({"Training state (MB)": name, **sizes})
        parts.rows.append(_profile_row(name, steps["90%"], timings["90%"], dense))
        del steps
    yield from (speeds, state, parts)


def measure_bfloat16() -> Iterator[Table]:
    table = Table("speeds", "A bfloat16 training step: speed-up over dense")
    for name, published in MODELS.items():
        timings = compare(_steps(published, torch.bfloat16, ["50%", "90%"]), rounds=3)
        dense = timings["Dense"]
        table.rows.append({"Model": name, "Dense step": dense, **speed_ups(dense, timings)})
    yield table
