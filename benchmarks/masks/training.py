"""One training run under one way of finding a mask."""

import enum
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import sparsetensor as st
from sparsetensor.pruning.budgets import Budget
from sparsetensor.pruning.weights import Selectors, prunable_weights

EVALUATIONS = 20
RAISE, AVERAGE = 3, 0.8


class Method(enum.StrEnum):
    """A way of finding a mask. The value names it in tables and plots."""

    DENSE = "dense"
    EARLY_BIRD = "Early-Bird"
    RANDOM = "random"
    GRADUAL = "gradual"
    RIGL = "RigL"
    SET = "SET"
    # Early-Bird with You et al.'s own distance.
    ORIGINAL_EARLY_BIRD = "original Early-Bird"
    # It watches from the end of the warm-up, and raises the pruned weights' rate at its ticket.
    AVERAGED_EARLY_BIRD = "averaged Early-Bird, learning rate x 3"
    # A control: it raises the same weights' rate at the same step, and prunes nothing.
    DENSE_RAISED = "dense, learning rate x 3 at that step"


EARLY_BIRDS = (Method.EARLY_BIRD, Method.ORIGINAL_EARLY_BIRD, Method.AVERAGED_EARLY_BIRD)
COLOURS = {
    Method.DENSE: "k",
    Method.EARLY_BIRD: "C0",
    Method.RANDOM: "C2",
    Method.GRADUAL: "C1",
    Method.RIGL: "C3",
    Method.SET: "C4",
    Method.ORIGINAL_EARLY_BIRD: "C9",
}


class Task(NamedTuple):
    """A model to train, its loss on a random batch, its score on held-out data, and how it is pruned."""

    build_model: Callable[[], nn.Module]
    loss: Callable[[nn.Module, torch.Generator], torch.Tensor]
    score: Callable[[nn.Module], float]
    steps: int
    learning_rate: float
    budget: Budget
    exclude: Selectors = None


class Evaluation(NamedTuple):
    """The score after some steps, and the seconds that those steps took."""

    step: int
    seconds: float
    score: float


class Outcome(NamedTuple):
    """What one training run gave. `ticket_step` is the step at which Early-Bird found its mask, if it did."""

    method: Method
    sparsity: float
    curve: list[Evaluation]
    ticket_step: int | None

    @property
    def label(self) -> str:
        return f"{self.method}, {self.sparsity:.0%}" if self.sparsity else self.method.value

    @property
    def final(self) -> Evaluation:
        return self.curve[-1]


def train(task: Task, method: Method, sparsity: float, *, seed: int, raise_at: int | None = None) -> Outcome:
    """Train a new model with AdamW, a warm-up and a linear decay, and evaluate it at even intervals.

    After step `raise_at`, the prunable weights' learning rate is raised.
    """
    torch.manual_seed(seed)
    model, generator, steps = task.build_model(), torch.Generator().manual_seed(seed), task.steps
    options, every = {"budget": task.budget, "include": "*", "exclude": task.exclude}, max(1, steps // 100)
    prunable = prunable_weights(model, None, task.exclude)
    others = [parameter for name, parameter in model.named_parameters() if name not in prunable]
    groups = [{"params": list(prunable.values())}, {"params": others}]
    optimizer = torch.optim.AdamW(groups, task.learning_rate, (0.9, 0.99), fused=True)
    bird = pruner = ticket_step = None
    first_look = steps // 20 + 1 if method is Method.AVERAGED_EARLY_BIRD else 1
    if method is Method.AVERAGED_EARLY_BIRD:
        bird = st.pruning.EarlyBird(model, sparsity, average=AVERAGE, **options)
    elif method in EARLY_BIRDS:
        distance = "all" if method is Method.ORIGINAL_EARLY_BIRD else "kept"
        bird = st.pruning.EarlyBird(model, sparsity, distance=distance, **options)
    elif method is Method.RANDOM:
        st.sparsify(model, st.pruning.random(model, sparsity, seed=seed, **options))
    elif method is Method.GRADUAL:
        pruner = st.pruning.Gradual(
            model, sparsity, start=steps // 10, end=steps * 6 // 10, every=every, **options
        )
    elif method in (Method.RIGL, Method.SET):
        regrow = "gradient" if method is Method.RIGL else "random"
        pruner = st.pruning.RigL(
            model, sparsity, end=steps * 3 // 4, every=every, regrow=regrow, seed=seed, **options
        )
    curve, seconds = [], 0.0
    for step in range(1, steps + 1):
        started = time.perf_counter()
        rate = task.learning_rate * min(20 * step / steps, 1, 3 * (steps + 1 - step) / steps)
        optimizer.param_groups[0]["lr"] = rate * (RAISE if raise_at and step > raise_at else 1)
        optimizer.param_groups[1]["lr"] = rate
        optimizer.zero_grad()
        task.loss(model, generator).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if pruner is not None:
            pruner.step(optimizer)
        if bird is not None and step >= first_look and step % every == 0 and (ticket := bird.step()):
            st.sparsify(model, ticket, optimizer=optimizer)
            bird, ticket_step = None, step
            raise_at = step if method is Method.AVERAGED_EARLY_BIRD else None
        seconds += time.perf_counter() - started
        if step % max(1, steps // EVALUATIONS) == 0 or step == steps:
            with torch.no_grad():
                curve.append(Evaluation(step, seconds, task.score(model)))
    outcome = Outcome(method, sparsity, curve, ticket_step)
    print(f"{outcome.label}, seed {seed}: {outcome.final.score:.4g} in {seconds:.0f} s", flush=True)
    return outcome


def compile_kernels(task: Task) -> None:
    """Train for a few steps, so that no timed run waits for Numba."""
    train(task._replace(steps=5), Method.GRADUAL, 0.9, seed=0)


def ticket_steps(outcomes: Iterable[Outcome]) -> str:
    """Return the step of each Early-Bird run's ticket, for a table's cell."""
    steps = [outcome.ticket_step for outcome in outcomes if outcome.method in EARLY_BIRDS]
    return "; ".join(f"{step:,}" if step else "never" for step in steps)


def write_curves(path: Path, outcomes: Iterable[Outcome]) -> None:
    """Write every evaluation of every run as JSON. These are the points of the plots."""
    path.write_text(json.dumps([outcome._asdict() for outcome in outcomes]))
