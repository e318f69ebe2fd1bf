"""DDP's own reducer, over a stand-in for each packed parameter that is only as long as its values.

A stand-in is in no graph and has no memory. During a backward pass its `.grad` is the values of the
parameter's gradient, so the reducer reads and writes those, and no bucket or pass is dense.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..compat import ddp_private
from ..compat.torch_private import in_backward, never_compiled, no_torch_function
from ..tensor import SparseTensor
from ..tensor.parameter import gradient_layout, gradient_over, repack_gradient
from .hook_state import HookState

Hook = Callable[[Any, dist.GradBucket], torch.futures.Future[torch.Tensor]]


def install(ddp: DistributedDataParallel, state: HookState, hook: Hook) -> None:
    """A collective. Call it again after masks have changed."""
    old = ddp.reducer if isinstance(ddp.reducer, PackedReducer) else None
    parameters = ddp_private.reduced_parameters(ddp)
    stand_ins = [_stand_in(parameter) for parameter in parameters]
    state._serve(parameters, stand_ins)
    # Held across the change, so that they stay on the streams where DDP made them.
    with torch.enable_grad():
        accumulators = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
    dense_size = max(1, sum(parameter.numel() for parameter in parameters))
    ddp_private.scale_default_bucket_size(ddp, sum(stand_in.numel() for stand_in in stand_ins) / dense_size)
    new = PackedReducer(ddp_private.replace_reducer(ddp, stand_ins), parameters, stand_ins, accumulators)
    new.state, new.hook = state, hook
    ddp.register_comm_hook(state, _finishing(weakref.ref(new), hook))
    ddp.reducer = new  # type: ignore[assignment]
    if old is None:
        ddp.register_forward_pre_hook(_follow_masks)
    else:
        old.detach()
        for index in sorted(old.used_unsynced) if ddp.find_unused_parameters and not ddp.static_graph else ():
            new.note_unsynced_use(index)


def _stand_in(parameter: torch.Tensor) -> torch.Tensor:
    if not isinstance(parameter, SparseTensor):
        return parameter
    slots = gradient_layout(parameter)[0].slots
    return torch.zeros((), dtype=parameter.dtype, device=parameter.device).expand(slots).requires_grad_()


@ddp_private.outside_compiled_code
def _follow_masks(ddp: Any, inputs: Any) -> None:
    reducer = ddp.reducer
    # Only in training, since one rank may evaluate alone. A copy of the wrapper has a stock reducer.
    if isinstance(reducer, PackedReducer) and torch.is_grad_enabled() and reducer.masks_have_changed():
        install(ddp, reducer.state, reducer.hook)


def _finishing(owner: "weakref.ref[PackedReducer]", hook: Hook) -> Hook:
    @never_compiled
    def packed_buckets_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        reducer = owner()
        if reducer is not None and bucket.is_last() and in_backward():  # A rank that has joined is not.
            ddp_private.after_reduction(reducer.finish)
        return hook(state, bucket)

    return packed_buckets_hook


@never_compiled
def _call(method: "weakref.WeakMethod[Any]", index: int, *gradients: Any) -> None:
    """Autograd's nodes must not keep the reducer alive: the garbage collector cannot see through them."""
    if (bound := method()) is not None:
        with no_torch_function():
            bound(index)


class PackedReducer:
    """Stands in `ddp.reducer`, and passes on to the real one whatever it does not define."""

    state: HookState
    hook: Hook

    def __init__(
        self,
        reducer: Any,
        parameters: Sequence[torch.Tensor],
        stand_ins: Sequence[torch.Tensor],
        accumulators: Sequence[Any],
    ) -> None:
        self._reducer, self._stand_ins, self._accumulators = reducer, stand_ins, accumulators
        self._packed = {i: p for i, p in enumerate(parameters) if isinstance(p, SparseTensor)}
        self._patterns = {index: parameter._packed.pattern for index, parameter in self._packed.items()}
        # Whether the coming backward pass will be reduced, and whether it has begun.
        self._syncing = self._begun = False
        self.used_unsynced: set[int] = set()
        self._handles = []
        for index, node in enumerate(accumulators):
            self._handles.append(
                node.register_prehook(partial(_call, weakref.WeakMethod(self._begin), index))
            )
            if index in self._packed:
                self._handles.append(
                    node.register_hook(partial(_call, weakref.WeakMethod(self._ready), index))
                )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    def masks_have_changed(self) -> bool:
        return any(self._packed[i]._packed.pattern is not pattern for i, pattern in self._patterns.items())

    def prepare_for_backward(self, outputs: list[torch.Tensor]) -> None:
        """With `find_unused_parameters` the reducer searches the outputs' graph: used stand-ins join it."""
        if outputs:
            reached = _nodes_under(outputs)
            used = (self._stand_ins[i] for i in self._packed if self._accumulators[i] in reached)
            outputs = [*outputs, *(stand_in.view_as(stand_in) for stand_in in used)]
        self._syncing, self._begun = True, False
        self._reducer.prepare_for_backward(outputs)

    def _begin(self, index: int) -> None:
        """The reducer takes unused parameters' gradients, as `no_sync` left them, along with its first."""
        if self._syncing and not self._begun:
            if self.masks_have_changed():
                raise RuntimeError(
                    "a mask changed between the forward and the backward pass: change it before"
                )
            self._begun = True
            for packed in self._packed:
                self._lend_gradient(packed)
        elif not self._syncing:
            self.used_unsynced.add(index)

    def _ready(self, index: int) -> None:
        if self._syncing:
            self._lend_gradient(index)
            ddp_private.gradient_is_ready(self._reducer, index)
        elif self._packed[index].grad is not None:
            self.note_unsynced_use(index)

    def note_unsynced_use(self, index: int) -> None:
        """Outside a reduction, the reducer only looks whether there is a gradient."""
        self.used_unsynced.add(index)
        stand_in = self._stand_ins[index]
        if index in self._packed:
            stand_in.grad = stand_in.detach()
        ddp_private.gradient_is_ready(self._reducer, index)
        if index in self._packed:
            stand_in.grad = None

    def _lend_gradient(self, index: int) -> None:
        parameter = self._packed[index]
        repack_gradient(parameter)
        grad: Any = parameter.grad
        self._stand_ins[index].grad = None if grad is None else grad._packed.values

    def finish(self) -> None:
        """The reducer has written into the gradients, or made new ones: views of buckets, or first ones."""
        with no_torch_function():
            for index, parameter in self._packed.items():
                values, self._stand_ins[index].grad = self._stand_ins[index].grad, None
                grad: Any = parameter.grad
                if values is None:
                    continue
                if grad is None:
                    parameter.grad = gradient_over(parameter, values)
                else:
                    grad._packed.values = values
        self._syncing = False
        self.used_unsynced.clear()


def _nodes_under(outputs: Sequence[torch.Tensor]) -> set[Any]:
    waiting = [output.grad_fn for output in outputs if output.grad_fn is not None]
    reached = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in reached:
                reached.add(node)
                waiting.append(node)
    return reached
