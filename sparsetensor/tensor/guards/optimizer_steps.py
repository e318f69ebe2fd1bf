"""Tells an optimizer's update, which may drop nonzeros silently, from writes in its closure or step hooks.

An update is expected to drop whatever lands on pruned positions, so it must not warn, while the user's own
writes must. The update is all of `step` except the closure and the step hooks. A global hook gives each
optimizer an innermost pair of step hooks, which track whether the current thread is inside an update.

No hook runs when a step raises an exception. So the record of a step is the dict of the step's keywords, and
this module references it only weakly: the record disappears with the step's frame. A program that stores the
exception keeps that frame alive, and gets no warning about dropped nonzeros on that thread until it releases
the exception.

The global hook also converts packed optimizer state to its parameter's memory format.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import TypeVar

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ...compat.torch_private import never_compiled, no_torch_function, set_innermost_step_hooks
from ..packing import rearrange
from ..tables import Args, Kwargs
from ..view import PackedView, wrap_like

_Result = TypeVar("_Result")


class _Step(dict[str, object]):
    """The keyword arguments of one call of `step`, which are also the record of that call."""

    def __init__(self, kwargs: Kwargs) -> None:
        super().__init__(kwargs)
        self._exception_ids_at_start = _current_exception_ids()

    def is_running(self) -> bool:
        """Return False if an exception has appeared since the step began.

        A traceback keeps a failed step's frame alive, so the weak reference alone does not show the step's
        end.
        """
        return _current_exception_ids() == self._exception_ids_at_start


def _current_exception_ids() -> tuple[int, int]:
    """Identify the exception that is being handled, and the last that an interactive session has shown."""
    return id(sys.exception()), id(sys.__dict__.get("last_traceback"))


class _Steps(threading.local):
    """The steps that this thread has begun, outermost first. One optimizer's step may call another's."""

    begun: tuple["weakref.ref[_Step]", ...] = ()


_steps = _Steps()


def in_optimizer_update() -> bool:
    """Return whether an optimizer is updating its parameters on this thread."""
    return any((step := reference()) is not None and step.is_running() for reference in _steps.begun)


@cache
def watch_optimizer_steps() -> None:
    """Register the global step hook. This is called for the first packed parameter, and not at import."""
    register_optimizer_step_pre_hook(_before_step)


@never_compiled
def _before_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _match_memory_formats(optimizer)
        # An optimizer's own hooks run after the global ones, so the new hooks already apply to this step.
        set_innermost_step_hooks(optimizer, _begin_update, _end_update)


@never_compiled
def _begin_update(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    if torch.compiler.is_dynamo_compiling():
        return None
    closure = kwargs.get("closure", args[-1] if len(args) == 2 else None)  # args[0] is the optimizer.
    if callable(closure):
        if not _has_packed_parameters(optimizer):
            return None  # The update writes to no packed parameter, so it needs no record.
        if "closure" in kwargs:
            kwargs = {**kwargs, "closure": _outside_the_update(closure)}
        else:
            args = optimizer, _outside_the_update(closure)
    step = _Step(kwargs)
    _steps.begun = (*(reference for reference in _steps.begun if reference() is not None), weakref.ref(step))
    return args, step


@never_compiled
def _end_update(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    """Mark the step as ended explicitly, because something may keep its frame alive."""
    if not torch.compiler.is_dynamo_compiling():
        _steps.begun = tuple(reference for reference in _steps.begun if reference() is not kwargs)


def _match_memory_formats(optimizer: Optimizer) -> None:
    """Put packed state into its parameter's memory order. Otherwise every update would make dense copies.

    The orders differ after `model.to(memory_format=...)`, or after resuming a run that used another format.
    """
    for parameter, state in getattr(optimizer, "state", {}).items():
        if not (isinstance(parameter, PackedView) and parameter._order and isinstance(state, dict)):
            continue
        for key, value in state.items():
            if isinstance(value, PackedView) and value._order and value._order != parameter._order:
                with no_torch_function():
                    if value.shape == parameter.shape and not value.requires_grad:
                        state[key] = wrap_like(parameter, rearrange(value, parameter.stride()))


def _has_packed_parameters(optimizer: Optimizer) -> bool:
    return any(isinstance(p, PackedView) for group in optimizer.param_groups for p in group["params"])


def _outside_the_update(closure: Callable[..., _Result]) -> Callable[..., _Result]:
    """Wrap a closure so that its writes do not count as part of the optimizer's update."""

    @wraps(closure)
    def call(*args: object, **kwargs: object) -> _Result:
        begun, _steps.begun = _steps.begun, ()
        result = closure(*args, **kwargs)
        _steps.begun = begun  # After an exception the steps are over, so this needs no `finally`.
        return result

    return call
