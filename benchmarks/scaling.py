"""Whether `sparsify` and a step grow linearly, from GPT-29M to models ten times as deep or as large."""

import copy
import time
from collections.abc import Iterator

import sparsetensor as st

from .table import Table
from .timing import Timing, compare
from .workloads import Step, gpt, random_mask

SHAPES = {"GPT-29M": {}, "40 blocks": {"blocks": 40}, "width 2432": {"width": 2432, "heads": 38}}


def run() -> Iterator[Table]:
    steps, packing = {}, {}
    for name, shape in SHAPES.items():
        workload, seconds = gpt(**shape), []
        mask = random_mask(workload.model, 0.9)
        for _ in range(3):
            model = copy.deepcopy(workload.model)
            started = time.perf_counter()
            st.sparsify(model, mask)
            seconds.append(time.perf_counter() - started)
        packing[name] = Timing(seconds)
        steps[name] = Step(workload._replace(model=model), "dense", in_place=True)  # Packed already.
    timings = compare(steps, rounds=3)
    sizes = {name: st.summary(step.model).numel for name, step in steps.items()}
    rows = [
        {
            "model": name,
            "size": sizes[name] / sizes["GPT-29M"],
            "sparsify": packing[name],
            "sparsify, growth": packing[name].over(packing["GPT-29M"]),
            "step": timings[name],
            "step, growth": timings[name].over(timings["GPT-29M"]),
        }
        for name in SHAPES
    ]
    yield Table("Growth with model size, 90% sparse", rows)
