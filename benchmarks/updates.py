"""What a change of masks costs GPT-29M, beside a training step under the mask that it starts from."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import sparsetensor as st
from sparsetensor.pruning import Gradual, RigL

from .table import Table, ratio
from .timing import Timing
from .workloads import Step, Weights, gpt

ROUNDS = 5


class Method(NamedTuple):
    """The sparsity that a model starts from, and a function that makes its pruner."""

    initial_sparsity: float
    make_pruner: Callable[[nn.Module], Gradual | RigL]


# Each updates on every second step.
METHODS = {
    "`Gradual`, from dense": Method(0.0, partial(Gradual, sparsity=0.1, end=30, every=2, include="*")),
    "`Gradual`, from 50%": Method(0.5, partial(Gradual, sparsity=0.6, initial=0.5, start=2, end=30, every=2)),
    "`Gradual`, from 89%": Method(
        0.89, partial(Gradual, sparsity=0.9, initial=0.89, start=2, end=30, every=2)
    ),
    "`RigL` at 90%, with its dense gradients": Method(0.9, partial(RigL, end=1000, every=2)),
    "SET at 90%": Method(0.9, partial(RigL, end=1000, every=2, regrow="random")),
}


def _seconds(step: Step, pruner: Gradual | RigL) -> float:
    started = time.perf_counter()
    step()
    pruner.step(step.optimizer)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def measure() -> Iterator[Table]:
    table = Table("updates", "A mask update")
    for name, (sparsity, make_pruner) in METHODS.items():
        step = Step(gpt(), Weights.PACKED if sparsity else Weights.DENSE, sparsity, in_place=True)
        pruner = make_pruner(step.model)
        pairs = [(_seconds(step, pruner), _seconds(step, pruner)) for _ in range(ROUNDS + 1)][1:]
        plain = Timing([without for without, _ in pairs])
        added = Timing([with_update - without for without, with_update in pairs])
        state = st.summary(step.model, step.optimizer)
        row = {"Method": name, "Step": plain, "An update adds": added, "In steps": ratio(added.over(plain))}
        table.rows.append(row | {"Bytes per kept weight after it": state.packed_bytes / state.nnz})
    yield table
