"""Packed buckets: making DDP's gradient buckets only as large as the kept values.

DDP sizes its buckets by `numel()`, which is a packed parameter's dense size. So `install` gives DDP a new
reducer, in which each packed parameter is replaced by a `BucketProxy`: a plain tensor that is as long as the
values, and has no memory. No bucket is then dense, and neither is any pass over a bucket.

During backward, a hook on the parameter's gradient accumulator makes the gradient's values the proxy's
`.grad`, and tells the reducer that this gradient is ready. The reducer copies the values into its bucket, and
later copies the average back. `PackedReducer` wraps the real reducer, and holds these hooks.

A new mask changes a proxy's length, so the next forward pass installs a new reducer.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from ..compat import ddp_private
from ..compat.torch_private import in_backward, never_compiled, no_torch_function
from ..tensor import SparseTensor, raw
from ..tensor.parameter import gradient_from_values, gradient_layout, repack_gradient
from ..tensor.pattern import Pattern
from .hook_state import HookState

# A communication hook. Its first argument is an instance of the matching subclass of `HookState`.
Hook = Callable[[Any, dist.GradBucket], torch.futures.Future[torch.Tensor]]
_WeakCallback = weakref.WeakMethod[Callable[[int], None]]


@dataclass(frozen=True, eq=False)
class BucketProxy:
    """What DDP's reducer is given in place of one packed parameter.

    Attributes:
        parameter: the packed parameter.
        pattern: its pattern when the proxy was made. A new mask needs a new proxy.
        tensor: a plain tensor that is as long as the values, has no memory and is in no autograd graph.
            During a backward pass, its `.grad` holds the values of the parameter's gradient, which the
            reducer reads and writes.
    """

    parameter: SparseTensor
    pattern: Pattern
    tensor: torch.Tensor

    @classmethod
    def of(cls, parameter: SparseTensor) -> Self:
        """Make the proxy for a parameter under its present mask."""
        gradient_pattern, _ = gradient_layout(parameter)
        zero = torch.zeros((), dtype=parameter.dtype, device=parameter.device)
        return cls(parameter, raw.pattern(parameter), zero.expand(gradient_pattern.slots).requires_grad_())

    def share_gradient(self) -> None:
        """Make the values of the parameter's gradient the proxy's gradient, without a copy."""
        repack_gradient(self.parameter)
        grad = self.parameter.grad
        self.tensor.grad = raw.values(grad) if isinstance(grad, SparseTensor) else None


def install(ddp: DistributedDataParallel, state: HookState, hook: Hook) -> None:
    """Give DDP packed buckets and the hook. This is a collective, and runs again after masks have changed."""
    old = ddp.reducer if isinstance(ddp.reducer, PackedReducer) else None
    parameters = ddp_private.reduced_parameters(ddp)
    proxies = {i: BucketProxy.of(p) for i, p in enumerate(parameters) if isinstance(p, SparseTensor)}
    reduced = [proxies[i].tensor if i in proxies else parameter for i, parameter in enumerate(parameters)]
    state._use_packed_buckets(parameters, reduced)
    # Keep the gradient accumulators alive while the reducer is replaced, so that they stay on the CUDA
    # streams on which DDP created them.
    with torch.enable_grad():
        accumulators = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
    dense_size = max(1, sum(parameter.numel() for parameter in parameters))
    ddp_private.scale_default_bucket_size(ddp, sum(tensor.numel() for tensor in reduced) / dense_size)
    new = PackedReducer(ddp_private.replace_reducer(ddp, reduced), proxies, accumulators, state, hook)
    ddp.register_comm_hook(state, _finishing_hook(weakref.ref(new), hook))
    ddp_private.list_comm_hook(ddp, hook, state)
    ddp.reducer = new  # type: ignore[assignment]
    if old is None:
        ddp.register_forward_pre_hook(_follow_masks)
    else:
        old.remove_hooks()
        for index in sorted(old.used_unsynced) if ddp.find_unused_parameters and not ddp.static_graph else ():
            new.record_unsynced_use(index)


@ddp_private.outside_compiled_code
def _follow_masks(ddp: DistributedDataParallel, inputs: object) -> None:
    """Install a new reducer before a forward pass, if a mask has changed."""
    reducer = ddp.reducer
    # Reinstall only in training, because installing is a collective and one rank may evaluate alone. A copy
    # of the DDP wrapper has a stock reducer.
    if isinstance(reducer, PackedReducer) and torch.is_grad_enabled() and reducer.masks_have_changed():
        install(ddp, reducer.state, reducer.hook)


def _finishing_hook(owner: "weakref.ref[PackedReducer]", hook: Hook) -> Hook:
    """Return a hook that runs `hook`, and on the last bucket also schedules the reducer's `finish`."""

    @never_compiled
    def packed_buckets_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        reducer = owner()
        # Under `ddp.join()`, a rank that has run out of batches calls the hook outside any backward pass.
        if reducer is not None and bucket.is_last() and in_backward():
            ddp_private.after_reduction(reducer.finish)
        return hook(state, bucket)

    return packed_buckets_hook


