"""Collecting the statistics of each layer's inputs that the solvers need, summed over the calibration data.

For ADMM, a block's layers are pruned in up to four stages, and the statistics are collected again for each
stage. Later layers thus compensate for the errors of earlier ones. An expert is fitted to its own outputs
instead of the dense model's, since the two models route different tokens to it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch

from ...model.stacks import StopForward
from ..layer_inputs import Receiver, Watched, patch_rows, watching_calls, watching_inputs
from ..layouts import Kind, WeightLayout
from .replay import BlockCall
from .working_copy import WorkingCopy

# Four stages suit a transformer block: two for its attention, and two for its MLP.
_MOST_STAGES = 4


class Needs(Enum):
    """The statistics of a layer's inputs that a method needs. `LayerProblem` has the formulas."""

    NOTHING = auto()
    NORMS = auto()
    GRAM = auto()
    GRAM_AND_DRIFT = auto()


@dataclass
class Moments:
    """One weight's statistics, with one entry per group. `reached` marks the groups that received input."""

    gram: torch.Tensor
    drift: torch.Tensor | None
    reached: torch.Tensor


class _Terms(NamedTuple):
    """What one input adds to the sums. It is kept for the next layer, which often has the same input."""

    x: torch.Tensor
    gram: torch.Tensor
    drift: torch.Tensor | None


class MomentCollector:
    """Runs a block on its calibration inputs, and sums the statistics of each layer's inputs.

    Args:
        copy: the block's working copy. Its `pruned` weights may change between one stage and the next.
        layouts: the layouts of the weights to collect statistics for, by name.
        calls: the block's calls in the pruned model.
        dense_calls: the same calls in the dense model.
    """

    def __init__(
        self,
        copy: WorkingCopy,
        layouts: Mapping[str, WeightLayout],
        calls: Sequence[BlockCall],
        dense_calls: Sequence[BlockCall],
    ) -> None:
        self._copy, self._layouts, self._calls, self._dense_calls = copy, layouts, calls, dense_calls
        self._watching: Callable[[Watched, Receiver], AbstractContextManager[None]] = watching_calls
        self._uses = self._first_calls_uses()
        if {name for name, _ in self._uses} != layouts.keys():
            self._watching = watching_inputs
            self._uses = self._first_calls_uses()
        counts = Counter(name for name, _ in self._uses)
        # These layers run once and on all tokens, so a forward pass can stop when it reaches one of them.
        self._regular = {name for name in layouts if counts[name] == 1 and not self._is_routed(name)}

    def stages(self, needs: Needs) -> list[list[str]]:
        """Return the weights' names in stages. Each stage can compensate for the errors of earlier stages."""
        if needs is not Needs.GRAM_AND_DRIFT:
            return [list(self._layouts)]
        stages: list[list[str]] = []
        last_input = None
        for name, address in self._uses:
            if name in self._regular:
                if address != last_input:
                    stages.append([])
                stages[-1].append(name)
                last_input = address
        if others := [name for name in self._layouts if name not in self._regular]:
            stages.append(others)
        merged: dict[int, list[str]] = defaultdict(list)
        for number, names in enumerate(stages):
            merged[number * _MOST_STAGES // len(stages)] += names
        return list(merged.values())

    def collect(self, names: Sequence[str], later: Sequence[str], needs: Needs) -> dict[str, Moments]:
        """Return the statistics of the named weights. `later` names the weights of the remaining stages."""
        moments = {name: self._zeros(name, needs) for name in names}
        ends = self._regular.intersection(later) if self._regular.issuperset(names) else set()
        dense_inputs: dict[str, deque[torch.Tensor]] = defaultdict(deque)
        last: _Terms | None = None

        def remember(name: str, groups: slice, x: torch.Tensor) -> None:
            if name in moments and moments[name].drift is not None:
                dense_inputs[name].append(x.clone())

        def add(name: str, groups: slice, x: torch.Tensor) -> None:
            nonlocal last
            if (sums := moments.get(name)) is None:
                return
            dense_x = dense_inputs[name].popleft() if dense_inputs[name] else None
            layout = self._layouts[name]
            if last is None or last.x is not x or layout.kind is not Kind.LINEAR:
                last = None  # Free the old terms before computing the new ones.
                last = _terms(layout, x, dense_x, sums.gram.dtype, needs)
            sums.gram[groups] += last.gram
            sums.reached[groups] = True
            if sums.drift is not None and last.drift is not None:
                sums.drift[groups] += last.drift
            if layout.kind is not Kind.LINEAR:
                last = None

        for call, dense_call in zip(self._calls, self._dense_calls, strict=True):
            dense_inputs.clear()
            if any(sums.drift is not None for sums in moments.values()):
                self._run(self._copy.dense, dense_call, remember, ends)
            self._run(self._copy.pruned, call, add, ends)
        return moments

    def _is_routed(self, name: str) -> bool:
        """Return whether the weight is an expert's, whose tokens differ in the dense and pruned model."""
        return self._layouts[name].kind is Kind.EXPERTS or ".experts." in f".{name}"

    def _zeros(self, name: str, needs: Needs) -> Moments:
        weight = self._layouts[name].matrices(self._copy.dense[name])
        groups, _, inputs = weight.shape
        gram = weight.new_zeros((groups, inputs) if needs is Needs.NORMS else (groups, inputs, inputs))
        has_drift = needs is Needs.GRAM_AND_DRIFT and not self._is_routed(name)
        reached = torch.zeros(groups, dtype=torch.bool, device="cpu")
        return Moments(gram, torch.zeros_like(gram) if has_drift else None, reached)

    def _first_calls_uses(self) -> list[tuple[str, int]]:
        """Return the weights in the order of their uses in one call, each with the address of its input."""
        uses: list[tuple[str, torch.Tensor]] = []
        self._run(self._copy.pruned, self._calls[0], lambda name, _, x: uses.append((name, x)), ends=set())
        return [(name, x.data_ptr()) for name, x in uses]

    def _run(
        self, weights: Mapping[str, torch.Tensor], call: BlockCall, receive: Receiver, ends: set[str]
    ) -> None:
        """Run one call, up to the first layer that is named in `ends`."""

        def receive_or_end(name: str, groups: slice, x: torch.Tensor) -> None:
            if name in ends:
                raise StopForward
            receive(name, groups, x)

        watched = {name: (weights[name], layout) for name, layout in self._layouts.items()}
        with self._watching(watched, receive_or_end), suppress(StopForward):
            self._copy.run(weights, call)


def _terms(
    layout: WeightLayout, x: torch.Tensor, dense_x: torch.Tensor | None, dtype: torch.dtype, needs: Needs
) -> _Terms:
    rows = patch_rows(layout, x)
    wide = rows.to(dtype)
    gram = wide.square().sum(1) if needs is Needs.NORMS else wide.mT @ wide
    if dense_x is None or dense_x.shape != x.shape:
        return _Terms(x, gram, None)
    # The drift is a small correction that is never factored, so 16 bits suffice for its terms.
    return _Terms(x, gram, patch_rows(layout, dense_x - x).mT @ rows)
