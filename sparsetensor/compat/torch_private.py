"""The private PyTorch names that the library uses, each with its reason. None has a public equivalent.

`tests/compat/test_torch_private.py` fails if PyTorch moves one. The dispatcher's private names are in
`dispatcher_private.py`, and DDP's are in `ddp_private.py`.
"""

import copy
import ctypes
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from operator import attrgetter
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import nn
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _python_dispatch, _pytree
from torch.utils.module_tracker import ModuleTracker

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Value = TypeVar("_Value")

# The class of ops such as `torch.ops.aten.add.Tensor`.
OpOverload = torch._ops.OpOverload
# Sees every ATen op in a `with` block. PyTorch's manual documents it under this private path.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
# The `ctx` of an autograd Function. It accepts any attribute, so PyTorch has no type for it.
AutogradContext: TypeAlias = Any

# A loaded library in which ctypes finds torch's C functions. Except on Windows, a search includes the
# libraries that this one depends on.
CPU_LIBRARY = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__

# The functions that PyTorch's pickles name for a tensor, a layout and, under `pickle.dump`, a storage. The
# checkpoint readers recognise these names but never call the functions. `tests/files/test_sources.py` fails
# if PyTorch writes other names.
PICKLED_TENSOR = re.compile(r"torch\.(?:_utils|_tensor|tensor)\._rebuild_(\w+)")
PICKLED_LAYOUT = "torch.serialization._get_layout"
PICKLED_STORAGE = "torch.storage._load_from_bytes"


# Implementing a tensor subclass.

# Makes a tensor that has a size, strides and a device, but no memory.
make_wrapper = torch.Tensor._make_wrapper_subclass
# Gives a plain tensor another class. `as_subclass` would make the result a view of it.
make_subclass = torch.Tensor._make_subclass
# Disables `__torch_function__`, so that reading `t.shape` inside an override does not call it again.
no_torch_function = torch._C.DisableTorchFunctionSubclass
# Enables it again for a call that needs the overrides: a backward pass, or the products inside attention.
with_torch_function = torch._C._EnableTorchFunction
# Disables `__torch_dispatch__`. A view op on a wrapper then computes only the geometry and reads no memory.
no_torch_dispatch = torch._C._DisableTorchDispatch
# This check is cheaper than detaching every output in case it is a view.
is_view = torch.Tensor._is_view
# A view's base shows whether the view is a slice of a flat buffer.
base_of = attrgetter("_base")
# `Module.to` calls this on a parameter and its converted copy, and the call reaches `__torch_function__`.
can_assign_data = torch._has_compatible_shallow_copy_type


def was_written_to(tensor: torch.Tensor) -> bool:
    """Return whether an op has written to the tensor since its creation, according to its version counter."""
    return not tensor.is_inference() and tensor._version > 0


def forbid_raw_access(wrapper: torch.Tensor, message: str) -> None:
    """Make C++ code that asks for the wrapper's memory raise. `torch.jit.save` would otherwise write zeros.

    Do not use this on a gradient, because DDP calls `is_alias_of` on gradients, and that would raise too.
    """
    with_message = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)  # Only in CUDA builds.
    if with_message is not None:
        with_message(wrapper.untyped_storage()._cdata, message)
    else:
        torch._C._set_throw_on_mutable_data_ptr(wrapper)  # type: ignore[attr-defined]


class hideable_static_method(Generic[_Function]):
    """A static method that can be hidden from the next lookup on one instance.

    PyTorch detects torch.compile's subclass protocol with `hasattr`, and `Module.to` must not find it.
    """

    _MARK = "_hides_static_method"

    def __init__(self, function: _Function) -> None:
        self._function = function

    @classmethod
    def hide_once(cls, instance: object) -> None:
        vars(instance)[cls._MARK] = True

    def __get__(self, instance: object, owner: type) -> _Function:
        if instance is not None and vars(instance).pop(self._MARK, False):
            raise AttributeError(self._function.__name__)
        return self._function


# Asking what kind of tensor this is, and what else is running.

# Every matrix product calls these, so the names are looked up only once.
_count_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_in_torch_func, _forward_ad = torch._C._are_functorch_transforms_active, torch.autograd.forward_ad
# `autograd.grad(is_grads_batched=True)` passes such tensors to backward, without using torch.func.
is_legacy_batch = torch._C._functorch.is_legacy_batchedtensor


def is_fake(tensor: torch.Tensor) -> bool:
    """Return whether this is a tracer's fake tensor, which has a shape but no values."""
    return type(tensor) is not torch.Tensor and fake_tensor.is_fake(tensor)


def needs_dispatcher(tensor: torch.Tensor) -> bool:
    """Return whether a kernel must not be called directly: the tensor is a subclass, or a mode is active."""
    return type(tensor) is not torch.Tensor or _count_modes() > 0


def ops_are_intercepted() -> bool:
    """Return whether a dispatch mode, torch.jit's tracer, torch.func or forward-mode AD must see each op."""
    return _count_modes() > 0 or _is_tracing() or _in_torch_func() or _forward_ad._current_level >= 0


