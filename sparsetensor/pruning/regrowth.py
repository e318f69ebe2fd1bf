"""RigL's helpers: a compact record of a layer's dense gradient, and optimizer state for regrown weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..tensor import SparseTensor, raw
from ..tensor.geometry import flatten_in
from ..tensor.pattern import Pattern
from ..tensor.subclass import pack
from .selection import top_positions

# The state entries by which torch's optimizers divide a step, each with the power of the gradient it tracks.
_DIVISORS = {"exp_avg_sq": 2, "max_exp_avg_sq": 2, "square_avg": 2, "sum": 2, "exp_inf": 1, "step_size": 0}


class _Entries(NamedTuple):
    kept_values: torch.Tensor
    candidate_positions: torch.Tensor
    candidate_values: torch.Tensor


class TruncatedGradient:
    """The part of a layer's dense gradient that RigL needs, summed over backward passes.

    It holds the gradient at every kept position, and at the `candidates` pruned positions where it is
    largest. Positions follow the memory order that `stride` gives.
    """

    def __init__(self, pattern: Pattern, stride: Sequence[int], candidates: int) -> None:
        self._pattern, self._stride, self._candidates = pattern, stride, candidates
        self._entries: _Entries | None = None

    @torch.no_grad()
    def add(self, grad: torch.Tensor) -> None:
        """Add one backward pass's dense gradient, and choose the candidates again from the sum."""
        flat = flatten_in(grad, self._stride)
        if self._entries is not None:
            flat = self.to_dense(like=flat).add_(flat)
        pattern = self._pattern = self._pattern.to(flat.device)
        scores = flat.abs().nan_to_num_(nan=0, posinf=0).masked_fill_(pattern.mask(), 0)
        positions = top_positions(scores, self._candidates)
        kept_values = pattern.gather(flat).nan_to_num_(nan=0, posinf=0, neginf=0)
        self._entries = _Entries(kept_values, positions, flat[positions])

    def to_dense(self, like: torch.Tensor) -> torch.Tensor:
        """Return the flat gradient, zero at unstored positions, in `like`'s dtype but at least in float32."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        if self._entries is None:
            return torch.zeros(self._pattern.numel, dtype=dtype, device=like.device)
        kept_values, positions, values = self._entries
        return self._pattern.scatter(kept_values.to(dtype)).index_copy_(0, positions, values.to(dtype))


def initialize_grown_state(
    optimizer: torch.optim.Optimizer,
    weight: SparseTensor,
    is_grown: torch.Tensor,
    relative_gradient: torch.Tensor,
) -> None:
    """Give newly grown weights optimizer state that keeps their first steps small.

    Late in training, Adam's bias correction has no effect, so from a second moment of zero it would move a
    new weight by up to six times the learning rate. Each new weight instead gets the mean state of the
    surviving weights, scaled up by its own gradient.

    Args:
        optimizer: its state for `weight` is changed.
        weight: the parameter, which has its new mask already.
        is_grown: a mask over the weight's packed values, true at those that have just been grown.
        relative_gradient: each grown weight's gradient, as a multiple of the survivors' root mean square.
    """
    state = optimizer.state.get(weight, {})
    for key in _DIVISORS.keys() & state.keys():
        old = state[key]
        if isinstance(old, torch.Tensor) and old.shape == weight.shape:
            # The state may still have the old mask, since host offload keeps it on another device.
            state[key] = pack(old, raw.pattern(weight).to(old.device), weight.stride())
            values = raw.kept(state[key])
            mean = values.sum(dtype=relative_gradient.dtype) / max(1, len(values) - len(relative_gradient))
            scale = relative_gradient.to(old.device) ** _DIVISORS[key]
            values[is_grown.to(old.device)] = (mean * scale).to(values.dtype)
