"""A trial run of the model, which finds the order of its blocks and its output layers."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ...compat.torch_private import OpOverload, TorchDispatchMode, base_of
from ...model.stacks import StopForward
from ..batches import call_model, tensors_in
from .blocks import Block


class Survey(NamedTuple):
    """The results of the trial run.

    Attributes:
        blocks: the blocks that ran, in the order of their first calls.
        is_regular: whether each block runs once per forward pass, and always in the same order.
        batch: the calibration batch that reaches the most blocks.
        output_dtypes: the dtypes of each block's output tensors.
        last_layers: the layers whose outputs reach no other layer.
        users: for each parameter's id, the blocks that used the parameter.
    """

    blocks: list[Block]
    is_regular: bool
    batch: object
    output_dtypes: dict[Block, list[torch.dtype]]
    last_layers: set[nn.Module]
    users: dict[int, set[Block]]


def survey(
    model: nn.Module,
    blocks: Sequence[Block],
    layers: Collection[nn.Module],
    batches: Sequence[object],
    ends_before: Callable[[Block, Collection[Block]], bool],
) -> Survey:
    """Run calibration batches through the model until every block has been reached, or the batches run out.

    Args:
        model: the model.
        blocks: its blocks.
        layers: its layers that have learned weights.
        batches: the regrouped calibration batches.
        ends_before: returns whether a forward pass can stop before a block, given the blocks run so far.
    """
    calls: list[Block] = []
    reached: dict[Block, None] = {}
    longest, batch_of_longest = list[Block](), batches[0]
    dtypes: dict[Block, list[torch.dtype]] = {}
    users: dict[int, set[Block]] = {}
    flow = _OutputTracker()

    def before(block: Block, module: nn.Module, args: object) -> None:
        if ends_before(block, calls):
            calls.append(block)
            flow.feed(args)
            raise StopForward
        flow.used.clear()

    def after(block: Block, module: nn.Module, args: object, output: object) -> None:
        calls.append(block)
        for key in flow.used:
            users.setdefault(key, set()).add(block)
        dtypes[block] = [tensor.dtype for tensor in tensors_in(output)]

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.module.register_forward_pre_hook(partial(before, block)))
            stack.enter_context(block.module.register_forward_hook(partial(after, block)))
        for layer in set(layers):
            stack.enter_context(layer.register_forward_hook(flow.see_layer))
        for batch in batches:
            with suppress(StopForward), flow:
                call_model(model, batch)
            reached.update(dict.fromkeys(calls))
            if len(calls) > len(longest):
                longest, batch_of_longest = calls.copy(), batch
            calls.clear()
            if len(reached) == len(blocks):
                break
    # An activation module that a container holds several times is not treated as a block.
    shared = {
        block for block, count in Counter(longest).items() if count > 1 and not [*block.module.parameters()]
    }
    longest = [block for block in longest if block not in shared]
    ordered = [block for block in dict.fromkeys([*longest, *reached]) if block not in shared]
    return Survey(ordered, ordered == longest, batch_of_longest, dtypes, flow.called - flow.feeding, users)


class _OutputTracker(TorchDispatchMode):
    """Traces each layer's output through the ops, up to the next layers.

    Attributes:
        called: the layers that have run.
        feeding: the layers whose output has reached another layer.
        used: the ids of the parameters that were passed to an op.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.called, self.feeding, self.used = set[nn.Module](), set[nn.Module](), set[int]()
        self._sources = WeakIdKeyDictionary()

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        tensors = tensors_in((args, kwargs))
        self.used.update(id(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter))
        if sources := self._sources_of(tensors) - self.feeding:
            self._mark(result, sources)
        return result

    def feed(self, tensors: object) -> None:
        """Record that these tensors have reached a layer."""
        self.feeding |= self._sources_of(tensors)

    def see_layer(self, layer: nn.Module, args: object, output: object) -> None:
        self.feed(output)  # The output carries the sources of all inputs, positional or keyword.
        self.called.add(layer)
        self._mark(output, {layer})

    def _sources_of(self, tree: object) -> set[nn.Module]:
        return set().union(*(self._sources.get(_owner(tensor), ()) for tensor in tensors_in(tree)))

    def _mark(self, tree: object, sources: set[nn.Module]) -> None:
        for tensor in tensors_in(tree):
            self._sources[_owner(tensor)] = sources


def _owner(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this one views, if any, since a write to one view shows in the others."""
    return tensor if (base := base_of(tensor)) is None else base
