"""The dense baseline: a model whose linear layers each take the fastest product that stock torch has here.

The products are timed once for each shape, dtype and number of tokens, with or without backward.
"""

import enum
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import FunctionCtx

from .timing import Timed, compare

Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
_Module = TypeVar("_Module", bound=nn.Module)


class Product(enum.StrEnum):
    """One of stock torch's implementations of a linear layer. The value is its name in a table's title."""

    DEFAULT = "default"
    ONEDNN = "oneDNN"
    THROUGH_FLOAT32 = "through float32"
    ONEDNN_THROUGH_FLOAT32 = "oneDNN, through float32"
    PREPACKED = "oneDNN, prepacked"


class Call(NamedTuple):
    """All that decides which product is the fastest for a call of a layer."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    tokens: int
    training: bool


FASTEST: dict[Call, Product] = {}
# A generating model's weights come from memory, so the timed ones must not fit in the cache.
_COLD_BYTES = 128 * 2**20


def _onednn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _ThreeProducts(torch.autograd.Function):
    """A linear layer whose three products all go by one function, in one dtype."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        linear: Linear,
        dtype: torch.dtype | None,
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.linear, ctx.dtype = linear, dtype or x.dtype
        return linear(x.to(ctx.dtype), weight.to(ctx.dtype), bias if bias is None else bias.to(ctx.dtype)).to(
            x.dtype
        )

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = (tensor.to(ctx.dtype) for tensor in ctx.saved_tensors)
        rows, inputs = grad.to(ctx.dtype).flatten(0, -2), x.flatten(0, -2)
        grad_x = ctx.linear(rows, weight.t(), None).view(x.shape)
        if weight.is_contiguous():
            grad_weight = ctx.linear(rows.t(), inputs.t(), None)
        else:  # In the parameter's own layout.
            grad_weight = ctx.linear(inputs.t(), rows.t(), None).t()
        _, _, bias_needs_grad, *_ = ctx.needs_input_grad
        return grad_x, grad_weight, rows.sum(0) if bias_needs_grad else None, None, None


def _differentiable(linear: Linear, dtype: torch.dtype | None = None) -> Linear:
    """Return a linear function whose forward and backward both call `linear`, in `dtype` if one is given."""
    return lambda x, weight, bias: _ThreeProducts.apply(x, weight, bias, linear, dtype)


_FUNCTIONS: dict[Product, Linear] = {
    Product.DEFAULT: F.linear,
    Product.ONEDNN: _differentiable(_onednn),
    Product.THROUGH_FLOAT32: _differentiable(F.linear, torch.float32),
    Product.ONEDNN_THROUGH_FLOAT32: _differentiable(_onednn, torch.float32),
    Product.PREPACKED: _onednn,
}


def _weight_for(product: Product, weight: torch.Tensor, tokens: int) -> torch.Tensor:
    """Return the weight in the layout that the product takes."""
    if product is Product.PREPACKED:
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), tokens)
    return weight


def _trial(product: Product, weights: list[torch.Tensor], tokens: int, *, training: bool) -> Timed:
    """Return a call that multiplies by each of the weights, and in training also runs backward."""
    outputs, inputs = weights[0].shape
    x = weights[0].new_ones(tokens, inputs, requires_grad=training)
    grad = weights[0].new_ones(tokens, outputs)
    weights = [_weight_for(product, weight, tokens) for weight in weights]

    def run() -> None:
        with torch.set_grad_enabled(training):
            for weight in weights:
                out = _FUNCTIONS[product](x, weight, None)
                if training:
                    torch.autograd.grad(out, (x, weight), grad)

    return run


def _small_layer_seconds(
    product: Product, dtype: torch.dtype, tokens: int, *, training: bool
) -> float | None:
    """Time a small layer, which shows a hopeless product quickly. Return None if torch lacks it."""
    try:
        weight = torch.ones(384, 384, dtype=dtype, requires_grad=training)
        run = _trial(product, [weight], min(tokens, 128), training=training)
        run()
    except (RuntimeError, AttributeError):
        return None
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _find_fastest(weight: torch.Tensor, tokens: int, *, training: bool) -> Product:
    """Time the products that can serve this call, and return the fastest."""
    widening = (Product.THROUGH_FLOAT32, Product.ONEDNN_THROUGH_FLOAT32)
    small = {
        product: seconds
        for product in Product
        if (weight.itemsize == 2 or product not in widening)
        and not (training and product is Product.PREPACKED)
        and (seconds := _small_layer_seconds(product, weight.dtype, tokens, training=training))
    }
    copies = 1 if training or tokens > 32 else min(-(-_COLD_BYTES // weight.nbytes), 256)
    weights = [weight.detach().clone().requires_grad_(training) for _ in range(copies)]
    hopeful = [product for product, seconds in small.items() if seconds < 10 * min(small.values())]
    trials = {product.value: _trial(product, weights, tokens, training=training) for product in hopeful}
    timings = compare(trials, rounds=3, turn_seconds=0.005)
    # The default wins a tie, since the others' wrappers cost more in a model than here.
    return min(
        hopeful, key=lambda one: min(timings[one.value].samples) * (0.97 if one is Product.DEFAULT else 1)
    )


def _forward(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Run a linear layer by its fastest product, which the first such call finds."""
    if torch.is_autocast_enabled("cpu") or type(module.weight) is not nn.Parameter:  # It may be packed since.
        return type(module).forward(module, x)
    weight = module.weight if isinstance(module, nn.Linear) else module.weight.t()
    tokens, training = x.numel() // x.shape[-1], torch.is_grad_enabled()
    # A plain tuple finds the `Call` that equals it, and is quicker to make.
    key = weight.shape, weight.stride(), weight.dtype, tokens, training
    product = FASTEST.get(key) or FASTEST.setdefault(
        Call(*key), _find_fastest(weight, tokens, training=training)
    )
    if product is Product.PREPACKED:
        if tokens not in module.prepacked:
            module.prepacked[tokens] = _weight_for(product, weight, tokens)
        weight = module.prepacked[tokens]
    return _FUNCTIONS[product](x, weight, module.bias)


def use_fastest_products(model: _Module) -> _Module:
    """Change the model's dense linear layers in place, and return it. A GPU keeps torch's default product."""
    for module in model.modules():
        if (
            type(module).__name__ in ("Linear", "Conv1D")
            and type(module.weight) is nn.Parameter
            and module.weight.is_cpu
        ):
            module.forward, module.prepacked = partial(_forward, module), {}
    return model


def products_taken(model: nn.Module, *, training: bool) -> str:
    """Return the names of the products that the model's layers have taken, for a table's title."""
    shapes = {(*sorted(p.shape), p.dtype) for p in model.parameters()}
    taken = {
        product.value
        for call, product in FASTEST.items()
        if call.training == training and (*sorted(call.shape), call.dtype) in shapes
    }
    return "; ".join(sorted(taken)) or Product.DEFAULT.value


def autocast_is_usable(device: torch.device) -> bool:
    """Return False on a CPU without bfloat16 instructions, where a step under autocast takes minutes."""
    if device.type != "cpu":
        return True
    narrow, wide = (
        _small_layer_seconds(Product.DEFAULT, dtype, tokens=128, training=True)
        for dtype in (torch.bfloat16, torch.float32)
    )
    return narrow is not None and wide is not None and narrow < 3 * wide
