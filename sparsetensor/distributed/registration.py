"""`register_comm_hook`: a hook and packed buckets for a DDP model, now or once a trainer has built one."""

import warnings
import weakref
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..compat import ddp_private
from ..errors import SparsityWarning
from ..model import sharded
from ..model.swapping import check_model
from ..tensor import SparseTensor
from . import packed_buckets
from .packed_hook import PackedState, packed_allreduce_hook
from .topk_hook import TopKState, topk_hook

State = TypeVar("State", PackedState, TopKState)


@overload
def register_comm_hook(model: nn.Module, state: None = None) -> PackedState: ...
@overload
def register_comm_hook(model: nn.Module, state: State) -> State: ...
def register_comm_hook(
    model: nn.Module, state: PackedState | TopKState | None = None
) -> PackedState | TopKState:
    """Make DDP hold and send only kept values. Call it on every rank. Returns the state, which counts bytes.

    Args:
        model: a DistributedDataParallel, or a model that a trainer will wrap in one. Then it takes effect in
            the first forward pass under that wrapper, and in one process it does nothing.
        state: a PackedState, by default, or a TopKState. It gets DDP's process group.

    Raises:
        MaskError: on every rank, if the ranks' masks differ.
    """
    check_model(model)
    state = PackedState() if state is None else state
    if not isinstance(state, PackedState | TopKState):
        raise TypeError(f"state must be a PackedState or a TopKState, not {state!r}")
    ddp = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)
    if ddp is None:
        sharded.refuse(model, "it sends only kept values already, and takes no hook")
        model.register_forward_pre_hook(_WhenWrapped(state))
    else:
        _register(ddp, state)
    return state


def _register(ddp: DistributedDataParallel, state: PackedState | TopKState) -> None:
    if ddp_private.has_comm_hook(ddp):
        raise RuntimeError(
            "this DistributedDataParallel already has a communication hook, and takes only one"
        )
    state.process_group = ddp.process_group
    hook: Any = topk_hook if isinstance(state, TopKState) else packed_allreduce_hook
    if (obstacle := ddp_private.obstacle(ddp)) is None:
        packed_buckets.install(ddp, state, hook)
        return
    if any(isinstance(parameter, SparseTensor) for parameter in ddp.parameters()):
        message = f"DDP's buckets stay dense, though only kept values are sent: {obstacle}"
        warnings.warn(message, SparsityWarning, stacklevel=3)
    ddp.register_comm_hook(state, hook)


class _WhenWrapped:
    """A forward pre-hook. A copy of the model, such as an EMA, gets one that does nothing."""

    def __init__(self, state: PackedState | TopKState | None = None) -> None:
        self._state = state
        self._served: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return _WhenWrapped, ()

    @ddp_private.outside_compiled_code
    def __call__(self, model: nn.Module, inputs: Any) -> None:
        ddp = ddp_private.running_ddp()
        # Only in training: this is a collective, and one rank may evaluate alone.
        if self._state is None or ddp is None or ddp in self._served or not torch.is_grad_enabled():
            return
        if any(module is model for module in ddp.modules()):
            _register(ddp, self._state)
            self._served.add(ddp)
            if ddp.require_backward_grad_sync:  # DDP has just said this to the reducer that is gone.
                ddp.reducer.prepare_for_forward()
