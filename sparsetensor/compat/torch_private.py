"""Every private PyTorch name that the library uses, with its reason. A test fails if one moves."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch.distributed.utils import _sync_module_states
from torch.nn.utils.prune import BasePruningMethod
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_foreach_types
from torch.utils._pytree import tree_leaves

from .callers import called_from, running

OpOverload = torch._ops.OpOverload
_Function = TypeVar("_Function", bound=Callable[..., Any])

# A tensor with a size, strides and a device, but no memory.
make_wrapper = torch.Tensor._make_wrapper_subclass
# Inside a handler, reading `t.shape` must not come back through `__torch_function__`.
no_torch_function = torch._C.DisableTorchFunctionSubclass
# For a call that must come back through it after all: a backward pass, or attention's inner products.
with_torch_function = torch._C._EnableTorchFunction
# A view op on the bare wrapper computes the view's geometry, and touches no memory.
no_torch_dispatch = torch._C._DisableTorchDispatch
# As `torch.autocast(enabled=False)` on every device, at a twentieth of its cost.
without_autocast = torch._C._DisableAutocast
# Gives such a view, which comes back plain, its class again.
make_subclass = torch.Tensor._make_subclass
# Cheaper than detaching every output in case it is one.
is_view = torch.Tensor._is_view

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_library = torch.library.Library("aten", "IMPL")


def forbid_raw_access(wrapper: torch.Tensor, message: str) -> None:
    """C++ code that asks for the wrapper's memory gets this error. `torch.jit.save` would write zeros.

    Not for gradients: `is_alias_of`, which DDP calls on them, raises it too.
    """
    with_message = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)  # Only in CUDA builds.
    if with_message is not None:
        with_message(wrapper.untyped_storage()._cdata, message)
    else:
        torch._C._set_throw_on_mutable_data_ptr(wrapper)  # type: ignore[attr-defined]


def check_data_assignments(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Call `check(target, source)` before `target.data = source`, if either is a wrapper subclass.

    With a plain target nothing else tells the subclass, and the target would be left without memory.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, source: torch.Tensor) -> bool:
        check(target, source)
        with no_torch_function():
            return op._op_dk(_COMPOSITE, target, source)

    _library.impl(op, kernel, "PythonTLSSnapshot")


def op_name(op: OpOverload) -> str:
    """For example "aten::add_", without the overload."""
    return op._schema.name


def written_arguments(op: OpOverload) -> list[tuple[int, str]]:
    """The position and name of each argument that the op declares it writes to."""
    arguments = enumerate(op._schema.arguments)
    return [(i, arg.name) for i, arg in arguments if arg.alias_info is not None and arg.alias_info.is_write]


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The op in terms of others. Autograd applies this before dispatch, except under inference_mode."""
    name = op.name()  # Not `op.has_kernel_for_dispatch_key`, which counts Python decompositions too.
    if not torch._C._dispatch_has_kernel(name) or not torch._C._dispatch_has_kernel_for_dispatch_key(
        name, _COMPOSITE
    ):
        return None
    return lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs)


