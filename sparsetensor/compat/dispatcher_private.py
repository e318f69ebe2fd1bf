"""The private names of PyTorch's dispatcher, for registering extra kernels and reading an op's schema.

`tests/compat/test_torch_private.py` fails if PyTorch moves one.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_foreach_types

from .torch_private import OpOverload, no_torch_function, tensors_in_tree

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_library = torch.library.Library("aten", "IMPL")
_collectives = torch.library.Library("c10d", "IMPL")
# Registrations that affect all PyTorch code are queued here, so that importing the package has no effect.
_deferred: list[Callable[[], None]] = []
_registering = threading.Lock()


def register_deferred() -> None:
    """Perform the registrations that the functions below have queued, before any SparseTensor exists."""
    with _registering:
        while _deferred:
            _deferred.pop()()


def check_data_assignments(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Have `check(target, source)` called before `target.data = source`, if either is a wrapper subclass.

    If the target is a plain tensor, the subclass is not notified in any other way, and the assignment would
    leave the target without memory.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, source: torch.Tensor) -> bool:
        check(target, source)
        with no_torch_function():
            return op._op_dk(_COMPOSITE, target, source)

    _deferred.append(partial(_library.impl, op, kernel, "PythonTLSSnapshot"))


def convert_flattened_tensors(convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Have `flatten_dense_tensors` return `convert(result)`, if an argument is a wrapper subclass.

    `nn.DataParallel` calls the op from C++, and autograd decomposes it into views before a subclass can see
    it.
    """
    op = torch.ops.aten.flatten_dense_tensors.default

    def kernel(tensors: list[torch.Tensor]) -> torch.Tensor:
        return convert(op._op_dk(_COMPOSITE, tensors))

    _deferred.append(partial(_library.impl, op, kernel, "PythonTLSSnapshot"))


def dispatch_on_nested_lists(
    op: OpOverload, kind: type[torch.Tensor], handle: Callable[[OpOverload, Any, Any], Any]
) -> None:
    """Have `handle(op, args, kwargs)` run a collective whose list of lists contains a tensor of type `kind`.

    The dispatcher does not look inside nested lists, so the C++ code would receive a tensor without memory.
    """
    key = torch._C.DispatchKey.BackendSelect  # Every call goes through this key, even in inference mode.

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(tensor, kind) for tensor in tensors_in_tree(args)):
            return handle(op, args, kwargs)
        return op.redispatch(keys.remove(key), *args, **kwargs)

    _deferred.append(partial(_collectives.impl, op, kernel, key.name, with_keyset=True))


def enable_foreach(tensor_type: type[torch.Tensor]) -> None:
    """Make optimizers and gradient clipping choose their foreach implementations for this tensor type."""
    for types in (_optimizer_foreach_types, _clipping_foreach_types):
        _deferred.append(partial(types.append, tensor_type))


def op_name(op: OpOverload) -> str:
    """Return the op's name without its overload, such as "aten::add_"."""
    return op._schema.name


def written_arguments(op: OpOverload) -> dict[int, str]:
    """Return the name, by position, of each argument that the op declares it writes to."""
    arguments = enumerate(op._schema.arguments)
    return {i: arg.name for i, arg in arguments if arg.alias_info is not None and arg.alias_info.is_write}


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """Return the kernel that computes the op by calling other ops, if it has one.

    Autograd applies such a kernel before dispatch, except under inference_mode.
    """
    name = op.name()  # Not `op.has_kernel_for_dispatch_key`, which counts Python decompositions too.
    if not torch._C._dispatch_has_kernel(name) or not torch._C._dispatch_has_kernel_for_dispatch_key(
        name, _COMPOSITE
    ):
        return None
    return lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs)
