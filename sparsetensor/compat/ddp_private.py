"""Every private name of DDP that packed buckets need. `obstacle` says whether they are all still there."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OF_DDP = (
    "_build_params_for_reducer",
    "_build_debug_param_to_name_mapping",
    "_ddp_init_helper",
    "_comm_hooks",
    "_has_rebuilt_buckets",
    "_delay_all_reduce_params",
    "_use_python_reducer",
    "bucket_bytes_cap_default",
)
_OF_REDUCER = ("_autograd_hook", "_remove_autograd_hooks", "_set_static_graph", "prepare_for_backward")


def obstacle(ddp: Any) -> str | None:
    """Why this DDP's reducer cannot be given stand-ins, if it cannot."""
    missing = [name for name in _OF_DDP if not hasattr(ddp, name)]
    missing += [name for name in _OF_REDUCER if not hasattr(dist.Reducer, name)]
    if missing:
        return f"torch {torch.__version__} lacks DDP's {missing[0]}"
    options = {
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        "skip_all_reduce_unused_params": getattr(ddp, "skip_all_reduce_unused_params", False),
        "the compiler's Python reducer": ddp._use_python_reducer,
        "an optimizer in backward": any(hasattr(p, "_in_backward_optimizers") for p in ddp.parameters()),
    }
    return next((f"DDP uses {option}" for option, used in options.items() if used), None)


def has_comm_hook(ddp: Any) -> bool:
    return bool(getattr(ddp, "_comm_hooks", None))


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is running."""
    return DistributedDataParallel._get_active_ddp_module()


def outside_compiled_code(function: _Function) -> _Function:
    """`torch.compiler.disable`, without loading the compiler at import."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def reduced_parameters(ddp: Any) -> list[torch.Tensor]:
    return ddp._build_params_for_reducer()[0]


def scale_default_bucket_size(ddp: Any, fraction: float) -> None:
    """So that a bucket covers the layers that it would if dense, and overlaps with backward as early."""
    if ddp.bucket_bytes_cap_default:
        default = vars(ddp).setdefault("_dense_bucket_bytes_cap", ddp.bucket_bytes_cap)
        ddp.bucket_bytes_cap = max(2 * dist._DEFAULT_FIRST_BUCKET_BYTES, int(default * fraction))
        if hasattr(ddp, "_bucket_config"):
            ddp._bucket_config = dataclasses.replace(
                ddp._bucket_config, bucket_bytes_cap=ddp.bucket_bytes_cap
            )


def replace_reducer(ddp: Any, stand_ins: Sequence[torch.Tensor]) -> Any:
    """Give DDP a new reducer, with no hook, over one tensor for each of `reduced_parameters`."""
    parameters, torch_sparse = ddp._build_params_for_reducer()
    torch_sparse = [
        sparse and p is stand_in for sparse, p, stand_in in zip(torch_sparse, parameters, stand_ins)
    ]
    ddp.reducer._remove_autograd_hooks()
    ddp.reducer = ddp.logger = None  # The dense buckets go before the packed ones come.
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(list(stand_ins), torch_sparse, names, ddp.static_graph)
    ddp._comm_hooks.clear()
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    return ddp.reducer


def gradient_is_ready(reducer: Any, index: int) -> None:
    """What autograd would tell the reducer, if the stand-in were in the graph."""
    reducer._autograd_hook(index)


def after_reduction(callback: Callable[[], None]) -> None:
    """Call it from the last bucket's hook. The reducer queues its own final callback just after that."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))
