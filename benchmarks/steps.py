"""Whole training steps: time, bytes of state and peak memory."""

from collections.abc import Iterator
from functools import partial

import sparsetensor as st

from .dense_baseline import autocast_is_usable, ways_of
from .memory import peak_megabytes
from .table import Table
from .timing import DEVICE, compare
from .workloads import ROWS, WORKLOADS, Step, gpt, gpt2

SPARSITIES = (0.5, 0.8, 0.9, 0.95, 0.99)
# `prune` does the same work at any sparsity.
PEERS = {"dense": ("dense", 0.0), "prune": ("prune", 0.9)} | {
    f"ours, {s:.0%}": ("ours", s) for s in SPARSITIES
}


def _state_bytes(step: Step) -> float:
    """A parameter. `prune` also keeps a mask and a masked copy of each weight."""
    summary = st.summary(step.model, step.optimizer)
    masks = sum(buffer.nbytes for name, buffer in step.model.named_buffers() if name.endswith("_mask"))
    return (summary.packed_bytes + 2 * masks) / summary.numel


def _rounds(workload: str) -> int:
    """ResNet's peers differ by less than a shared machine's noise."""
    return 21 if workload.startswith("ResNet") else 7


def _fresh_step(workload: str, peer: str, sparsity: float) -> Step:
    return Step(WORKLOADS[workload](), peer, sparsity, in_place=True)


def _under_autocast() -> Table:
    rows = []
    for name, build in WORKLOADS.items():
        workload = build()
        steps = {
            label: Step(workload, *peer, autocast=True) for label, peer in PEERS.items() if label != "prune"
        }
        timings = compare({"dense, float32": Step(workload, "dense")} | steps, _rounds(name))
        ours = {label: timings["dense"].over(t) for label, t in timings.items() if label.startswith("ours")}
        rows.append(
            {"model": name, "dense, float32": timings["dense, float32"], "dense": timings["dense"], **ours}
        )
    return Table("Speed-up of a training step under bfloat16 autocast, over dense under autocast", rows)


def _on_the_dense_route(step: Step) -> None:
    with st.route("dense"):
        step()


def _variants() -> Table:
    """The main tables use the default route, and for GPT-2 a token count that is no multiple of 64."""
    rows = []
    for name, workload, run in [
        ("GPT-29M, dense route", gpt(), _on_the_dense_route),
        (f"GPT-2 blocks, {ROWS * 128} tokens", gpt2(128), Step.__call__),
    ]:
        peers = {"dense": Step(workload, "dense"), "ours": partial(run, Step(workload, "ours"))}
        timings = compare(peers, rounds=9 if run is _on_the_dense_route else 5)
        rows.append({"variant": name, **timings, "speed-up": timings["dense"].over(timings["ours"])})
    return Table("Training step at 90%, variants", rows)


def run() -> Iterator[Table]:
    for name, build in WORKLOADS.items():
        workload = build()
        steps = {label: Step(workload, *peer) for label, peer in PEERS.items()}
        timings = compare(steps, _rounds(name))
        state = {label: _state_bytes(step) for label, step in steps.items()}
        ways = ways_of(steps["dense"].model, training=True)
        del steps, workload
        rows = [
            {
                "peer": f"dense ({ways})" if label == "dense" else label,
                "step": timings[label],
                "speed-up": timings["dense"].over(timings[label]),
                "state, bytes a parameter": state[label],
                "peak memory, MB": peak_megabytes(partial(_fresh_step, name, *peer)),
            }
            for label, peer in PEERS.items()
        ]
        yield Table(f"Training step, {name}", rows)
    yield _variants()
    if autocast_is_usable(DEVICE):
        yield _under_autocast()
