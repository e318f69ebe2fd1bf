"""GPT-29M on two stages: our engine against PyTorch's 1F1B, with even and with jittering stage times."""

import random
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import sparsetensor as st
from examples.byte_gpt import GPT, next_byte_loss

from .. import network
from ..table import Row, Table, ratio
from ..timing import Timing
from ..workloads import dense_or_packed


class Variant(NamedTuple):
    """A model's sparsity, and the transport of our engine. Without a transport, PyTorch's 1F1B runs it."""

    sparsity: float | None
    transport: Literal["torch", "mpi"] | None


class Condition(NamedTuple):
    """The link's rate, and whether passes are held up at random."""

    gigabits: float | None
    jitter: bool


BASELINE = "stock 1F1B, 90%"
VARIANTS = {
    "stock 1F1B, dense": Variant(sparsity=None, transport=None),
    BASELINE: Variant(sparsity=0.9, transport=None),
    "ours over gloo, 90%": Variant(sparsity=0.9, transport="torch"),
    "ours over MPI, 90%": Variant(sparsity=0.9, transport="mpi"),
}
CONDITIONS = {
    "Unlimited": Condition(gigabits=None, jitter=False),
    "1 Gbit/s": Condition(gigabits=1, jitter=False),
    "1 Gbit/s, with jitter": Condition(gigabits=1, jitter=True),
}
MICROBATCHES, SEQUENCES, SPLIT = 8, 16, 4
# With jitter, one pass in four is held up for about as long as a sparse forward and backward take.
PAUSE_CHANCE, PAUSE_SECONDS = 0.25, 0.1


class _Jitter:
    """Pauses a layer's passes at random. Under one seed, every variant meets the same pauses."""

    def __init__(self, layer: nn.Module) -> None:
        self.start(seed=None)
        layer.register_forward_hook(self._after_forward)

    def start(self, seed: int | None) -> None:
        """Begin a step, which has no pauses if the seed is None."""
        self._forward_draws, self._backward_draws = (
            None if seed is None else random.Random(f"{seed} {dist.get_rank()} {direction}")
            for direction in "fb"
        )

    @staticmethod
    def _maybe_pause(draws: random.Random | None) -> None:
        if draws and draws.random() < PAUSE_CHANCE:
            time.sleep(PAUSE_SECONDS)

    def _after_forward(self, layer: nn.Module, inputs: object, output: torch.Tensor) -> None:
        self._maybe_pause(self._forward_draws)
        if output.requires_grad:
            output.register_hook(lambda _: self._maybe_pause(self._backward_draws))


def _measured_step(variant: Variant, text: torch.Tensor) -> Callable[[int | None], network.Measurement]:
    """Build this rank's stage, and return a function that measures one step under a seed of jitter."""
    torch.manual_seed(0)
    layers = list(dense_or_packed(GPT(), variant.sparsity).layers().values())
    rank, inputs, targets = dist.get_rank(), text[:, :-1].contiguous(), text[:, 1:].contiguous()
    own = nn.Sequential(*(layers[SPLIT:] if rank else layers[:SPLIT]))
    optimizer, jitter = torch.optim.AdamW(own.parameters(), 1e-4, fused=True), _Jitter(own[-1])
    if variant.transport is None:
        schedule = Schedule1F1B(
            PipelineStage(own, rank, 2, torch.device("cpu")), MICROBATCHES, next_byte_loss
        )
    else:
        pipe = st.pipeline.Pipeline(
            layers, next_byte_loss, microbatches=MICROBATCHES, split=[SPLIT], transport=variant.transport
        )

    def step() -> None:
        optimizer.zero_grad()
        if variant.transport is None:
            schedule.step(target=targets) if rank else schedule.step(inputs)
        else:
            pipe.step(inputs, targets)
        optimizer.step()

    def measured(seed: int | None) -> network.Measurement:
        jitter.start(seed)
        return network.measure_call(step)

    return measured


def measure(rounds: int) -> list[Table]:
    text = torch.randint(256, (SEQUENCES, 129), generator=torch.Generator().manual_seed(0))
    steps = {name: _measured_step(variant, text) for name, variant in VARIANTS.items()}
    for step in list(steps.values()) * 2:
        step(None)
    times: dict[str, Row] = {name: {"A step": name} for name in steps}
    speed_ups: dict[str, Row] = {
        name: {f"Speed-up over {BASELINE}": name} for name in steps if name != BASELINE
    }
    for column, condition in CONDITIONS.items():
        network.limit(condition.gigabits)
        seeds = [index if condition.jitter else None for index in range(2 * rounds)]
        turns = [{name: step(seed) for name, step in steps.items()} for seed in seeds]
        timings = {name: Timing([turn[name].seconds for turn in turns]) for name in steps}
        for name, row in times.items():
            row |= {"MB sent": turns[-1][name].received_bytes / 1e6, column: timings[name]}
        for name, row in speed_ups.items():
            row[column] = ratio(timings[BASELINE].over(timings[name]))
    title = f"GPT-29M, two stages, {MICROBATCHES} microbatches of {SEQUENCES // MICROBATCHES} x 128 tokens"
    return [Table("times", title, list(times.values())), Table("speed-ups", title, list(speed_ups.values()))]
