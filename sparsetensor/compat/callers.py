"""Recognises the few callers that need special treatment but offer no hook, by inspecting the call stack.

There are five: PyTorch's FSDP, the derivatives of `torch.func`, `Optimizer.load_state_dict`, safetensors and
`async_save`. Each function below says why its caller is here, and what happens if a new version of the
library goes unrecognised. `tests/compat/test_callers.py` fails when one of these callers is moved or renamed.

Do not add more callers: look for a hook instead. Stack frames are only read, and never modified.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import NamedTuple

import torch


class Caller(NamedTuple):
    """Describes how to find another library's code on the call stack.

    Attributes:
        modules: the modules that the code may be in.
        functions: the names that the calling function may have. If empty, any function matches.
        within: how many frames to search, starting at the sparsetensor function that asks. None means all.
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
    """Return whether PyTorch's FSDP is about to shard a module. It copies parameters whatever their class.

    If this detection fails, FSDP silently trains the model without its masks.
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
    """Return the inputs of each running `torch.func` derivative, and whether it uses forward mode.

    The transforms wrap their inputs in plain tensors, so no call on a wrapper reaches the library. If this
    detection fails, `grad`, `vjp` and `jacrev` silently return unmasked gradients.
    """
    running = ((frame.f_code.co_name, frame.f_locals) for frame in _frames_of(FUNC_GRAD))
    return [(variables.get(_DIFFERENTIATED[name]), name == _FORWARD_MODE) for name, variables in running]


OPTIMIZER_CAST = Caller(("torch.optim.optimizer",), ("_process_value_according_to_param_policy",), within=3)
OPTIMIZER_LOAD = Caller(("torch.optim.optimizer",), ("load_state_dict",))


def optimizer_that_loads() -> torch.optim.Optimizer | None:
    """Return the optimizer whose `load_state_dict` is calling to cast a state tensor, or else None.

    Optimizers have load hooks, but no global ones, and a run resumes before the library has seen its
    optimizer. If this detection fails, weights that were loaded dense do not get the run's masks back, and a
    SparsityWarning says that they will regrow. Loading packed state for a dense model also raises no error.
    """
    frames = _frames_of(OPTIMIZER_CAST) and _frames_of(OPTIMIZER_LOAD)
    return frames[0].f_locals["self"] if frames else None


SAFETENSORS_WRITER = Caller(("safetensors.torch",), within=3)


def is_safetensors_writer() -> bool:
    """Return whether safetensors is turning an address into a pointer, through which it will only read.

    That conversion does not go through `__torch_function__`. If this detection fails, saving raises an error.
    """
    return bool(_frames_of(SAFETENSORS_WRITER))


ASYNC_SAVE = Caller(("torch.distributed.checkpoint._state_dict_stager",), within=3)


def is_async_save() -> bool:
    """Return whether `torch.distributed.checkpoint.async_save` is copying a state dict to the CPU.

    `async_save` recognises a wrapper subclass by an address of 0. It then creates another wrapper on the CPU
    with `new_empty`, and copies the attributes to it. If this detection fails, saving raises an error.
    """
    return bool(_frames_of(ASYNC_SAVE))


class UsersLine(NamedTuple):
    """A line of the user's code. Passing `stack_level` to `warnings.warn` attributes the warning to it."""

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
