"""What RigL keeps of a layer's dense gradient, and the optimizer's state for a weight that it grows."""

from collections.abc import Sequence

import torch

from ..tensor import SparseTensor
from ..tensor.geometry import flatten_in
from ..tensor.packing import pack
from ..tensor.pattern import Pattern
from .selection import top_positions

# State by which torch's optimizers divide a step, with the power of the gradient that it follows.
_DIVISORS = {"exp_avg_sq": 2, "max_exp_avg_sq": 2, "square_avg": 2, "sum": 2, "exp_inf": 1, "step_size": 0}


class Digest:
    """A gradient at the kept positions, and its `room` largest entries at the others, summed over passes."""

    def __init__(self, pattern: Pattern, stride: Sequence[int], room: int) -> None:
        self._pattern, self._stride, self._room = pattern, stride, room
        self._entries: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None

    @torch.no_grad()
    def add(self, grad: torch.Tensor) -> None:
        flat = flatten_in(grad, self._stride)
        if self._entries is not None:
            flat = self.dense(flat).add_(flat)
        pattern = self._pattern = self._pattern.to(flat.device)
        scores = flat.abs().nan_to_num_(0, 0).masked_fill_(pattern.mask(), 0)
        positions = top_positions(scores, self._room)
        self._entries = pattern.gather(flat).nan_to_num_(0, 0, 0), positions, flat[positions]

    def dense(self, like: torch.Tensor) -> torch.Tensor:
        """Flat, in float32 at least, and zero where nothing is known."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        if self._entries is None:
            return torch.zeros(self._pattern.numel, dtype=dtype, device=like.device)
        kept, positions, values = self._entries
        return self._pattern.scatter(kept.to(dtype)).index_copy_(0, positions, values.to(dtype))


def soften_first_steps(
    optimizer: torch.optim.Optimizer, weight: SparseTensor, new: torch.Tensor, strength: torch.Tensor
) -> None:
    """Late in training, Adam has no bias correction left, so from a second moment of zero it would move a new
    weight by up to six times the learning rate. Each gets the survivors' mean in its place.

    Args:
        new: which of the weight's values have just been grown.
        strength: each new one's gradient, as a multiple of the survivors' root mean square.
    """
    state = optimizer.state.get(weight, {})
    for key in _DIVISORS.keys() & state.keys():
        old = state[key]
        if isinstance(old, torch.Tensor) and old.shape == weight.shape:
            # Not always converted yet: host offload keeps it on another device.
            state[key] = pack(old, weight._packed.pattern.to(old.device), weight.stride())
            values = state[key]._packed.kept
            mean = values.sum(dtype=strength.dtype) / max(1, len(values) - len(strength))
            values[new.to(old.device)] = (mean * strength.to(old.device) ** _DIVISORS[key]).to(values.dtype)