def transforms_active() -> bool:
    """Return whether torch.func or forward-mode AD is active. Neither supports a plain autograd Function."""
    return _in_torch_func() or _forward_ad._current_level >= 0


def in_forward_mode() -> bool:
    """Return whether forward-mode AD, such as `jvp`, is active. This also works in `__torch_dispatch__`."""
    return _forward_ad._current_level >= 0


# torch.func's reverse-mode transforms disable saved-tensor hooks. Inside `__torch_dispatch__`, that is the
# only sign that such a transform is running.
outside_func_grad = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]


def leaves_of(tree: object) -> Iterable[object]:
    """Yield the leaves of nested containers."""
    return _pytree.tree_iter(tree)


def tensors_in_tree(tree: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in nested containers, including container types that users register as pytrees."""
    return (leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor))


def map_instances(kind: type[_Value], convert: Callable[[_Value], object], tree: Any) -> Any:
    """Return nested containers like these, with each instance of `kind` converted."""
    return _pytree.tree_map_only(kind, convert, tree)


def wait_for_collective(tensor: torch.Tensor) -> torch.Tensor:
    """Wait for the result of an asynchronous DTensor collective. Return any other tensor unchanged."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    return tensor.wait() if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor) else tensor


def with_children(module: torch.nn.Module, children: Mapping[str, torch.nn.Module]) -> torch.nn.Module:
    """Return a shallow copy of the module with some children replaced, which needs access to `_modules`."""
    copied = copy.copy(module)
    copied._modules = module._modules | dict(children)
    copied._buffers = dict(module._buffers)
    return copied


def is_batched(grad: torch.Tensor) -> bool:
    """Return whether this is a batch of gradients, as in `autograd.grad(is_grads_batched=True)`."""
    return transforms_active() or is_legacy_batch(grad)


def has_deferred_op(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is lazily zero, negated or conjugated. Autograd passes such tensors."""
    return tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj()


def is_materialized(tensor: torch.Tensor) -> bool:
    """Return whether a kernel can read the tensor's memory as it is."""
    return tensor.is_contiguous() and not has_deferred_op(tensor)


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in a form that a kernel can read: contiguous, and with any lazy op applied."""
    if has_deferred_op(tensor):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def like_these(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Return a test of whether other tensors equal these in all but their contents. It keeps none alive.

    It compares classes, dtypes, devices, sizes, strides and dispatch keys. The keys stand for the layout, for
    lazy ops, and for autocast and the other modes of the calling thread. Python would take ten times as long.
    Never pass the test a nested tensor: it has no sizes, and the C++ exception would not be caught.
    """
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Return whether a convolution counts the tensor as channels-last in choosing its output's format."""
    return suggest_memory_format(tensor) != torch.contiguous_format


# Autograd.

# `jvp` and `forward_ad.make_dual` attach a tangent with this function, which reaches `__torch_function__`.
make_dual = torch._make_dual
# Disables torch.func, inside which a new tensor is a wrapper without memory that no kernel can fill.
no_torch_func = torch._C._DisableFuncTorch
# Disables autocast on every device, without the Python overhead of `torch.autocast`.
no_autocast = torch._C._DisableAutocast
# Asserts on the tensor's device that the tensor is true, without synchronizing with the device.
assert_on_device = torch._assert_async
_tracker = ModuleTracker()  # It is never entered, so it installs no hook.


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return _tracker.is_bw


class ThreadStateSlot(Generic[_Value]):
    """A thread-local value that a backward pass inherits when it runs on autograd's worker threads.

    A GPU's backward pass runs on those threads, which see neither `threading.local` nor context variables.
    """

    def __init__(self, key: str, *, default: _Value) -> None:
        self._key, self._default = key, default

    def get(self) -> _Value:
        is_set = torch._C._is_key_in_tls(self._key)
        value: _Value = torch._C._get_obj_in_tls(self._key)[0] if is_set else self._default
        return value

    def set(self, value: _Value) -> None:
        box = [value]  # A new object, so that nothing else changes its reference count.
        references = sys.getrefcount(box)
        torch._C._stash_obj_in_tls(self._key, box)
        if sys.getrefcount(box) == references:  # Torch 2.11 adds no reference, but later releases one.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))

    def clear(self) -> None:
        """Restore the default. If possible, remove the object so the thread need not free it at exit."""
        if hasattr(torch._C, "_remove_obj_from_tls"):
            torch._C._remove_obj_from_tls(self._key)
        else:  # Older versions of torch can only overwrite it.
            self.set(self._default)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its Python wrapper, which is slow and needed only for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that this one is a view of, if the view was made only by PyTorch's own ops."""
    node = tensor.grad_fn
    while node is not None and node.next_functions:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return None
        (node, _), *_ = node.next_functions
    return None if node is None else tensor._base


class HookKind(Enum):
    """A tensor's two kinds of hook, each with the attribute that holds them."""

    GRADIENT = "_backward_hooks"
    AFTER_ACCUMULATION = "_post_accumulate_grad_hooks"


_OUR_HOOK = -1  # Users' hooks are numbered from 0.


def set_first_hook(tensor: torch.Tensor, kind: HookKind, hook: Callable[..., object] | None) -> None:
    """Install the library's hook before the user's hooks, or remove it if `hook` is None.

    `register_hook` cannot do this: it appends, and refuses frozen tensors. Assigning the dict of hooks also
    attaches it to autograd again, which is necessary after `swap_tensors`.
    """
    hooks = getattr(tensor, kind.value)
    hooks = OrderedDict() if hooks is None else hooks  # Edited in place: users' handles point to it.
    users = [(key, value) for key, value in hooks.items() if key != _OUR_HOOK]
    hooks.clear()
    hooks.update(users if hook is None else [(_OUR_HOOK, hook), *users])
    setattr(tensor, kind.value, hooks)


def is_held(parameter: torch.Tensor) -> bool:
    """Return whether a view, a graph or a wrapper holds the parameter, so `swap_tensors` would refuse."""
    count_holders = parameter._use_count  # type: ignore[attr-defined]
    if count_holders() == 2 and parameter.requires_grad:
        # `swap_tensors` allows one other holder: the gradient accumulator, which an old loss keeps alive.
        with torch.enable_grad():
            accumulator = torch.autograd.graph.get_gradient_edge(parameter)
        held = count_holders() > 2
        del accumulator
        return held
    return count_holders() > 1


# The compiler, and what it calls.

# Raising this from an op on fake tensors makes Dynamo break its graph.
CannotTrace = fake_tensor.UnsupportedOperatorException


def never_compiled(function: _Function) -> _Function:
    """Keep Dynamo from compiling a callback, such as a hook, as a frame of its own.

    After a graph break, Dynamo would compile the callback and reuse the result for other ops. Unlike
    `torch.compiler.disable`, this decorator lets the function be inlined, and does not import Dynamo.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Return whether calling the module runs hooks of its own. PyTorch has no public way to list them."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def is_compiler_loaded() -> bool:
    """Return whether anything can have been compiled. Asking torch.compiler would load the compiler."""
    return "torch._dynamo" in sys.modules


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module inside torch.compile's wrapper, whose own `forward` hides the signature."""
    return getattr(module, "_orig_mod", module)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Compute `F.linear` with oneDNN, as compiled code does. The public API copies both operands first."""
    bias = None if bias is None else bias.contiguous()  # The op ignores the bias's strides.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, attr="none", scalars=[], algorithm="")


# Optimizers.


def set_innermost_step_hooks(
    optimizer: torch.optim.Optimizer, before: Callable[..., Any], after: Callable[..., None]
) -> None:
    """Install the last hook before the optimizer's step and the first hook after it.

    The public API cannot do this, because it only appends hooks.
    """
    pre_hooks: Any = optimizer._optimizer_step_pre_hooks
    post_hooks: Any = optimizer._optimizer_step_post_hooks
    pre_hooks[_OUR_HOOK], post_hooks[_OUR_HOOK] = before, after
    pre_hooks.move_to_end(_OUR_HOOK)
    post_hooks.move_to_end(_OUR_HOOK, last=False)


# Modules.

# Both versions of `weight_norm` compute the weight by this function.
weight_norm = torch._weight_norm

# A module wraps each load pre-hook in this class, so a pickled module refers to the class.
WrappedHook = nn.modules.module._WrappedHook


def add_load_hooks(module: nn.Module, before: Callable[..., None], after: Callable[..., None]) -> None:
    """Register hooks around `load_state_dict`, even on a TorchScript module, which hides these methods."""
    nn.Module._register_load_state_dict_pre_hook(module, before, with_module=True)
    nn.Module.register_load_state_dict_post_hook(module, after)


def has_load_post_hook(module: nn.Module, hook: Callable[..., None]) -> bool:
    """Return whether the hook is registered. A copied or unpickled module has its hooks, but no handles."""
    return hook in module._load_state_dict_post_hooks.values()


def remove_load_hooks(module: nn.Module, *unwanted: Callable[..., None]) -> None:
    """Remove these pre-hooks and post-hooks for loading, if the module has them."""
    for hooks in (module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks):
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) in unwanted]:
            del hooks[key]


@contextmanager
def rnn_references_dropped(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Temporarily drop the weak references that RNNs hold to their weights, which block `swap_tensors`."""
    rnns = [module for module in modules if isinstance(module, nn.RNNBase)]
    for rnn in rnns:
        rnn._flat_weight_refs = []
    try:
        yield
    finally:
        for rnn in rnns:
            rnn._init_flat_weights()


def normalised_names(module: nn.Module) -> list[str]:
    """Return the attributes that the hooks of the old `weight_norm` and `spectral_norm` compute."""
    hooks = module._forward_pre_hooks.values()
    return [hook.name for hook in hooks if isinstance(hook, WeightNorm | SpectralNorm)]


def pruned_names(module: nn.Module) -> list[str]:
    """Return the original names of the module's own parameters that `torch.nn.utils.prune` is masking."""
    hooks = module._forward_pre_hooks.values()
    return [hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod)]
