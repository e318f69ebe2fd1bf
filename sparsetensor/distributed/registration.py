"""`register_comm_hook`, which gives DDP a communication hook and packed buckets."""

import warnings
import weakref
from typing import TypeVar, overload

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
# The state of each model that `register_comm_hook` has been given, so that a trainer's callback can find it.
hook_states: weakref.WeakKeyDictionary[nn.Module, PackedState | TopKState] = weakref.WeakKeyDictionary()


@overload
def register_comm_hook(model: nn.Module, state: None = None) -> PackedState: ...
@overload
def register_comm_hook(model: nn.Module, state: State) -> State: ...
def register_comm_hook(
    model: nn.Module, state: PackedState | TopKState | None = None
) -> PackedState | TopKState:
    """Make DDP hold and send only kept values. Call it on every rank.

    Args:
        model: a DistributedDataParallel, or a model that a trainer will wrap in one later. In the second
            case, the hook is registered during the first forward pass under DDP. If the model is never
            wrapped, as in a single process, nothing happens.
        state: a PackedState, which is the default, or a TopKState. Its type selects the hook. Its
            `process_group` is set to DDP's group.

    Returns:
        The state, which counts the bytes that are sent.

    Raises:
        MaskError: on every rank, if the ranks' masks differ.
        RuntimeError: if DDP has a communication hook already, or the model is sharded.

    Example:
        >>> ddp = nn.parallel.DistributedDataParallel(st.sparsify(model, mask))  # doctest: +SKIP
        >>> traffic = st.distributed.register_comm_hook(ddp)  # doctest: +SKIP
        >>> ddp(inputs).sum().backward()  # doctest: +SKIP
        >>> print(traffic.bytes_sent / traffic.bytes_dense)  # doctest: +SKIP
    """
    check_model(model)
    state = PackedState() if state is None else state
    if not isinstance(state, PackedState | TopKState):
        raise TypeError(f"state must be a PackedState or a TopKState, not {state!r}")
    ddp = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)
    if ddp is None:
        sharded.refuse_if_sharded(model, "it sends only kept values already, and takes no hook")
        model.register_forward_pre_hook(_WhenWrapped(state))
    else:
        _register(ddp, state)
    hook_states[model if ddp is None else ddp.module] = state
    return state


def _register(ddp: DistributedDataParallel, state: PackedState | TopKState) -> None:
    """Register the state's hook. Pack the buckets too if this DDP allows it, and otherwise warn."""
    if ddp_private.has_comm_hook(ddp):
        raise RuntimeError(
            "this DistributedDataParallel already has a communication hook, and takes only one"
        )
    state.process_group = ddp.process_group
    hook: packed_buckets.Hook = topk_hook if isinstance(state, TopKState) else packed_allreduce_hook
    if (reason := ddp_private.why_buckets_stay_dense(ddp)) is None:
        packed_buckets.install(ddp, state, hook)
        return
    if any(isinstance(parameter, SparseTensor) for parameter in ddp.parameters()):
        message = f"DDP's buckets stay dense, though only kept values are sent: {reason}"
        warnings.warn(message, SparsityWarning, stacklevel=3)
    ddp.register_comm_hook(state, hook)


class _WhenWrapped:
    """A forward pre-hook that registers the state with each DDP wrapper under which the model runs.

    In a copy of the model, such as an EMA model, the hook does nothing.
    """

    def __init__(self, state: PackedState | TopKState | None = None) -> None:
        self._state = state
        self._registered_with: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    def __reduce__(self) -> tuple[type["_WhenWrapped"], tuple[()]]:
        return _WhenWrapped, ()

    @ddp_private.outside_compiled_code
    def __call__(self, model: nn.Module, inputs: object) -> None:
        ddp = ddp_private.running_ddp()
        # Register only in training, because registering is a collective and one rank may evaluate alone.
        if self._state is None or ddp is None or ddp in self._registered_with or not torch.is_grad_enabled():
            return
        if any(module is model for module in ddp.modules()):
            _register(ddp, self._state)
            self._registered_with.add(ddp)
            ddp_private.repeat_forward_preparation(ddp)
