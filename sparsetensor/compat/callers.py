"""The callers that are recognised on the stack, because their libraries have no hook that announces them.

Add none: look for a hook. Each case says why it is here and what happens if it is missed, and
`tests/compat/test_callers.py` fails when its library moves. Frames are only ever read.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import NamedTuple

import torch


class Caller(NamedTuple):
    """Where another library's code is found on the stack.

    Attributes:
        modules: the modules that its code may be in.
        functions: the names that its function may have. If there are none, any function will do.
        within: how many frames are searched, from the function of ours that asks. None means all.
    """

    modules: tuple[str, ...]
    functions: tuple[str, ...] = ()
    within: int | None = None


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield this frame and then those that called it. This is the library's only walk of the stack."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _frames_of(caller: Caller) -> list[FrameType]:
    """Return the caller's running frames, innermost first."""
    found: list[FrameType] = []
    if sys.modules.keys().isdisjoint(caller.modules):
        return found
    for frame in islice(_stack(sys._getframe(2)), caller.within):
        if frame.f_globals.get("__name__") in caller.modules and (
            not caller.functions or frame.f_code.co_name in caller.functions
        ):
            found.append(frame)
    return found


FSDP_SETUP = Caller(
    ("torch.distributed.fsdp._init_utils", "torch.distributed.fsdp._fully_shard._fsdp_init"), within=3
)


def is_fsdp_setup() -> bool:
    """Return whether stock FSDP is about to shard a module. It copies parameters without asking their class.

    If this is missed, FSDP trains the model without its masks, and nothing says so.
    """
    return bool(_frames_of(FSDP_SETUP))


_FORWARD_MODE = "_jvp_with_argnums"
# For each transform of torch.func, the variable that holds the inputs that it differentiates.
_DIFFERENTIATED = {
    "grad_and_value_impl": "diff_args",
    "_vjp_with_argnums": "diff_primals",
    _FORWARD_MODE: "flat_primals",
}
FUNC_GRAD = Caller(("torch._functorch.eager_transforms",), tuple(_DIFFERENTIATED))


def inputs_of_func_grad() -> list[tuple[object, bool]]:
    """Return the inputs of each running derivative of `torch.func`, and whether that is in forward mode.

    Its wrappers are plain tensors, so no call on them reaches the library. If this is missed, the gradients
    that `grad`, `vjp` and `jacrev` return are not masked, and nothing says so.
    """
    running = ((frame.f_code.co_name, frame.f_locals) for frame in _frames_of(FUNC_GRAD))
    return [(variables.get(_DIFFERENTIATED[name]), name == _FORWARD_MODE) for name, variables in running]


OPTIMIZER_CAST = Caller(("torch.optim.optimizer",), ("_process_value_according_to_param_policy",), within=3)
OPTIMIZER_LOAD = Caller(("torch.optim.optimizer",), ("load_state_dict",))


def optimizer_that_loads() -> torch.optim.Optimizer | None:
    """Return the optimizer whose `load_state_dict` is casting a piece of state, if that is the caller.

    An optimizer has load hooks, but no global ones, and a run resumes before the library has seen its
    optimizer. If this is missed, weights that were loaded dense do not get the run's masks back, and a
    SparsityWarning says that they will regrow. Packed state for a dense model is no longer refused.
    """
    frames = _frames_of(OPTIMIZER_CAST) and _frames_of(OPTIMIZER_LOAD)
    return frames[0].f_locals["self"] if frames else None


SAFETENSORS_WRITER = Caller(("safetensors.torch",), within=3)


def is_safetensors_writer() -> bool:
    """Return whether safetensors is turning an address into a pointer, through which it will only read.

    It takes no part in `__torch_function__`. If this is missed, saving raises an error.
    """
    return bool(_frames_of(SAFETENSORS_WRITER))


ASYNC_SAVE = Caller(("torch.distributed.checkpoint._state_dict_stager",), within=3)


def is_async_save() -> bool:
    """Return whether `torch.distributed.checkpoint.async_save` is copying a state dict to the host.

    It knows a wrapper subclass by an address of 0, asks `new_empty` for another on the CPU, and gives that
    one copies of the attributes. If this is missed, saving raises an error.
    """
    return bool(_frames_of(ASYNC_SAVE))


class UsersLine(NamedTuple):
    """A place in the user's code. `stack_level` leads `warnings.warn` there."""

    stack_level: int
    file: str
    number: int


def users_line() -> UsersLine:
    """Return the nearest line on the stack that is outside this library and PyTorch, for a warning."""
    for level, frame in enumerate(_stack(sys._getframe(1)), start=1):
        line = UsersLine(level, frame.f_code.co_filename, frame.f_lineno)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("sparsetensor", "torch"):
            break
    return line
