"""How kernels reach a tensor's memory.

They take its address and a sample scalar that gives the element type. `Tensor.numpy()` would cost more
than a small kernel does, and would leave the tensor's storage unresizable for good.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# To Numba: a typed pointer, subscripted without any check.
Pointer = Any

_BITS: dict[int, np.generic] = {1: np.int8(0), 2: np.int16(0), 4: np.int32(0), 8: np.int64(0)}


def bits_type(tensor: torch.Tensor) -> np.generic:
    """A sample integer as wide as the tensor's elements."""
    return _BITS[tensor.element_size()]


@intrinsic
def pointer(typing_context: Any, address: Any, sample: Any, offset: Any) -> Any:
    """A pointer to element `offset` of the array of `sample`'s type at `address`."""
    result = types.CPointer(sample)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(builder.inttoptr(args[0], context.get_value_type(result)), [args[2]])

    return result(types.int64, sample, types.int64), generate


@intrinsic
def scratch(typing_context: Any, sample: Any, count: Any) -> Any:
    """The address of `count` (a constant) elements on the stack, which last until the function returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = cgutils.alloca_once(
            builder, ir.ArrayType(context.get_data_type(sample), count.literal_value)
        )
        memory.align = 64
        return builder.ptrtoint(memory, ir.IntType(64))

    return types.int64(sample, count), generate
