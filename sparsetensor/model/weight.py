"""`Weight`, the interface through which the mask of a whole or a sharded parameter changes."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ..tensor import SparseTensor, raw
from ..tensor.geometry import compact_strides
from ..tensor.guards.resuming import convert_state
from ..tensor.parameter import observe_gradient
from ..tensor.pattern import Pattern
from ..tensor.subclass import pack, repack
from . import quantized_state
from .flat_state import State
from .swapping import make_packed, make_plain

Observer = Callable[[torch.Tensor], None]
# Changes one of an optimizer's state tensors in place. It gets the state's key and its kept values.
StateEdit = Callable[[str, torch.Tensor], None]


class Weight:
    """A parameter that this rank holds whole. `sharded_weights.py` has the subclasses for shards.

    A pruner gathers one weight at a time, chooses its mask as one process would, and passes that mask to
    `change_mask`. For a sharded weight, each method that involves the whole tensor is a collective.

    Attributes:
        name: the parameter's name on this rank.
        parameter: the tensor that the optimizer holds.
        groups: the process groups over whose ranks the entries are divided.
    """

    groups: Sequence["dist.ProcessGroup"] = ()

    def __init__(self, name: str, parameter: torch.Tensor) -> None:
        self.name, self.parameter = name, parameter

    @property
    def shape(self) -> torch.Size:
        """The dense shape of the whole weight."""
        return self.parameter.shape

    @property
    def stride(self) -> tuple[int, ...]:
        """The strides of the whole weight, which give the order of the positions in its pattern."""
        return compact_strides(self.parameter)

    @property
    def device(self) -> torch.device:
        """The device of the whole weight."""
        return self.parameter.device

    @property
    def is_packed(self) -> bool:
        return isinstance(self.parameter, SparseTensor)

    def stand_in(self) -> torch.Tensor:
        """Return the parameter if this rank holds it whole, and otherwise a tensor with its whole shape."""
        return self.parameter

    def gathered(self) -> torch.Tensor:
        """Return the whole weight, packed if the parameter is. The caller must not modify it."""
        return self.parameter

    def own_values(self) -> torch.Tensor:
        """Return the kept values that this rank holds. Across `groups`, each value occurs once."""
        return kept_values(self.parameter)

    def divide(self, whole: torch.Tensor) -> torch.Tensor:
        """Return any plain tensor with its rows divided over `groups`, as a DTensor if there are any."""
        return whole

    def check_can_change(self, optimizers: Sequence[Optimizer]) -> None:
        """Raise if `change_mask` would fail."""
        for state in self._states(optimizers):
            quantized_state.check_can_follow(self.name, self.parameter, state)

    def state_as_floats(self, optimizers: Sequence[Optimizer]) -> AbstractContextManager[None]:
        """Return a context in which quantized optimizer state is ordinary, and so can be converted."""
        return quantized_state.as_floats(self.parameter, self._states(optimizers))

    def _states(self, optimizers: Sequence[Optimizer]) -> list[State]:
        return [state for optimizer in optimizers if (state := optimizer.state.get(self.parameter))]

    def change_mask(self, pattern: Pattern, stride: Sequence[int], optimizers: Sequence[Optimizer]) -> None:
        """Pack the parameter, its gradient and its optimizer state with a new mask for the whole weight.

        Entries that both masks keep retain their values and their state. Newly kept entries start at zero.
        """
        if not (isinstance(self.parameter, SparseTensor) and raw.pattern(self.parameter) is pattern):
            convert = partial(repack, pattern=pattern, stride=stride)
            with self.state_as_floats(optimizers):
                make_packed(self.name, self.parameter, convert(self.parameter))
                for optimizer in optimizers:
                    convert_state(optimizer, self.parameter, convert)

    def assign(self, whole: torch.Tensor) -> None:
        """Give a parameter on the meta device the values of a whole, plain tensor, which it may keep."""
        make_plain(self.parameter, whole)

    def edit_state(self, optimizer: Optimizer, keys: Collection[str], edit: StateEdit) -> None:
        """Call `edit` on the whole of each state tensor that has one of these keys, for a packed weight."""
        assert isinstance(self.parameter, SparseTensor)
        state = optimizer.state.get(self.parameter, {})
        for key, old in state.items():
            if (
                key in keys
                and isinstance(old, torch.Tensor)
                and old.is_floating_point()
                and old.shape == self.shape
            ):
                # The state may still have an old mask, since host offload keeps it on another device.
                state[key] = pack(old, raw.pattern(self.parameter).to(old.device), self.stride)
                edit(key, raw.kept(state[key]))

    # RigL uses the members below to see the dense gradient of a packed weight.

    @property
    def own_pattern(self) -> Pattern:
        """The mask of the tensor that this rank multiplies by, which is a shard under tensor parallelism."""
        assert isinstance(self.parameter, SparseTensor)
        return raw.pattern(self.parameter)

    @property
    def gradient_groups(self) -> Sequence["dist.ProcessGroup"]:
        """The groups whose ranks are sure to compute this weight's gradient in the same backward pass."""
        return ()

    def observe_gradient(self, observer: Observer | None) -> None:
        """Call `observer` with each dense gradient of the tensor that `own_pattern` masks. None stops it."""
        if isinstance(self.parameter, SparseTensor):  # `densify` may have made it plain meanwhile.
            observe_gradient(self.parameter, observer)

    def pad_to_whole(self, own: torch.Tensor) -> torch.Tensor:
        """Take a value for each position of `own_pattern`, and return one for each of the whole weight's."""
        return own


def kept_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a packed tensor's kept values in memory order, or all values of a plain one, row by row."""
    return raw.kept(tensor) if isinstance(tensor, SparseTensor) else tensor.detach().reshape(-1)


def stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """Return a parameter of this shape, dtype and device that takes no memory."""
    return torch.nn.Parameter(torch.zeros((), dtype=dtype, device=device).expand(shape), requires_grad=False)
