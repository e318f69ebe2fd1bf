"""Tells the GPU's caching allocator which streams use a packed tensor's memory.

The allocator reuses freed memory immediately on the stream that allocated it. `record_stream` makes it wait
for another stream too. Autograd calls `record_stream` when a gradient passes from one stream to another, but
only on the wrapper tensor, which has no memory. So the ops with which autograd then reads a gradient call
`record_stream` on the packed values.
"""

from typing import Any

import torch

from ...compat.torch_private import OpOverload, in_backward, needs_dispatcher
from ..subclass import SparseTensor
from ..tables import RULES, Args, Kwargs, Rule, rule

aten = torch.ops.aten

# The ops with which autograd sums gradients, adds or stores them in `.grad`, and undoes casts and slices.
_READ_GRADIENTS = (
    aten.add.Tensor,
    aten.add_.Tensor,
    aten.detach.default,
    aten.copy_.default,
    aten.clone.default,
    aten._to_copy.default,
    aten.select_backward.default,
    aten.slice_backward.default,
)


@rule(aten.record_stream.default)
def record_stream(op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    """Record the stream on the values, and on the mask, which is freed with the last tensor that uses it."""
    tensor, stream = args
    values, pattern = tensor._packed.values, tensor._packed.pattern
    for memory in [values] if pattern.full else [values, pattern.code, pattern.block_starts]:
        memory.record_stream(stream)


def _recording(inner: Rule) -> Rule:
    def record_and_run(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        for arg in args:
            if isinstance(arg, SparseTensor) and arg._packed.pattern.device_type == "cuda" and in_backward():
                values = arg._packed.values
                if not needs_dispatcher(values):  # A tracer's tensors have no memory.
                    values.record_stream(torch.accelerator.current_stream(values.device.index))
        return inner(op, args, kwargs)

    return record_and_run


def record_gradients() -> None:
    """Wrap the rules that read gradients so that they record the stream first.

    Call this once, after all rules have been registered.
    """
    RULES.update({op: _recording(RULES[op]) for op in _READ_GRADIENTS})
