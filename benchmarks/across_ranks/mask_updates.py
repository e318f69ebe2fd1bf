"""What a change of masks costs a Llama on two ranks: memory in each mode, and time under FSDP2."""

import ctypes
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import sparsetensor as st
from sparsetensor.integrations.huggingface import parallelize, pipeline
from sparsetensor.pruning import EarlyBird, Gradual, RigL

from ..memory import peak_bytes_so_far
from ..table import Row, Table, formatted, ratio
from ..timing import Timing, take_half_the_cores
from ..two_ranks import on_two_ranks

WIDTH, MLP_WIDTH, VOCABULARY = 512, 2048, 512
MODES = ("FSDP2", "tensor parallelism", "pipeline")
# Each changes the masks after the second step.
PRUNERS: dict[str, Callable[[torch.nn.Module], Gradual | RigL | EarlyBird]] = {
    "`Gradual`": partial(Gradual, sparsity=0.9, end=8, every=2),
    "`Gradual`, global budget": partial(Gradual, sparsity=0.9, end=8, every=2, budget="global"),
    "`RigL`": partial(RigL, sparsity=0.9, end=99, every=2),
    "SET": partial(RigL, sparsity=0.9, end=99, every=2, regrow="random"),
    "`EarlyBird`": partial(EarlyBird, sparsity=0.9, every=1, window=1, tolerance=0.5),
}
_M_MMAP_THRESHOLD = -3


class Job:
    """A model that starts from its config, with its optimizer."""

    def __init__(self, mode: str, blocks: int, tokens: int) -> None:
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "intermediate_size": MLP_WIDTH, "vocab_size": VOCABULARY}
        config = LlamaConfig(**sizes, num_hidden_layers=blocks, num_attention_heads=8, use_cache=False)
        self.mode, self.batch = mode, torch.randint(VOCABULARY, (4, tokens // 4))
        if mode == "pipeline":
            self.model = pipeline(config, microbatches=2)
        else:
            with torch.device("meta"):
                self.model = LlamaForCausalLM(config)
            if mode == "FSDP2":
                for module in (*self.model.model.layers, self.model):
                    st.distributed.fully_shard(module)
            else:
                parallelize(self.model, init_device_mesh("cpu", (2,)))
            st.distributed.materialize(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    def train(self) -> None:
        self.optimizer.zero_grad()
        if self.mode == "pipeline":
            self.model.step(self.batch, self.batch)
        else:
            self.model(self.batch, labels=self.batch).loss.backward()
        self.optimizer.step()


def _added_megabytes(mode: str, method: str, blocks: int) -> float:
    """Return how far a step with an update peaks above the step before it."""
    job, peaks = Job(mode, blocks, tokens=32), []
    pruner = PRUNERS[method](job.model)
    job.train()  # The first step has no optimizer state during its backward pass, so it peaks lower.
    for _ in range(2):
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        job.train()
        pruner.step(job.optimizer)
        peaks.append(peak_bytes_so_far())
    if mode == "pipeline":
        job.model.close()
    return (peaks[1] - peaks[0]) / 1e6


def _peaks_on_rank(mode: str, rank: int) -> dict[str, list[float]]:
    take_half_the_cores()
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)  # A freed tensor then leaves the process at once.
    # The first run of each method loads the libraries and kernels.
    return {method: [_added_megabytes(mode, method, n) for n in (2, 2, 20)][1:] for method in PRUNERS}


def measure_memory() -> Table:
    limit = 2 * 4 * WIDTH * MLP_WIDTH / 1e6
    first_column = f"MB added to the peak, at 2 and 20 blocks (a layer and its scores: {limit:.1f})"
    rows: dict[str, Row] = {method: {first_column: method} for method in PRUNERS}
    for mode in MODES:
        first, second = on_two_ranks(partial(_peaks_on_rank, mode))
        for method, row in rows.items():
            row[mode] = formatted("{:.1f} and {:.1f}", *map(max, first[method], second[method]))
    return Table("peaks", "The memory of a mask update", list(rows.values()))


def _seconds(function: Callable[[], object]) -> float:
    dist.barrier()
    started = time.perf_counter()
    function()
    dist.barrier()
    return time.perf_counter() - started


def _times_on_rank(rank: int) -> list[Row]:
    take_half_the_cores()
    rows: list[Row] = []
    for initial, final in ((0.0, 0.1), (0.5, 0.6), (0.89, 0.9)):
        job = Job("FSDP2", blocks=8, tokens=512)
        pruner = Gradual(job.model, final, initial=initial, end=30, every=1)
        update = partial(pruner.step, job.optimizer)
        pairs = [(_seconds(job.train), _seconds(update)) for _ in range(7)][2:]
        steps, updates = (Timing(list(seconds)) for seconds in zip(*pairs))
        row: Row = {"`Gradual` under FSDP2": f"from {initial:.0%}", "Step": steps, "Update": updates}
        rows.append(row | {"In steps": ratio(updates.over(steps))})
    return rows


def measure_time() -> Table:
    return Table("times", "The time of a mask update", on_two_ranks(_times_on_rank)[0])
