"""A short trial run that checks whether an optimizer is elementwise, and so may run on flat kept values.

`OnValues`, `HostOffload` and `fully_shard` hide a weight's shape and its pruned entries from the optimizer.
This changes the results of an optimizer that factors a matrix, or takes a mean or a norm. So the trial trains
a few small weights twice: once dense and masked, and once in the form that the optimizer will see. The two
results must agree.
"""

import copy
import math
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from ..tensor import SparseTensor

# The first weight is large enough for optimizers that factor or quantize only large weights.
_SHAPES = ((192, 160), (24, 16), (16,))
_DENSITY = 0.3
# A trial in parts cuts the first weight's values after this many. Both parts are large enough to be
# quantized.
BUCKET_SIZE = 5120
# RAdam changes its rule after five steps, and Lookahead after six.
_STEPS = 7
# How much the two runs may differ, relative to a weight's total change. Quantized state needs a loose
# tolerance, because it is rounded in blocks, and the two runs have different blocks.
_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-3, 0.5
# The trial cannot judge these optimizers. They may factor only matrices that are larger than the trial's,
# start to precondition only after its last step, or need gigabytes to run it.
_REFUSED_BY_NAME = ("adafactor", "came", "galore", "kron", "shampoo", "soap")

# The inner optimizers of each `WrappingOptimizer`. The wrapper has run the trial for them.
already_tried: WeakSet[Optimizer] = WeakSet()
_is_running = ContextVar("is_running", default=False)


class Mode(NamedTuple):
    """A way of running an optimizer on the kept values.

    Attributes:
        name: the mode's name in the error message.
        make: takes parameter groups, and returns the optimizer that steps them.
        hold: takes a matrix and its mask, and returns the tensor that the optimizer sees in this mode.
        advice: the end of the error message, which says what to do instead.
    """

    name: str
    make: Callable[[list[dict[str, Any]]], Optimizer]
    hold: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = SparseTensor.from_dense
    advice: str = "give it the model's parameters directly"


class _Result(NamedTuple):
    """The change of each weight during a trial run, and the optimizer that was used."""

    changes: list[torch.Tensor]
    optimizer: Optimizer


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter group without its parameters."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def distinct(groups: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the first of each set of groups that would get the same trial, since only their rates differ."""
    found: dict[str, dict[str, Any]] = {}
    for group in groups:
        if group["params"]:
            options = {
                key: value for key, value in options_of(group).items() if key not in ("lr", "initial_lr")
            }
            found.setdefault(repr(options), group)
    return list(found.values())


def check_elementwise(
    kind: type[Optimizer], arguments: dict[str, Any], group: dict[str, Any], device: torch.device, mode: Mode
) -> None:
    """Raise ValueError unless the optimizer gives the same result in `mode` as on masked dense weights.

    The optimizer is `kind(..., **arguments)`, with the options of the parameter group `group`.
    """
    # The trial creates a wrapper itself, which must not start another trial.
    if _is_running.get() or device.type == "meta":
        return
    given = ", ".join(f"{key}={value!r}" for key, value in arguments.items() if isinstance(value, bool))
    refusal = ValueError(
        f"{kind.__name__} does not treat a matrix as a flat list of values{given and f', with {given}'}. "
        f"It is not elementwise, so {mode.name} would change its results: {mode.advice}"
    )
    if any(name in kind.__name__.lower() for name in _REFUSED_BY_NAME):
        raise refusal
    dense = Mode("the reference", partial(kind, **arguments), hold=torch.mul)
    running = _is_running.set(True)
    try:
        expected, actual = (_run_trial(one, options_of(group), device) for one in (dense, mode))
    except Exception as error:
        refusal.add_note(f"A trial on small weights has failed: {error!r}")
        raise refusal from error
    finally:
        _is_running.reset(running)
    if not _agree(actual, expected):
        raise refusal


def float32_keys(kind: type[Optimizer], arguments: dict[str, Any], device: torch.device) -> set[str]:
    """Return the keys of the state that the optimizer keeps in float32 even for a 16-bit parameter."""
    weight = nn.Parameter(torch.ones(2, 2, dtype=torch.bfloat16, device=device))
    weight.grad = torch.ones_like(weight)
    optimizer = kind([weight], **arguments)
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    return {
        key
        for key, value in optimizer.state[weight].items()
        if getattr(value, "dtype", None) is torch.float32
    }


def _run_trial(mode: Mode, options: dict[str, Any], device: torch.device) -> _Result:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    def held(tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return mode.hold(tensor, mask) if tensor.dim() > 1 else tensor.clone()

    def dense(weight: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if weight.shape == mask.shape:
            return weight.to_dense()
        return weight.new_zeros(mask.shape).masked_scatter_(mask, weight)

    masks = [(noise(*shape).erf().abs() < _DENSITY) | (len(shape) == 1) for shape in _SHAPES]
    starts, trends = ([noise(*mask.shape) * mask * scale for mask in masks] for scale in (0.1, 0.5))
    weights = [nn.Parameter(held(start, mask)) for start, mask in zip(starts, masks)]
    # A schedule may start from a learning rate of zero, at which any optimizer would pass.
    group = copy.deepcopy(options) | {"params": weights} | ({"lr": 0.01} if "lr" in options else {})
    with (
        torch.no_grad(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.compiler.set_stance("force_eager"),
    ):
        optimizer = mode.make([group])
        for step in range(_STEPS):
            for weight, mask, trend in zip(weights, masks, trends):
                # Each row's scale varies, since Adam would cancel a factor that is the same in every step.
                scales = noise(len(mask), *[1] * (mask.dim() - 1)).mul(0.5).exp()
                grad = (trend + noise(*mask.shape) * mask) * scales
                weight.grad = held(_nearly_orthogonal(grad, dense(weight, mask)) if step % 2 else grad, mask)
            optimizer.step()
            for weight, mask in zip(weights, masks):
                if type(weight) is nn.Parameter and weight.shape == mask.shape:
                    weight.masked_fill_(~mask, 0)
        return _Result([dense(w, mask) - start for w, mask, start in zip(weights, masks, starts)], optimizer)


def _nearly_orthogonal(grad: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Make the gradient nearly orthogonal to the weight's rows, as a following normalisation layer does.

    AdamP and SGDP depend on a weight's rows only for such gradients.
    """
    unit = F.normalize(weight, dim=-1)
    rest = grad - unit * (grad * unit).sum(-1, keepdim=True)
    return rest + unit * rest.norm(dim=-1, keepdim=True) * 0.09 / math.sqrt(weight.shape[-1])


def _agree(actual: _Result, expected: _Result) -> bool:
    """Compare the weights' changes, and the floats that an optimizer such as Prodigy keeps in its group."""
    ours, theirs = actual.optimizer.param_groups[0], expected.optimizer.param_groups[0]
    for weight, change, right in zip(theirs["params"], actual.changes, expected.changes):
        is_quantized = any(map(_is_quantized, expected.optimizer.state.get(weight, {}).values()))
        tolerance = _QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE
        if not (change - right).norm() <= tolerance * right.norm():
            return False
    numbers = {key: value for key, value in theirs.items() if isinstance(value, float)}
    return all(math.isclose(ours.get(key, math.nan), x, rel_tol=_TOLERANCE) for key, x in numbers.items())


def _is_quantized(state: object) -> bool:
    if not isinstance(state, torch.Tensor) or not state.dim():
        return False
    return type(state) is not torch.Tensor or not state.is_floating_point()