@never_compiled
def _call_if_alive(method: _WeakCallback, index: int, *grads: object) -> None:
    """Call a reducer's method from a hook on an autograd node, unless the reducer has been freed.

    The node must not keep the reducer alive, because the garbage collector cannot find cycles that pass
    through a node.
    """
    if (bound := method()) is not None:
        with no_torch_function():
            bound(index)


class PackedReducer:
    """Replaces `ddp.reducer`, and moves gradients between packed parameters and their proxies.

    Attributes that this class does not define are forwarded to the real reducer. An `index` is a position in
    DDP's list of parameters.

    Attributes:
        state, hook: the registered state and hook, which are reused for the next reducer when a mask changes.
        used_unsynced: the indices of the parameters that got a gradient under `no_sync` since the last
            reduction.
    """

    def __init__(
        self,
        reducer: dist.Reducer,
        proxies: Mapping[int, BucketProxy],
        accumulators: Sequence[Node],
        state: HookState,
        hook: Hook,
    ) -> None:
        self._reducer, self._proxies, self._accumulators = reducer, proxies, accumulators
        self.state, self.hook = state, hook
        # Whether the coming backward pass will be reduced, and whether it has begun.
        self._syncing = self._begun = False
        self.used_unsynced: set[int] = set()
        self._handles = []
        before: _WeakCallback = weakref.WeakMethod(self._before_accumulation)
        after: _WeakCallback = weakref.WeakMethod(self._after_accumulation)
        for index, node in enumerate(accumulators):
            self._handles.append(node.register_prehook(partial(_call_if_alive, before, index)))
            if index in proxies:
                self._handles.append(node.register_hook(partial(_call_if_alive, after, index)))

    def __getattr__(self, name: str) -> object:
        return getattr(self._reducer, name)

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def masks_have_changed(self) -> bool:
        return any(raw.pattern(proxy.parameter) is not proxy.pattern for proxy in self._proxies.values())

    def prepare_for_backward(self, outputs: list[torch.Tensor]) -> None:
        """Prepare for a backward pass that is reduced. DDP calls this at the end of its forward pass.

        With `find_unused_parameters`, the real reducer searches the graph of `outputs` for its tensors.
        Proxies are in no graph, so the proxy of each parameter that the graph uses is added to the outputs.
        """
        if outputs:
            reached = _graph_nodes(outputs)
            used = (proxy.tensor for i, proxy in self._proxies.items() if self._accumulators[i] in reached)
            outputs = [*outputs, *(tensor.view_as(tensor) for tensor in used)]
        self._syncing, self._begun = True, False
        self._reducer.prepare_for_backward(outputs)

    def _before_accumulation(self, index: int) -> None:
        """Share all packed gradients with their proxies when a reduced pass produces its first gradient.

        At that moment the real reducer also reads the gradients of unused parameters, which may hold values
        that were accumulated under `no_sync`.
        """
        if self._syncing and not self._begun:
            if self.masks_have_changed():
                raise RuntimeError(
                    "a mask changed between the forward and the backward pass: change masks only "
                    "before the forward pass"
                )
            self._begun = True
            for proxy in self._proxies.values():
                proxy.share_gradient()
        elif not self._syncing:
            self.used_unsynced.add(index)

    def _after_accumulation(self, index: int) -> None:
        """Hand a packed parameter's finished gradient to the real reducer."""
        if self._syncing:
            self._proxies[index].share_gradient()
            ddp_private.mark_gradient_ready(self._reducer, index)
        elif self._proxies[index].parameter.grad is not None:
            self.record_unsynced_use(index)

    def record_unsynced_use(self, index: int) -> None:
        """Tell the real reducer that a parameter was used under `no_sync`.

        Outside a reduction, the reducer only checks that a gradient exists. So a proxy gets a placeholder
        gradient during the call.
        """
        self.used_unsynced.add(index)
        proxy = self._proxies.get(index)
        if proxy is not None:
            proxy.tensor.grad = proxy.tensor.detach()
        ddp_private.mark_gradient_ready(self._reducer, index)
        if proxy is not None:
            proxy.tensor.grad = None

    def finish(self) -> None:
        """Move the averaged values from the proxies to the parameters' gradients.

        The real reducer usually writes them in place. But it creates new tensors under
        `gradient_as_bucket_view`, and for a parameter that had no gradient on this rank.
        """
        with no_torch_function():
            for proxy in self._proxies.values():
                values, proxy.tensor.grad = proxy.tensor.grad, None
                if values is None:
                    continue
                if isinstance(grad := proxy.parameter.grad, SparseTensor):
                    raw.replace_values(grad, values)
                else:
                    proxy.parameter.grad = gradient_from_values(proxy.parameter, values)
        self._syncing = False
        self.used_unsynced.clear()


def _graph_nodes(outputs: Sequence[torch.Tensor]) -> set[Node]:
    """Return every autograd node that a backward pass from these outputs would reach."""
    waiting = [output.grad_fn for output in outputs if output.grad_fn is not None]
    reached = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in reached:
                reached.add(node)
                waiting.append(node)
    return reached
