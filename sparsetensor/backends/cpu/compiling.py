"""The decorators that compile a kernel and its helpers with Numba, and cache the kernel on disk."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, Protocol

import numba
from numba import types
from numba.core.compiler import Compiler
from numba.extending import lower_builtin, type_callable

from .numba_private import QuickCompiler, translate
from .numba_types import Builder, Context, NumbaType, Signature, TypingContext, Values

# A kernel as it is written in Python: `run(arguments_at, part, parts)`.
KernelBody = Callable[[int, int, int], None]
_SIGNATURE = "void(int64, int64, int64)"


class CompiledKernel(Protocol):
    """The part of Numba's `CFunc` that a launch uses."""

    address: int


def helper(function: Callable[..., object]) -> Callable[..., Any]:
    """Let kernels call a function, which is inlined there. It must not allocate or raise."""
    translated, parameters = cache(partial(translate, function)), inspect.signature(function)

    @type_callable(function)
    def _(typing_context: TypingContext) -> Callable[..., Signature]:
        @wraps(function)
        def signature(*arguments: NumbaType, **named: NumbaType) -> Signature:
            return translated(parameters.bind(*arguments, **named).args).signature

        return signature

    @lower_builtin(function, types.VarArg(types.Any))
    def _(context: Context, builder: Builder, signature: Signature, args: Values) -> Any:
        code = translated(signature.args)
        context.add_linking_libs([code.library])
        return context.call_internal(builder, code.fndesc, signature, args)

    return function


def _cached(body: KernelBody, compiler: type) -> Any:
    """Compile a kernel's body, using the disk cache if possible.

    A damaged cache entry is replaced. If the disk is full or read-only, each process compiles for itself.
    """
    decorator = partial(numba.cfunc, _SIGNATURE, error_model="numpy", pipeline_class=compiler)
    try:
        return decorator(cache=True)(body)
    except (OSError, RuntimeError):  # Numba raises RuntimeError if no cache folder is writable.
        pass
    except Exception:  # Unpickling a damaged file can raise anything.
        with suppress(Exception):
            numba.njit(body, cache=True).recompile()  # This only empties the function's index.
            return decorator(cache=True)(body)
    return decorator()(body)  # An error in the function itself is raised from here.


@cache
def _source_digest() -> str:
    """Hash every file that can change a kernel's machine code."""
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "interface.py", folder.parent / "positions.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


def kernel(
    specialise: Callable[..., KernelBody], compiler: type = QuickCompiler
) -> Callable[..., CompiledKernel]:
    """Decorate a function that takes NumPy scalar types and constants, and returns a kernel's body.

    The decorated function returns that body compiled. Each set of constants is compiled once.
    """

    @cache
    def compiled(*constants: type | int) -> CompiledKernel:
        body = specialise(*constants)
        # Give each specialisation its own cache file, since ranks that compile at the same time could mix up
        # the entries of a shared file. Numba notices changes only in the kernel's own source file, so the
        # name includes a hash of the helpers' sources too.
        names = [getattr(one, "__name__", str(one)) for one in constants]
        body.__qualname__ = "_".join([specialise.__name__, _source_digest(), *names])
        return _cached(body, compiler)

    return compiled


def vectorised_kernel(specialise: Callable[..., KernelBody]) -> Callable[..., CompiledKernel]:
    """Like `kernel`, for a body with a scalar loop that LLVM should vectorise. It compiles more slowly."""
    return kernel(specialise, Compiler)
