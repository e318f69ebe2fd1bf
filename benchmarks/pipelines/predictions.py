"""The planner against measured steps.

Its only inputs from this machine are one core's dense and sparse speeds. They are measured on the whole
model with no communication, in turns with the runs.
"""

import dataclasses
from functools import partial

import torch
from torch import nn

import sparsetensor as st
from examples.byte_gpt import GPT, next_byte_loss
from sparsetensor.planning import costs

from .. import network
from ..table import Row, Table, formatted
from ..timing import Timing
from ..workloads import dense_or_packed

JOB = costs.Job(
    layers=4,
    width=768,
    vocabulary=256,
    context=128,
    batch=8,
    microbatch=2,
    checkpoint=False,
    activation_bytes=4,
)
LINKS = {"Unlimited": None, "1 Gbit/s": 1.0, "0.2 Gbit/s": 0.2}
# The number of stages of each grid of stages x replicas.
GRIDS = {"2 x 1": 2, "1 x 2": 1}


def _model(sparsity: float | None) -> nn.Module:
    """Build GPT-29M with its head tied to its embedding, as the planner assumes."""
    torch.manual_seed(0)
    model = GPT()
    model.head.weight = model.tokens.weight
    return dense_or_packed(model, sparsity)


def _step_on_one_rank(model: nn.Module, text: torch.Tensor) -> None:
    model.zero_grad()
    for microbatch in text.split(JOB.microbatch):
        model(microbatch).backward()


def _step_on_both_ranks(pipe: st.pipeline.Pipeline, text: torch.Tensor) -> None:
    pipe.zero_grad()
    pipe.step(text[:, :-1], text[:, 1:])


def _predicted(stages: int, sparsity: float | None, gigabits: float | None, seconds_alone: float) -> float:
    """Return the planner's seconds a step, for ranks that each need `seconds_alone` for the whole batch."""
    link = (gigabits or 1000) * 1e9 / 8 / 2  # The two directions share it.
    cluster = costs.Cluster(
        gpus=2,
        gpus_per_node=1,
        memory=1e12,
        flops=1,
        sparse_speed=1,
        link=link,
        node_link=link,
        latency=20e-6,
    )
    flops = costs.predict(JOB, cluster, 1, None).dense_flops / seconds_alone
    return costs.predict(JOB, dataclasses.replace(cluster, flops=flops), stages, sparsity).step


def measure(rounds: int) -> list[Table]:
    times = Table("times", "GPT-29M, 8 x 128 tokens in microbatches of two sequences: measured and predicted")
    errors = Table("errors", "The measured step, and the prediction's error")
    text = torch.randint(256, (JOB.batch, 129), generator=torch.Generator().manual_seed(0))
    for sparsity in (None, 0.9):
        pipes = {
            grid: st.pipeline.Pipeline(
                _model(sparsity).layers(), next_byte_loss, stages=stages, microbatches=2 * stages
            )
            for grid, stages in GRIDS.items()
        }
        steps = {grid: partial(_step_on_both_ranks, pipe, text) for grid, pipe in pipes.items()}
        steps["alone"] = partial(_step_on_one_rank, _model(sparsity), text)
        network.limit(None)
        for step in steps.values():
            step()
        model = "90% sparse" if sparsity else "dense"
        cases: dict[str, Row] = {grid: {"Model": model, "Stages x replicas": grid} for grid in GRIDS}
        cells: dict[str, Row] = {grid: {} for grid in GRIDS}
        for link, rate in LINKS.items():
            network.limit(rate)
            turns = [
                {name: network.measure_call(step).seconds for name, step in steps.items()}
                for _ in range(rounds)
            ]
            for grid, stages in GRIDS.items():
                measured = Timing([turn[grid] for turn in turns])
                predicted = Timing([_predicted(stages, sparsity, rate, turn["alone"]) for turn in turns])
                times.rows.append(cases[grid] | {"Link": link, "Measured": measured, "Predicted": predicted})
                cells[grid][link] = formatted(
                    "{} ms, {:+.0%}", measured.median * 1e3, predicted.over(measured) - 1
                )
        errors.rows += [cases[grid] | cells[grid] for grid in GRIDS]
        for pipe in pipes.values():
            pipe.close()
    return [times, errors]
