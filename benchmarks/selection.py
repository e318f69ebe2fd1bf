"""Choosing the largest 0.1% of 2^24 values, against `torch.topk`."""

import itertools
from collections.abc import Iterator

import torch

from sparsetensor.distributed.selection import Feedback, by_threshold

from .table import Row, Table, formatted
from .timing import DEVICE, compare

LENGTH, K = 2**24, round(2**24 * 0.001)


def _row(name: str, gradients: list[torch.Tensor]) -> Row:
    one, generator = torch.ones((), device=DEVICE), torch.Generator(DEVICE).manual_seed(0)
    feedback = Feedback(torch.zeros(LENGTH, device=DEVICE), one, one)
    magnitudes, turns, sent = gradients[0].abs(), itertools.cycle(gradients), []
    total = torch.zeros_like(magnitudes)
    variants = {
        "`torch.topk` alone": lambda: magnitudes.topk(K, sorted=False),
        "Ours": lambda: sent.append(by_threshold(next(turns), feedback, K, generator).values),
        "One `add_`": lambda: total.add_(next(turns)),
    }
    timings = compare(variants, rounds=9, turn_seconds=0.1)
    speed_up = timings["`torch.topk` alone"].over(timings["Ours"])
    fewest = min(int(values.count_nonzero()) for values in sent)
    return {
        "Gradient": name,
        **timings,
        "Speed-up": speed_up,
        "Fewest sent, of k": formatted("{:.1%}", fewest / K),
    }


def measure() -> Iterator[Table]:
    kinds = {"normal": torch.Tensor.normal_, "Cauchy": torch.Tensor.cauchy_}
    rows = [
        _row(name, [fill(torch.empty(LENGTH, device=DEVICE)) for _ in range(3)])
        for name, fill in kinds.items()
    ]
    yield Table("selection", "Selecting 0.1% of 2^24 values in fp32; ours includes error feedback", rows)
