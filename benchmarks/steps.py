"""Whole training steps: time, bytes of state and peak memory."""

from collections.abc import Iterator

import sparsetensor as st

from .memory import peak_megabytes
from .table import Table
from .timing import compare
from .workloads import WORKLOADS, Step

PEERS = {"dense": ("dense", 0.0), "torch.nn.utils.prune": ("prune", 0.9), "ours, 90%": ("ours", 0.9)}


def _state_bytes(step: Step) -> float:
    """A parameter. `prune` also keeps a mask and a masked copy of each weight."""
    summary = st.summary(step.model, step.optimizer)
    masks = sum(buffer.nbytes for name, buffer in step.model.named_buffers() if name.endswith("_mask"))
    return (summary.packed_bytes + 2 * masks) / summary.numel


def run() -> Iterator[Table]:
    for name, build in WORKLOADS.items():
        workload = build()
        steps = {label: Step(workload, *peer) for label, peer in PEERS.items()}
        timings = compare(steps, rounds=15)
        state = {label: _state_bytes(step) for label, step in steps.items()}
        del steps, workload
        rows = [
            {
                "peer": label,
                "step": timings[label],
                "speed-up": timings["dense"].over(timings[label]),
                "state, bytes a parameter": state[label],
                **peak_megabytes(name, *peer),
            }
            for label, peer in PEERS.items()
        ]
        yield Table(f"Training step, {name}", rows)
