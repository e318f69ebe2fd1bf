"""The time that Python and PyTorch spend on the host for one layer on the GPU's route, against dense.

A GPU runs behind the host, so for small layers this time decides. The tensors are tiny and on the CPU. Triton
takes its real launch path, down to a driver that launches nothing, and the vendor's kernels do run.
"""

import copy
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import nn

import sparsetensor as st

from .idle_driver import idle_gpu
from .table import Row, Table, formatted, ratio
from .timing import Timed, compare

_LAYERS = 16
_WIDTH = 8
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
        x, parameters = torch.zeros(_MANY_TOKENS, _WIDTH, requires_grad=True), list(model.parameters())
        forward = torch.autocast("cpu", enabled=autocast)(model)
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


_FUSED = "Forward without gradients, one token, fused"
JOBS = {
    "Forward and backward": _forward_and_backward(autocast=False),
    "Forward and backward, autocast": _forward_and_backward(autocast=True),
    "Forward without gradients, by scatter and GEMM": _forward(_MANY_TOKENS),
    _FUSED: _forward(1),
    "AdamW, fused": _update(fused=True),
    "AdamW, foreach": _update(foreach=True),
}


def twins(job: str) -> tuple[nn.Sequential, nn.Sequential]:
    """Return the job's tiny linear layers, and a copy of them that is packed at 50%."""
    # A fused product is only chosen for a matrix that fills its tile.
    inputs, outputs = (1024, 2) if job == _FUSED else (_WIDTH, _WIDTH)
    dense = nn.Sequential(*(nn.Linear(inputs, outputs) for _ in range(_LAYERS)))
    masks = {f"{layer}.weight": torch.rand(outputs, inputs) < 0.5 for layer in range(_LAYERS)}
    with st.backend("torch"):
        return dense, st.sparsify(copy.deepcopy(dense), masks)


def _row(name: str, job: Job) -> Row:
    dense, packed = twins(name)
    with idle_gpu() as driver:
        variants = {"Dense": job(dense), "Packed": job(packed)}
        timings = compare(variants, rounds=41)
        driver.launches = []
        variants["Packed"]()
        launches = len(driver.launches) / _LAYERS
    times = {
        key: formatted("{:.1f} us", statistics.median(t.samples) * 1e6 / _LAYERS)
        for key, t in timings.items()
    }
    over_dense = ratio(timings["Packed"].over(timings["Dense"]))
    return {
        "A linear layer": name,
        **times,
        "Packed over dense": over_dense,
        "Triton launches": f"{launches:g}",
    }


def measure() -> Iterator[Table]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rows = [_row(name, job) for name, job in JOBS.items()]
    torch.set_num_threads(threads)
    yield Table("layer", "Host time on the GPU's route, without a GPU", rows)
