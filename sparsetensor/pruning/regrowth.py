"""RigL's helpers: a compact record of a layer's dense gradient, and optimizer state for regrown weights."""

from pathlib import Path

import torch
import torch.distributed as dist

from ..model.weight import Weight
from ..tensor.geometry import flatten_in
from .selection import top_positions

# The state entries by which torch's optimizers divide a step, each with the power of the gradient it tracks.
# "state2" is the second moment in bitsandbytes.
_DIVISORS = {
    "exp_avg_sq": 2,
    "state2": 2,
    "max_exp_avg_sq": 2,
    "square_avg": 2,
    "sum": 2,
    "exp_inf": 1,
    "step_size": 0,
}


class TruncatedGradient:
    """The part of a layer's dense gradient that RigL needs, summed over backward passes.

    It is the gradient at every kept position, and at the `candidates` pruned positions where the gradient is
    largest. It waits in a file, so that the memory of an update does not grow with the number of layers.

    Under FSDP2, the ranks add up their gradients before they choose the candidates, and each stores an equal
    share of the result. In every mode, the sum of all ranks' `to_dense` is the record of the whole batch.
    """

    def __init__(self, weight: Weight, candidates: int, file: Path) -> None:
        self.weight, self._candidates, self._file = weight, candidates, file
        # The mask under which the file was written. `sparsify` may have changed the weight's mask since.
        self._pattern = weight.own_pattern

    @torch.no_grad()
    def add(self, grad: torch.Tensor) -> None:
        """Add one backward pass's dense gradient, and choose the candidates again from the sum."""
        weight = self.weight
        own = flatten_in(grad, weight.stride) if grad.shape == weight.shape else grad.reshape(-1)
        total = self.to_dense().add_(own)
        for group in weight.gradient_groups:
            dist.all_reduce(total, group=group)
        self._pattern = weight.own_pattern
        pattern = self._pattern.to(total.device)
        kept_values = pattern.gather(total.nan_to_num_(nan=0, posinf=0, neginf=0))[self._own_share].clone()
        # The sum turns into the scores in place, because its signs take less memory than a copy.
        is_negative = total.masked_fill_(pattern.mask(), 0).signbit()
        positions = top_positions(total.abs_(), self._candidates)[self._own_share]
        values = torch.where(is_negative[positions], -total[positions], total[positions])
        torch.save([part.to("cpu", copy=True) for part in (kept_values, positions, values)], self._file)

    def to_dense(self) -> torch.Tensor:
        """Return this rank's record as a flat gradient in at least float32, with zeros in its gaps."""
        device, dtype = self.weight.device, torch.promote_types(self.weight.parameter.dtype, torch.float32)
        pattern = self._pattern.to(device)
        if not self._file.exists():
            return torch.zeros(pattern.numel, dtype=dtype, device=device)
        own_values, positions, values = (
            part.to(device) for part in torch.load(self._file, weights_only=True)
        )
        kept_values = torch.zeros(pattern.slots, dtype=dtype, device=device)
        kept_values[self._own_share] = own_values
        return pattern.scatter(kept_values).index_copy_(0, positions, values.to(dtype))

    @property
    def _own_share(self) -> slice:
        """The entries that this rank stores, of a record that several ranks have computed alike."""
        place, ranks = 0, 1
        for group in self.weight.gradient_groups:
            place, ranks = place * group.size() + group.rank(), ranks * group.size()
        return slice(place, None, ranks)


def initialize_grown_state(
    optimizer: torch.optim.Optimizer, weight: Weight, is_grown: torch.Tensor, relative_gradient: torch.Tensor
) -> None:
    """Give newly grown weights optimizer state that keeps their first steps small.

    Late in training, Adam's bias correction has no effect, so from a second moment of zero it would move a
    new weight by up to six times the learning rate. Each new weight instead gets the mean state of the
    surviving weights, scaled up by its own gradient.

    Args:
        optimizer: its state for `weight` is changed.
        weight: the weight, which has its new mask already, within `state_as_floats`.
        is_grown: a mask over the whole weight's kept values, true at those that have just been grown.
        relative_gradient: each grown weight's gradient, as a multiple of the survivors' root mean square.
    """

    def edit(key: str, values: torch.Tensor) -> None:
        mean = values.sum(dtype=relative_gradient.dtype) / max(1, len(values) - len(relative_gradient))
        scale = relative_gradient.to(values.device) ** _DIVISORS[key]
        values[is_grown.to(values.device)] = (mean * scale).to(values.dtype)

    weight.edit_state(optimizer, _DIVISORS, edit)
