"""The private PyTorch names that data-parallel training needs: those of DDP, and one protocol of GradScaler.

Each has its reason here, and a test in tests/compat/test_ddp_private.py that fails if it moves. At run time,
`why_buckets_stay_dense` looks for DDP's names before any is used.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_DDP_NAMES = (
    "_build_params_for_reducer",  # It lists the reduced parameters, in the order of the reducer's indices.
    "_build_debug_param_to_name_mapping",  # It gives the names that the reducer's errors use.
    "_ddp_init_helper",  # It builds a reducer over any tensors, with the options that DDP was given.
    "_comm_hooks",  # This list of hooks is pickled with DDP, though a copy runs none of them.
    "_has_rebuilt_buckets",  # A new reducer must regroup its buckets after its first step too.
    "_delay_all_reduce_params",  # These parameters bypass the reducer.
    "_use_python_reducer",  # With this, all parameters bypass it.
    "bucket_bytes_cap_default",  # It says whether the user left the bucket size to DDP.
)
_REDUCER_NAMES = (
    "_autograd_hook",  # It marks a gradient as ready, which autograd does only for tensors in the graph.
    "_remove_autograd_hooks",  # Otherwise the old reducer would go on reducing.
    "_set_static_graph",  # DDP passes `static_graph=True` to its first reducer only.
    "prepare_for_forward",  # A reducer that is made during a forward pass has missed this call.
    "prepare_for_backward",  # It receives the outputs whose graph is searched for unused parameters.
)


class Reducer(Protocol):
    """The methods that the library calls on DDP's reducer, which fills buckets and runs the hook on them."""

    def prepare_for_backward(self, outputs: list[torch.Tensor], /) -> None: ...

    def _autograd_hook(self, index: int, /) -> None: ...


def why_buckets_stay_dense(ddp: DistributedDataParallel) -> str | None:
    """Return the reason why this wrapper's reducer cannot be replaced, or None if it can."""
    missing = [name for name in _DDP_NAMES if not hasattr(ddp, name)]
    missing += [name for name in _REDUCER_NAMES if not hasattr(dist.Reducer, name)]
    if missing:
        return f"torch {torch.__version__} lacks DDP's {missing[0]}"
    options = {
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        "skip_all_reduce_unused_params": getattr(ddp, "skip_all_reduce_unused_params", False),
        "the compiler's Python reducer": ddp._use_python_reducer,
        # This attribute is the only trace that an optimizer which steps during backward leaves.
        "an optimizer in backward": any(hasattr(p, "_in_backward_optimizers") for p in ddp.parameters()),
    }
    return next((f"DDP uses {option}" for option, used in options.items() if used), None)


def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    """Return whether a communication hook is registered. Replacing the reducer would drop it in silence."""
    # Only the logger knows. A copy of the wrapper still lists the hooks that its new reducer does not run.
    return bool(ddp._get_ddp_logging_data().get("comm_hook"))


def list_comm_hook(ddp: DistributedDataParallel, hook: Callable[..., object], state: object) -> None:
    """Make DDP list this hook in place of the one that it runs, which `torch.save(ddp)` could not store."""
    ddp._comm_hooks[:] = [(hook, state)]


def running_ddp() -> DistributedDataParallel | None:
    """Return the wrapper whose forward pass is running. A model has no other way to find its wrapper."""
    return DistributedDataParallel._get_active_ddp_module()


def outside_compiled_code(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keep the compiler out of a function. The public `torch.compiler.disable` would load it at import."""
    return torch._disable_dynamo(function)


def reduced_parameters(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    """Return the parameters whose gradients DDP reduces, in the order of the reducer's indices."""
    parameters, _ = ddp._build_params_for_reducer()
    return parameters


def scale_default_bucket_size(ddp: DistributedDataParallel, fraction: float) -> None:
    """Shrink the buckets to this fraction of the default size, unless the user has chosen a size.

    A packed bucket then covers the layers that a dense one would, and overlaps with backward as early. It
    stays larger than DDP's first bucket. Newer releases of PyTorch read the size from `_bucket_config`.
    """
    if ddp.bucket_bytes_cap_default:
        default = vars(ddp).setdefault("_dense_bucket_bytes_cap", ddp.bucket_bytes_cap)
        ddp.bucket_bytes_cap = max(2 * dist._DEFAULT_FIRST_BUCKET_BYTES, int(default * fraction))
        if hasattr(ddp, "_bucket_config"):
            ddp._bucket_config = dataclasses.replace(
                ddp._bucket_config, bucket_bytes_cap=ddp.bucket_bytes_cap
            )


def replace_reducer(ddp: Any, tensors: Sequence[torch.Tensor]) -> Reducer:
    """Give DDP a new reducer, with no hook, over one tensor for each of `reduced_parameters`.

    DDP has no public way to do this: it sizes its buckets once, by the `numel()` of its parameters.
    """
    parameters, torch_sparse = ddp._build_params_for_reducer()
    torch_sparse = [sparse and p is tensor for sparse, p, tensor in zip(torch_sparse, parameters, tensors)]
    ddp.reducer._remove_autograd_hooks()
    ddp.reducer = ddp.logger = None  # The dense buckets are freed before the packed ones are allocated.
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(list(tensors), torch_sparse, names, ddp.static_graph)
    ddp._comm_hooks.clear()
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        # The new reducer must learn the graph as the old one did, in a first step that reduces at its end.
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    return ddp.reducer


def repeat_forward_preparation(ddp: DistributedDataParallel) -> None:
    """Tell a reducer that was made during a forward pass what DDP told the old one at the pass's start."""
    if ddp.require_backward_grad_sync:
        ddp.reducer.prepare_for_forward()


def mark_gradient_ready(reducer: Reducer, index: int) -> None:
    """Tell the reducer that its tensor at `index` has a gradient, as autograd would if it were in a graph."""
    reducer._autograd_hook(index)


def after_reduction(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of this backward pass, once the reducer has written the averages back.

    Call this from the last bucket's hook. The reducer queues its own final callback just after that hook, so
    ours is queued from another callback, which puts it last. Autograd has no public queue.
    """
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


class UnscalingOptimizer(torch.optim.Optimizer):
    """An optimizer to which GradScaler leaves the unscaling, as it does for PyTorch's fused optimizers.

    GradScaler itself refuses to unscale float16 gradients. For a class with this flag it sets two attributes
    around `step` instead, which the methods below read.
    """

    _step_supports_amp_scaling = True

    def _loss_scale(self) -> float:
        """Return the factor that the gradients still carry, which is 1 outside `GradScaler.step`."""
        scale = getattr(self, "grad_scale", None)
        return 1.0 if scale is None else float(scale)

    def _scaler_found_overflow(self) -> bool:
        """Return whether the GradScaler that is calling `step` has found inf or NaN in a gradient."""
        return bool(getattr(self, "found_inf", False))
