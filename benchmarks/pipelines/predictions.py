"""The planner against measured steps.

Its only inputs from this machine are one core's speed on the whole model, with no communication, the speed
and latency of the transport's own all-reduce, and what sharding adds to a tiny layer's call. They are
measured in turns with the runs.
"""

import dataclasses
import math
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import sparsetensor as st
from examples.byte_gpt import GPT, next_byte_loss
from sparsetensor.distributed import ColwiseParallel
from sparsetensor.integrations.huggingface import pipeline
from sparsetensor.integrations.huggingface.shapes import describe_for_planner
from sparsetensor.planning import costs, shapes
from sparsetensor.planning.jobs import Cluster, Job, Layout

from .. import network
from ..language_models import llama
from ..table import Row, Table, formatted
from ..timing import Timed, Timing
from ..workloads import dense_or_packed

BATCH, MICROBATCH, CONTEXT = 8, 2, 128
LINKS = {"Unlimited": None, "1 Gbit/s": 1.0, "0.2 Gbit/s": 0.2}
LLAMA = {"num_hidden_layers": 4, "hidden_size": 768, "intermediate_size": 2048, "vocab_size": 256}
# The lengths of the all-reduces by which a link's speed and its latency are measured. The short one is a
# microbatch's activations, since gloo serves a single number much sooner than any message of some size.
LONG, SHORT = 2**21, MICROBATCH * CONTEXT * 768
# Short calls are timed this many at a time.
REPEATS = 8


class Case(NamedTuple):
    """A model as the planner sees it, its step on one rank, a pipeline for each layout, and a batch."""

    model: shapes.Transformer
    alone: Timed
    pipes: dict[Layout, st.pipeline.Pipeline]
    batch: tuple[torch.Tensor, torch.Tensor]


def _step_on_one_rank(
    model: nn.Module, loss: Callable[[torch.Tensor], torch.Tensor], text: torch.Tensor
) -> None:
    model.zero_grad()
    for microbatch in text.split(MICROBATCH):
        loss(microbatch).backward()


def _step_on_both_ranks(pipe: st.pipeline.Pipeline, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
    pipe.zero_grad()
    pipe.step(*batch)


def _forward_and_backward(layer: nn.Module) -> None:
    layer(torch.ones(2, 8)).sum().backward()


def _repeated(call: Timed) -> Timed:
    return lambda: [call() for _ in range(REPEATS)]


def _microbatches(layout: Layout) -> int:
    return BATCH // MICROBATCH // layout.replicas


def _gpt(sparsity: float | None, text: torch.Tensor) -> Case:
    def build() -> nn.Module:
        torch.manual_seed(0)
        model = GPT()
        model.head.weight = model.tokens.weight
        return dense_or_packed(model, sparsity)

    pipes = {
        layout: st.pipeline.Pipeline(
            build().layers(), next_byte_loss, stages=layout.stages, microbatches=_microbatches(layout)
        )
        for layout in (Layout(2, 1), Layout(1, 2))
    }
    alone, described = build(), shapes.gpt(4, 768, 256, CONTEXT, sparsity or 0)
    return Case(described, partial(_step_on_one_rank, alone, alone, text), pipes, (text[:, :-1], text[:, 1:]))


def _llama(sparsity: float | None, text: torch.Tensor) -> Case:
    def build() -> nn.Module:
        torch.manual_seed(0)
        model = llama(sparsity, torch.float32, **LLAMA)
        for layer in model.modules():  # The fastest dense product is a forward that takes no DTensor.
            vars(layer).pop("forward", None)
        return model

    pipes = {
        layout: pipeline(
            build(),
            mesh=init_device_mesh("cpu", (layout.stages, layout.shards), mesh_dim_names=("pp", "tp")),
            microbatches=_microbatches(layout),
        )
        for layout in (Layout(2, 1), Layout(1, 1, shards=2))
    }
    alone, ids = build(), text[:, 1:].contiguous()
    with tempfile.TemporaryDirectory() as folder:
        alone.config.save_pretrained(folder)
        described = describe_for_planner(folder, sparsity or 0)
    step = partial(_step_on_one_rank, alone, lambda rows: alone(rows, labels=rows, use_cache=False).loss, ids)
    return Case(described, step, pipes, (ids, ids))


def _predicted(job: Job, layout: Layout, turn: dict[object, float]) -> float:
    """Return the planner's seconds a step, from one turn's calls on one rank and of the transport."""
    short = turn[SHORT] / REPEATS
    # On a fast link, chance can make the two take equally long.
    link = 4 * (LONG - SHORT) / max(turn[LONG] - short, turn[LONG] / 2)
    latency = max(0, short - 4 * SHORT / link) / 2
    overhead = max(0, turn["sharded layer"] - turn["plain layer"]) / REPEATS
    cluster = Cluster(2, 1, math.inf, 1, 1, link=link, node_link=link, host_link=math.inf, latency=latency)
    flops = costs.predict(job, cluster, Layout(1, 2)).dense_flops / turn["alone"]
    return costs.predict(job, dataclasses.replace(cluster, flops=flops, shard_overhead=overhead), layout).step


def _rows(name: str, case: Case, sparsity: float | None, rounds: int) -> list[Row]:
    job = Job(case.model if sparsity else case.model.dense(), CONTEXT, BATCH, MICROBATCH, False, 4)
    calls: dict[object, Timed] = {
        layout: partial(_step_on_both_ranks, p, case.batch) for layout, p in case.pipes.items()
    }
    sharded = parallelize_module(
        nn.Linear(8, 8, bias=False), init_device_mesh("cpu", (2,)), ColwiseParallel()
    )
    calls |= {
        "alone": case.alone,
        LONG: partial(dist.all_reduce, torch.zeros(LONG)),
        SHORT: _repeated(partial(dist.all_reduce, torch.zeros(SHORT))),
        "plain layer": _repeated(partial(_forward_and_backward, nn.Linear(8, 8, bias=False))),
        "sharded layer": _repeated(partial(_forward_and_backward, sharded)),
    }
    network.limit(None)
    for call in calls.values():
        call()
    rows: dict[Layout, Row] = {
        layout: {
            "Model": f"{name}, {f'{sparsity:.0%} sparse' if sparsity else 'dense'}",
            "Stages x replicas x shards": f"{layout.stages} x {layout.replicas} x {layout.shards}",
        }
        for layout in case.pipes
    }
    for link, rate in LINKS.items():
        network.limit(rate)
        turns = [
            {key: network.measure_call(call).seconds for key, call in calls.items()} for _ in range(rounds)
        ]
        for layout, row in rows.items():
            measured = Timing([turn[layout] for turn in turns])
            predicted = Timing([_predicted(job, layout, turn) for turn in turns])
            row[link] = formatted("{} ms, {:+.0%}", measured.median * 1e3, predicted.over(measured) - 1)
    for pipe in case.pipes.values():
        pipe.close()
    return list(rows.values())


def measure(rounds: int) -> list[Table]:
    errors = Table("errors", "The measured step, and the prediction's error")
    text = torch.randint(256, (BATCH, CONTEXT + 1), generator=torch.Generator().manual_seed(0))
    for name, build in {"GPT-29M": _gpt, "Llama-26M": _llama}.items():
        for sparsity in (None, 0.9):
            errors.rows += _rows(name, build(sparsity, text), sparsity, rounds)
    return [errors]
