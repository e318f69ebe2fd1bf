"""Choosing the largest 0.1% of 2^24 values, against `torch.topk`."""

import itertools
from collections.abc import Iterator

import torch

from sparsetensor.distributed.selection import Feedback, by_threshold

from .table import Table
from .timing import DEVICE, compare

LENGTH, K = 2**24, round(2**24 * 0.001)


def _row(name: str, gradients: list[torch.Tensor]) -> dict[str, object]:
    one, generator = torch.ones((), device=DEVICE), torch.Generator(DEVICE).manual_seed(0)
    feedback = Feedback(torch.zeros(LENGTH, device=DEVICE), one, one, one.clone())
    sizes, turns, sent = gradients[0].abs(), itertools.cycle(gradients), []
    peers = {
        "torch.topk alone": lambda: sizes.topk(K, sorted=False),
        "ours, with error feedback": lambda: sent.append(
            by_threshold(next(turns), feedback, K, generator).values
        ),
        "add_": lambda: spare.add_(next(turns)),
    }
    spare = torch.zeros_like(sizes)
    timings = compare(peers, rounds=9, turn=0.1)
    speed_up = timings["torch.topk alone"].over(timings["ours, with error feedback"])
    fewest = min(int(values.count_nonzero()) for values in sent)
    return {"gradient": name, **timings, "speed-up": speed_up, "fewest sent, of k": f"{fewest / K:.1%}"}


def run() -> Iterator[Table]:
    kinds = {"normal": torch.Tensor.normal_, "Cauchy": torch.Tensor.cauchy_}
    rows = [
        _row(name, [fill(torch.empty(LENGTH, device=DEVICE)) for _ in range(3)])
        for name, fill in kinds.items()
    ]
    yield Table("Selecting 0.1% of 2^24 values, fp32", rows)