def enable_foreach(tensor_type: type[torch.Tensor]) -> None:
    """Optimizers and gradient clipping choose their foreach form only for the types in these lists."""
    for types in (_optimizer_foreach_types, _clipping_foreach_types):
        if tensor_type not in types:
            types.append(tensor_type)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a stand-in, or a mode is watching: then no kernel may bypass the dispatcher."""
    return type(tensor) is not torch.Tensor or torch._C._len_torch_dispatch_stack() > 0


def is_watched() -> bool:
    """Whether a dispatch mode, a tracer, torch.func or forward-mode AD must see each op."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing() or transforms_active()


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` by oneDNN, as compiled code calls it. The public way copies both operands first."""
    bias = None if bias is None else bias.contiguous()  # It would ignore the strides.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one of a tracer's, with no values."""
    return type(tensor) is not torch.Tensor and fake_tensor.is_fake(tensor)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its bytes do not say what it holds: autograd passes lazy zeros and lazy negations."""
    return tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj()


def in_memory(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, contiguous and as its bytes say."""
    if is_lazy(tensor):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


# Callers that have no hook to announce them, and are recognised on the stack.
_OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
_LOAD_STATE_DICT = nn.Module._load_from_state_dict.__code__
_CAST_OPTIMIZER_STATE = torch.optim.Optimizer._process_value_according_to_param_policy.__code__
_LOAD_OPTIMIZER = inspect.unwrap(torch.optim.Optimizer.load_state_dict).__code__
_FSDP1_SETUP = "torch.distributed.fsdp._init_utils"
_FSDP2_SETUP = "torch.distributed.fsdp._fully_shard._fsdp_init"
_DISTRIBUTED_LOADER = "torch.distributed.checkpoint.state_dict_loader"


def in_optimizer_step() -> bool:
    return running(_OPTIMIZER_STEP) is not None


def in_load_state_dict() -> bool:
    """Whether a module or `torch.distributed.checkpoint` is loading a checkpoint."""
    return running(_LOAD_STATE_DICT) is not None or called_from(_DISTRIBUTED_LOADER)


def loading_optimizer() -> torch.optim.Optimizer | None:
    """The optimizer whose `load_state_dict` is casting a piece of state, if that is the caller."""
    frame = running(_CAST_OPTIMIZER_STATE, within=3) and running(_LOAD_OPTIMIZER)
    return frame.f_locals["self"] if frame else None


def after_loads(optimizer: torch.optim.Optimizer, hook: Callable[[torch.optim.Optimizer], None]) -> None:
    """Register the hook ahead of the user's, unless it is there already."""
    if hook not in optimizer._optimizer_load_state_dict_post_hooks.values():
        optimizer.register_load_state_dict_post_hook(hook, prepend=True)


def in_ddp_broadcast() -> bool:
    """Whether DistributedDataParallel is copying rank 0's parameters to the other ranks."""
    return running(_sync_module_states.__code__) is not None


def in_checkpoint_staging() -> bool:
    """Whether the caller is `async_save`'s. It knows a wrapper subclass by an address of 0, asks `new_empty`
    for another on the CPU, and gives that one copies of the attributes."""
    return called_from("torch.distributed.checkpoint._state_dict_stager", within=3)


def in_legacy_load() -> bool:
    """Whether `torch.load` is reading its old format, in which tensors are filled only after unpickling."""
    return running(torch.serialization._legacy_load.__code__) is not None


def in_fsdp_setup() -> bool:
    return called_from(_FSDP2_SETUP, within=3) or called_from(_FSDP1_SETUP, within=3)


class hidden_from_module_conversion:
    """A static method that `Module.to` cannot see on an instance.

    For a class with torch.compile's protocol it would use `swap_tensors`, which drops a parameter's hooks
    and attributes and refuses one that DDP holds. Without it, it assigns `.data`, as for a dense parameter.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: Any, owner: type) -> Callable[..., Any]:
        if instance is not None and running(nn.Module._apply.__code__, within=4):
            raise AttributeError(self._function.__name__)
        return self._function


def never_compiled(function: _Function) -> _Function:
    """For what PyTorch calls back into. After a graph break Dynamo would compile it as a function of its
    own, and reuse the result for other ops. It can still be inlined, and this does not load Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def transforms_active() -> bool:
    """Whether torch.func or forward-mode AD is at work. Neither supports a plain autograd Function."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


# torch.func's reverse-mode transforms turn these hooks off. Below dispatch, nothing else shows that one runs.
outside_func_grad = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
_DIFFERENTIATED = {"grad_and_value_impl": "diff_args", "_vjp_with_argnums": "diff_primals"}


def newly_differentiated() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Once for each running reverse-mode transform: the wrappers of its inputs, with the tensors inside."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        name = _DIFFERENTIATED.get(frame.f_code.co_name)
        if name and frame.f_globals["__name__"] == "torch._functorch.eager_transforms":
            variables = frame.f_locals
            if name in variables and "seen by sparsetensor" not in variables:
                variables["seen by sparsetensor"] = True
                for wrapper in tree_leaves(variables[name]):
                    yield wrapper, torch.func.debug_unwrap(wrapper)
        frame = frame.f_back


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python half, which only serves torch.func and costs microseconds."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_batched(grad: torch.Tensor) -> bool:
    """Whether this gradient stands for several, as in `autograd.grad(is_grads_batched=True)`."""
    return transforms_active() or torch._C._functorch.is_legacy_batchedtensor(grad)


def is_channels_last(tensor: torch.Tensor) -> bool:
    """As a convolution judges it when it chooses its output's memory format."""
    return suggest_memory_format(tensor) != torch.contiguous_format


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of, if only PyTorch's own view ops lie between them."""
    node: Any = tensor.grad_fn
    while node is not None and node.next_functions:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return None
        node = node.next_functions[0][0]
    return None if node is None else tensor._base


GRADIENT_HOOKS = "_backward_hooks"
ACCUMULATION_HOOKS = "_post_accumulate_grad_hooks"
_OUR_HOOK = -1  # Users' hooks are numbered from 0.


def set_first_hook(tensor: torch.Tensor, kind: str, hook: Callable[..., Any] | None) -> None:
    """Put our hook ahead of the user's, or remove it. `register_hook` appends, and refuses frozen tensors.

    Assigning the dict also binds it to the tensor again, which `swap_tensors` leaves undone.
    """
    hooks = getattr(tensor, kind)
    hooks = OrderedDict() if hooks is None else hooks  # Edited in place: users' handles point to it.
    users = [(key, value) for key, value in hooks.items() if key != _OUR_HOOK]
    hooks.clear()
    hooks.update(users if hook is None else [(_OUR_HOOK, hook), *users])
    setattr(tensor, kind, hooks)


def is_held(parameter: Any) -> bool:
    """Whether a view, a graph or a wrapper holds the parameter, so that `swap_tensors` would refuse it."""
    if parameter._use_count() == 2 and parameter.requires_grad:
        # The one holder that it allows is the gradient accumulator, which an old loss keeps alive.
        with torch.enable_grad():
            accumulator = torch.autograd.graph.get_gradient_edge(parameter)
        held = parameter._use_count() > 2
        del accumulator
        return held
    return parameter._use_count() > 1


@contextmanager
def rnn_references_dropped(modules: Iterable[nn.Module]) -> Iterator[None]:
    """RNNs keep weak references to their weights, which `swap_tensors` refuses."""
    rnns = [module for module in modules if isinstance(module, nn.RNNBase)]
    for rnn in rnns:
        rnn._flat_weight_refs = []
    try:
        yield
    finally:
        for rnn in rnns:
            rnn._init_flat_weights()


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """What the module has registered, whatever its attributes of those names give."""
    return module._parameters


def pruned_names(module: nn.Module) -> list[str]:
    """The module's own parameters that `torch.nn.utils.prune` is masking, by their original names."""
    hooks = module._forward_pre_hooks.values()
    return [hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod)]


def keep_encoders_padded(modules: Iterable[nn.Module], is_packed: Callable[[torch.Tensor], bool]) -> None:
    """A TransformerEncoder chooses nested tensors by its first layer alone, and a packed layer takes none."""
    for module in modules:
        if isinstance(module, nn.TransformerEncoder):
            packed = [any(map(is_packed, layer.parameters())) for layer in module.layers]
            if any(packed) and not packed[0]:
                module.use_nested_tensor = False


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, whose own forward takes any arguments."""
    return getattr(module, "_orig_mod", module)
