"""The private PyTorch names that data-parallel training needs: DDP's, and one protocol of GradScaler.

The reason for each name is given here, and `tests/compat/test_ddp_private.py` fails if PyTorch moves one. At
run time, `why_buckets_stay_dense` checks that DDP's names exist before any of them is used.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_DDP_NAMES = (
    "_build_params_for_reducer",  # Lists the reduced parameters, in the order of the reducer's indices.
    "_build_debug_param_to_name_mapping",  # Returns the names that the reducer's errors use.
    "_ddp_init_helper",  # Builds a reducer over any tensors, with the options that DDP was given.
    "_comm_hooks",  # The list of hooks that is pickled with DDP, although a copy runs none of them.
    "_has_rebuilt_buckets",  # A new reducer must regroup its buckets after its first step too.
    "_delay_all_reduce_params",  # These parameters bypass the reducer.
    "_use_python_reducer",  # If this is set, all parameters bypass the reducer.
    "bucket_bytes_cap_default",  # Whether the user left the bucket size at its default.
)
_REDUCER_NAMES = (
    "_autograd_hook",  # Marks a gradient as ready, which autograd does only for tensors in the graph.
    "_remove_autograd_hooks",  # Stops the old reducer, which would otherwise keep reducing.
    "_set_static_graph",  # DDP passes `static_graph=True` to its first reducer only.
    "prepare_for_forward",  # A reducer that is made during a forward pass has missed this call.
    "prepare_for_backward",  # Receives the outputs whose graph is searched for unused parameters.
)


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
        # This attribute is the only sign that an optimizer steps during backward.
        "an optimizer in backward": any(hasattr(p, "_in_backward_optimizers") for p in ddp.parameters()),
    }
    return next((f"DDP uses {option}" for option, used in options.items() if used), None)


class _Refusal:
    """Stands in for a list, and raises when it is read."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __iter__(self) -> NoReturn:
        raise RuntimeError(self._message)


def refuse_ddp(module: torch.nn.Module, message: str) -> None:
    """Make DDP's constructor raise for this module. It starts by reading the names that it is to ignore."""
    vars(module).setdefault("_ddp_params_and_buffers_to_ignore", _Refusal(message))


def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    """Return whether a communication hook is registered. Replacing the reducer would silently drop it."""
    # Only the logger is reliable. A copy of the wrapper lists hooks in `_comm_hooks` that it does not run.
    return bool(ddp._get_ddp_logging_data().get("comm_hook"))


def list_comm_hook(ddp: DistributedDataParallel, hook: Callable[..., object], state: object) -> None:
    """Record this hook in DDP's list instead of the hook that really runs, which cannot be pickled."""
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

    A packed bucket then covers the same layers as a dense bucket, so communication starts to overlap with
    backward just as early. The size stays above that of DDP's first bucket. Newer releases of PyTorch read
    the size from `_bucket_config`.
    """
    if ddp.bucket_bytes_cap_default:
        default = vars(ddp).setdefault("_dense_bucket_bytes_cap", ddp.bucket_bytes_cap)
        ddp.bucket_bytes_cap = max(2 * dist._DEFAULT_FIRST_BUCKET_BYTES, int(default * fraction))
        if hasattr(ddp, "_bucket_config"):
            ddp._bucket_config = dataclasses.replace(
                ddp._bucket_config, bucket_bytes_cap=ddp.bucket_bytes_cap
            )


def replace_reducer(ddp: Any, tensors: Sequence[torch.Tensor]) -> "dist.Reducer":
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
    """Call `prepare_for_forward` on a reducer that was created in the middle of a forward pass."""
    if ddp.require_backward_grad_sync:
        ddp.reducer.prepare_for_forward()


def mark_gradient_ready(reducer: Any, index: int) -> None:
    """Tell the reducer that its tensor at `index` has a gradient, as autograd would if it were in a graph."""
    reducer._autograd_hook(index)


def after_reduction(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of this backward pass, after the reducer has written the averages back.

    Call this from the last bucket's hook. The reducer queues its own final callback just after that hook. To
    run later still, `callback` is queued from inside another callback. Autograd has no public way to queue
    one.
    """
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


class UnscalingOptimizer(torch.optim.Optimizer):
    """An optimizer that unscales gradients itself under GradScaler, as PyTorch's fused optimizers do.

    GradScaler refuses to unscale float16 gradients. For an optimizer with `_step_supports_amp_scaling`, it
    instead sets the attributes `grad_scale` and `found_inf` during `step`, which the methods below read.
    """

    _step_supports_amp_scaling = True

    def _loss_scale(self) -> float:
        """Return the factor that the gradients still carry, which is 1 outside `GradScaler.step`."""
        scale = getattr(self, "grad_scale", None)
        return 1.0 if scale is None else float(scale)

    def _scaler_found_overflow(self) -> bool:
        """Return whether the GradScaler that is calling `step` has found inf or NaN in a gradient."""
        return bool(getattr(self, "found_inf", False))
