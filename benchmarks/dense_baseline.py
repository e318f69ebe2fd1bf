"""The dense peer: a model whose linear layers each take the fastest way that stock torch has on this CPU.

The ways are timed once for each shape, dtype and number of tokens, with or without backward.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .timing import compare

Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]

# By (weight shape, weight strides, dtype, tokens, training): the name of the way that won.
CHOSEN: dict[tuple[Any, ...], str] = {}
_PREPACKED = "oneDNN, prepacked"
# A generating model's weights come from memory, so the timed ones must not fit in the cache.
_COLD_BYTES = 128 * 2**20


def _onednn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _ThreeProducts(torch.autograd.Function):
    """A linear layer whose three products all go by one function, in one dtype."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, linear: Linear, dtype: Any
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.linear, ctx.dtype = linear, dtype or x.dtype
        return linear(x.to(ctx.dtype), weight.to(ctx.dtype), bias if bias is None else bias.to(ctx.dtype)).to(
            x.dtype
        )

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        x, weight = (tensor.to(ctx.dtype) for tensor in ctx.saved_tensors)
        rows, inputs = grad.to(ctx.dtype).flatten(0, -2), x.flatten(0, -2)
        grad_x = ctx.linear(rows, weight.t(), None).view(x.shape)
        if weight.is_contiguous():
            grad_weight = ctx.linear(rows.t(), inputs.t(), None)
        else:  # In the parameter's own layout.
            grad_weight = ctx.linear(inputs.t(), rows.t(), None).t()
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None


def _by(linear: Linear, dtype: torch.dtype | None = None) -> Linear:
    return lambda x, weight, bias: _ThreeProducts.apply(x, weight, bias, linear, dtype)


_WAYS: dict[str, Linear] = {
    "default": F.linear,
    "oneDNN": _by(_onednn),
    "through float32": _by(F.linear, torch.float32),
    "oneDNN, through float32": _by(_onednn, torch.float32),
    _PREPACKED: _onednn,
}


def _prepared(way: str, weight: torch.Tensor, tokens: int) -> torch.Tensor:
    return (
        torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), tokens)
        if way == _PREPACKED
        else weight
    )


def _trial(way: str, weights: list[torch.Tensor], tokens: int, training: bool) -> Callable[[], None]:
    x = weights[0].new_ones(tokens, weights[0].shape[1], requires_grad=training)
    grad = weights[0].new_ones(tokens, len(weights[0]))
    weights = [_prepared(way, weight, tokens) for weight in weights]

    def run() -> None:
        with torch.set_grad_enabled(training):
            for weight in weights:
                out = _WAYS[way](x, weight, None)
                if training:
                    torch.autograd.grad(out, (x, weight), grad)

    return run


def _small_seconds(way: str, dtype: torch.dtype, tokens: int, training: bool) -> float | None:
    """For a small layer, which shows a hopeless way without a long wait. None if torch lacks the way."""
    try:
        run = _trial(
            way, [torch.ones(384, 384, dtype=dtype, requires_grad=training)], min(tokens, 128), training
        )
        run()
    except (RuntimeError, AttributeError):
        return None
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _choose(weight: torch.Tensor, tokens: int, training: bool) -> str:
    ways = [
        way
        for way in _WAYS
        if (weight.itemsize == 2 or "float32" not in way) and not (training and way == _PREPACKED)
    ]
    small = {way: seconds for way in ways if (seconds := _small_seconds(way, weight.dtype, tokens, training))}
    copies = 1 if training or tokens > 32 else min(-(-_COLD_BYTES // weight.nbytes), 256)
    weights = [weight.detach().clone().requires_grad_(training) for _ in range(copies)]
    hopeful = [way for way, seconds in small.items() if seconds < 10 * min(small.values())]
    timings = compare({way: _trial(way, weights, tokens, training) for way in hopeful}, rounds=3, turn=0.005)
    # The default wins a tie, since the others' wrappers cost more in a model than here.
    return min(timings, key=lambda way: min(timings[way].samples) * (0.97 if way == "default" else 1))


def _forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    if torch.is_autocast_enabled("cpu") or type(module.weight) is not nn.Parameter:  # It may be packed since.
        return type(module).forward(module, x)
    weight = module.weight if isinstance(module, nn.Linear) else module.weight.t()
    tokens, training = x.numel() // x.shape[-1], torch.is_grad_enabled()
    key = weight.shape, weight.stride(), weight.dtype, tokens, training
    way = CHOSEN.get(key) or CHOSEN.setdefault(key, _choose(weight, tokens, training))
    if way == _PREPACKED:
        if tokens not in module.prepacked:
            module.prepacked[tokens] = _prepared(way, weight, tokens)
        weight = module.prepacked[tokens]
    return _WAYS[way](x, weight, module.bias)


def at_its_fastest(model: nn.Module) -> nn.Module:
    """The model itself, changed in place. On a GPU, torch's default is the fastest."""
    for module in model.modules():
        if (
            type(module).__name__ in ("Linear", "Conv1D")
            and type(module.weight) is nn.Parameter
            and module.weight.is_cpu
        ):
            module.forward, module.prepacked = partial(_forward, module), {}
    return model


def ways_of(model: nn.Module, *, training: bool) -> str:
    """The ways that the model's layers have taken, for a table."""
    shapes = {(*sorted(p.shape), p.dtype) for p in model.parameters()}
    won = {
        way
        for (shape, _, dtype, _, trains), way in CHOSEN.items()
        if trains == training and (*sorted(shape), dtype) in shapes
    }
    return "; ".join(sorted(won)) or "default"


def autocast_is_usable(device: torch.device) -> bool:
    """Without bfloat16 instructions, a CPU takes minutes for a step under autocast."""
    if device.type != "cpu":
        return True
    narrow, wide = (_small_seconds("default", dtype, 128, True) for dtype in (torch.bfloat16, torch.float32))
    return narrow is not None and wide is not None and narrow < 3 * wide
