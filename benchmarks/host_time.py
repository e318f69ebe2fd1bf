"""The time that Python and PyTorch spend on the host for one layer on the GPU's route, against dense.

A GPU runs behind the host, so for small layers this time decides. The tensors are tiny and on the CPU. Triton
takes its real launch path, down to a driver that launches nothing, and the vendor's kernels do run.
"""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

import sparsetensor as st

from .idle_driver import idle_gpu
from .table import Row, Table, formatted, ratio
from .timing import Timed, compare

# More than the fused product takes.
_MANY_TOKENS = 24

Job = Callable[[nn.Sequential], Timed]


def _forward(tokens: int) -> Job:
    def job(model: nn.Sequential) -> Timed:
        x = torch.zeros(tokens, model[0].in_features)
        return torch.no_grad()(lambda: [layer(x) for layer in model])

    return job


def _forward_and_backward(*, autocast: bool) -> Job:
    def job(model: nn.Sequential) -> Timed:
        x, parameters = (
            torch.zeros(_MANY_TOKENS, model[0].in_features, requires_grad=True),
            list(model.parameters()),
        )
        forward = torch.autocast("cpu")(model) if autocast else model
        grad = torch.zeros_like(forward(x))

        def run() -> None:
            for parameter in parameters:
                parameter.grad = None
            forward(x).backward(grad)

        return run

    return job


def _update(**kind: bool) -> Job:
    def job(model: nn.Sequential) -> Timed:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        return torch.optim.AdamW(model.parameters(), **kind).step

    return job


class Case(NamedTuple):
    """What is timed, on how many layers of which shape. In a stack, they share the cost of `backward()`."""

    job: Job
    layers: int = 16
    inputs: int = 8
    outputs: int = 8

    def twins(self) -> tuple[nn.Sequential, nn.Sequential]:
        """Return the layers, and a copy of them that is packed at 50%."""
        dense = nn.Sequential(*(nn.Linear(self.inputs, self.outputs) for _ in range(self.layers)))
        masks = {
            f"{name}.weight": torch.rand_like(layer.weight) < 0.5 for name, layer in dense.named_children()
        }
        with st.backend("torch"):
            return dense, st.sparsify(copy.deepcopy(dense), masks)


CASES = {
    "Forward and backward, alone": Case(_forward_and_backward(autocast=False), layers=1),
    "Forward and backward, in a stack of 16": Case(_forward_and_backward(autocast=False)),
    "The same under autocast": Case(_forward_and_backward(autocast=True)),
    "Forward without gradients, by scatter and GEMM": Case(_forward(_MANY_TOKENS)),
    # A fused product is only chosen for a matrix that fills its tile.
    "Forward without gradients, one token, fused": Case(_forward(1), inputs=1024, outputs=2),
    "AdamW, fused": Case(_update(fused=True)),
    "AdamW, foreach": Case(_update(foreach=True)),
}


def _row(name: str, case: Case) -> Row:
    dense, packed = case.twins()
    with idle_gpu() as driver:
        variants = {"Dense": case.job(dense), "Packed": case.job(packed)}
        timings = compare(variants, rounds=101, turn_seconds=0.01)
        driver.launches = launches = []
        variants["Packed"]()
    return {
        "A linear layer": name,
        **{key: formatted("{:.1f} us", time.median * 1e6 / case.layers) for key, time in timings.items()},
        "Packed relative to dense": ratio(timings["Packed"].over(timings["Dense"])),
        "Triton launches": f"{len(launches) / case.layers:g}",
    }


def measure() -> Iterator[Table]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rows = [_row(name, case) for name, case in CASES.items()]
    torch.set_num_threads(threads)
    yield Table("layer", "Host time on the GPU's route, without a GPU", rows)
