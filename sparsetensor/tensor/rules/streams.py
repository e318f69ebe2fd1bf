"""Telling the allocator which other streams use a packed tensor's memory.

A GPU's allocator reuses freed memory at once on the stream that allocated it. `record_stream` makes it wait
for another stream too. Autograd does that when a gradient passes from one stream to another, but it records
the wrapper, which has no memory. So the ops by which autograd then reads a gradient record the values.
"""

from typing import Any

import torch

from ...compat.torch_private import OpOverload, in_backward, needs_dispatcher
from ..subclass import SparseTensor
from ..tables import RULES, Args, Kwargs, Rule, rule

aten = torch.ops.aten

# Autograd sums a weight's gradients, adds them to `.grad` or stores them there, and undoes casts and slices.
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
    """Record the values, and the mask too, since it is freed with the last tensor that has it."""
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
    """Make the rules that read gradients record them first. Call it once, when all rules are in the table."""
    RULES.update({op: _recording(RULES[op]) for op in _READ_GRADIENTS})
