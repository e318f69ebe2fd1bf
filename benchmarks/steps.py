"""Whole training steps: time, bytes of state and peak memory."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import sparsetensor as st

from .dense_baseline import autocast_is_usable, products_taken
from .memory import peak_megabytes
from .table import Row, Table, ratio
from .timing import DEVICE, Timing, compare
from .workloads import SEQUENCES, WORKLOADS, Step, Weights, gpt, gpt2


class Variant(NamedTuple):
    """How a model holds its weights, and the fraction of them that is pruned."""

    weights: Weights
    sparsity: float


PACKED = {f"{sparsity:.0%}": Variant(Weights.PACKED, sparsity) for sparsity in (0.5, 0.8, 0.9, 0.95, 0.99)}
# By the headings of their columns. `prune` does the same work at any sparsity.
VARIANTS = {"Dense": Variant(Weights.DENSE, 0.0), "`prune`": Variant(Weights.MASKED, 0.9), **PACKED}


def _state_bytes_a_parameter(step: Step) -> float:
    """Count what `summary` does, and the mask and masked copy that `prune` keeps of each weight."""
    summary = st.summary(step.model, step.optimizer)
    masks = sum(buffer.nbytes for name, buffer in step.model.named_buffers() if name.endswith("_mask"))
    return (summary.packed_bytes + 2 * masks) / summary.numel


def _rounds(workload: str) -> int:
    """Give ResNet more rounds, since its variants differ by less than a shared machine's noise."""
    return 21 if workload.startswith("ResNet") else 7


def _new_step(workload: str, variant: Variant) -> Step:
    return Step(WORKLOADS[workload](), *variant, in_place=True)


def _speed_ups(dense: Timing, timings: dict[str, Timing]) -> Row:
    return {name: ratio(dense.over(timing)) for name, timing in timings.items() if timing is not dense}


def _under_autocast() -> Table:
    rows: list[Row] = []
    for name, build in WORKLOADS.items():
        workload = build()
        steps = {column: Step(workload, *VARIANTS[column], autocast=True) for column in ("Dense", *PACKED)}
        timings = compare({"float32": Step(workload, Weights.DENSE)} | steps, rounds=_rounds(name))
        float32, dense = timings.pop("float32"), timings["Dense"]
        rows.append(
            {"Model": name, "Dense, fp32": float32, "Dense, autocast": dense, **_speed_ups(dense, timings)}
        )
    return Table(
        "autocast", "Speed-up of a training step under bfloat16 autocast, over dense under autocast", rows
    )


def _on_the_dense_route(step: Step) -> None:
    with st.route("dense"):
        step()


def _other_cases() -> Table:
    """Time what the main tables leave out: the dense route, and GPT-2 on a multiple of 64 tokens."""
    rows: list[Row] = []
    for name, workload, run, rounds in [
        ("GPT-29M, forced onto the dense route", gpt(), _on_the_dense_route, 9),
        (f"GPT-2 blocks, {SEQUENCES} x 128 tokens", gpt2(length=128), Step.__call__, 5),
    ]:
        steps = {"Dense": Step(workload, Weights.DENSE), "Ours": partial(run, Step(workload, Weights.PACKED))}
        timings = compare(steps, rounds=rounds)
        rows.append({"At 90%": name, **timings, "Speed-up": ratio(timings["Dense"].over(timings["Ours"]))})
    return Table("other-cases", "Training step at 90%, other cases", rows)


def measure() -> Iterator[Table]:
    times = Table("times", "Training step")
    speed_ups = Table("speed-ups", "Training step: speed-up over dense")
    state = Table("state", "Training step: bytes of state per parameter")
    peaks = Table("peaks", "Training step: peak memory")
    for name, build in WORKLOADS.items():
        workload = build()
        steps = {column: Step(workload, *variant) for column, variant in VARIANTS.items()}
        timings = compare(steps, rounds=_rounds(name))
        dense, products = timings["Dense"], products_taken(steps["Dense"].model, training=True)
        times.rows.append({"Model": name, **timings, "Dense products": products})
        speed_ups.rows.append({"Model": name, "Dense step": dense, **_speed_ups(dense, timings)})
        sizes = {column: _state_bytes_a_parameter(step) for column, step in steps.items()}
        state.rows.append({"Bytes of state per parameter": name, **sizes})
        del steps, workload
        megabytes = {
            column: peak_megabytes(partial(_new_step, name, one)) for column, one in VARIANTS.items()
        }
        peaks.rows.append({"Peak MB": name, **megabytes})
    yield from (times, speed_ups, state, peaks)
    yield _other_cases()
    if autocast_is_usable(DEVICE):
        yield _under_autocast()
