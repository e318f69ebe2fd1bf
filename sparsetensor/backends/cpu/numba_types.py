"""Type aliases for annotating kernels and intrinsics. They are only for the reader: Numba infers types.

An intrinsic is a function that a kernel calls, and that emits its own LLVM code. Numba calls the intrinsic
with the types of its arguments. The intrinsic returns its signature and a code generator, usually named
`generate`, which Numba then calls with the arguments' LLVM values.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import base, typing

TypingContext: TypeAlias = typing.Context
NumbaType: TypeAlias = types.Type
Signature: TypeAlias = typing.Signature
Context: TypeAlias = base.BaseContext
Builder: TypeAlias = ir.IRBuilder
Values: TypeAlias = Sequence[ir.Value]
Generate: TypeAlias = Callable[[Context, Builder, Signature, Values], ir.Value | None]
Intrinsic: TypeAlias = tuple[Signature, Generate]

# These three exist only in compiled code, so Python has no class for them.
# A typed pointer, which is subscripted without any check.
Pointer: TypeAlias = Any
# A value of `vectors.VectorType`, which lives in registers.
Vector: TypeAlias = Any
# A number of the NumPy type for which the kernel was compiled.
Scalar: TypeAlias = Any
