"""Recording the inputs that each weight is multiplied by, while a model runs.

If a layer is called as a module, a forward pre-hook sees its input. Fused experts and `nn.MultiheadAttention`
multiply by slices of their parameters in their own code. For them, a dispatch mode traces the weight through
transposes, casts and the choice of an expert, up to the matrix product.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..compat.torch_private import OpOverload, TorchDispatchMode
from .layouts import CONVOLUTIONS, Kind, WeightLayout

# A callback that receives a weight's name, the slice of its groups that were used, and their input.
Receiver = Callable[[str, slice, torch.Tensor], None]
# Weights by name, each with its layout.
Watched = Mapping[str, tuple[torch.Tensor, WeightLayout]]

_ALL_GROUPS = slice(None)
# For each matrix product op, the position of its left operand. The right operand is the next argument.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0, "grouped_mm_fallback": 0}
_COPIES = {"_to_copy", "clone", "detach", "alias", "expand", "view", "_unsafe_view", "unsqueeze", "squeeze"}


@contextmanager
def watching_inputs(weights: Watched, receive: Receiver) -> Iterator[None]:
    """Within this context, call `receive` with each input of these weights, with autocast turned off."""
    tracer = _WeightTracer(weights, receive)
    try:
        with watching_calls(weights, tracer.see_call), tracer:
            yield
    finally:
        tracer.forget()


@contextmanager
def watching_calls(weights: Watched, receive: Receiver) -> Iterator[None]:
    """Like `watching_inputs`, but only with hooks on layers that are called, which slows no other op."""

    def see_call(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x, *_ = *args, *kwargs.values()
        _show(receive, name, _ALL_GROUPS, x)

    with ExitStack() as stack:
        for name, (_, layout) in weights.items():
            if layout.kind is not Kind.EXPERTS and not isinstance(layout.layer, nn.MultiheadAttention):
                hook = partial(see_call, name)
                stack.callback(layout.layer.register_forward_pre_hook(hook, with_kwargs=True).remove)
        yield


def _show(receive: Receiver, name: str, groups: slice, x: torch.Tensor) -> None:
    if x.numel():
        with torch.autocast(x.device.type, enabled=False):
            receive(name, groups, x)


def channel_rows(layout: WeightLayout, x: torch.Tensor) -> torch.Tensor:
    """Return a layer's input as (groups, rows, features). A convolution has a row for each pixel."""
    if not isinstance(conv := layout.layer, CONVOLUTIONS):
        return x.reshape(1, -1, x.shape[-1])
    pixels = x.movedim(-1 - len(conv.kernel_size), -1)
    return pixels.reshape(-1, conv.groups, conv.in_channels // conv.groups).transpose(0, 1)


def patch_rows(layout: WeightLayout, x: torch.Tensor) -> torch.Tensor:
    """Return a layer's input as (groups, rows, inputs), to go with `WeightLayout.matrices`."""
    if not isinstance(conv := layout.layer, CONVOLUTIONS):
        return channel_rows(layout, x)
    dims = len(conv.kernel_size)
    spans = [dilation * (size - 1) + 1 for dilation, size in zip(conv.dilation, conv.kernel_size)]
    if isinstance(conv.padding, str):
        margins = [((span - 1) // 2, span // 2) if conv.padding == "same" else (0, 0) for span in spans]
    else:
        margins = [(margin, margin) for margin in conv.padding]
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = F.pad(x.reshape(-1, *x.shape[-dims - 1 :]), [m for pair in reversed(margins) for m in pair], mode)
    for dim in range(dims):
        x = x.unfold(2 + dim, spans[dim], conv.stride[dim])[..., :: conv.dilation[dim]]
    x = x.unflatten(1, (conv.groups, -1)).movedim(2, -1).transpose(0, 1)
    return x.flatten(1, 1 + dims).flatten(2)


class _WeightView(NamedTuple):
    """Describes a tensor that holds whole matrices of a weight, as the result of views and copies.

    Attributes:
        groups: for each matrix, the weight's groups that it holds.
        input_dim: -1 or -2, the tensor's dimension of input features.
    """

    name: str
    groups: list[range]
    input_dim: int


class _WeightTracer(TorchDispatchMode):
    """Traces weights through transposes, casts and the choice of experts, up to their products."""

    supports_higher_order_operators = True

    def __init__(self, weights: Watched, receive: Receiver) -> None:
        super().__init__()
        self._receive, self._called, self._views = receive, set[str](), WeakIdKeyDictionary()
        for name, (weight, layout) in weights.items():
            if layout.kind is not Kind.CONVOLUTION:
                size = 1 if layout.kind is Kind.EXPERTS else layout.groups
                groups = [range(first, first + size) for first in range(0, layout.groups, size)]
                self._views[weight] = _WeightView(name, groups, layout.input_dim - weight.dim())

    def forget(self) -> None:
        """Drop the weak references to the parameters, which would keep them from being packed."""
        self._views.clear()

    def see_call(self, name: str, groups: slice, x: torch.Tensor) -> None:
        """Forward an input that a hook has seen, and ignore that weight's ops so as not to count it twice."""
        self._called.add(name)
        self._receive(name, groups, x)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        kind = op.__name__.partition(".")[0]
        if kind in _PRODUCTS:
            left, right, *rest = args[_PRODUCTS[kind] :]
            ends = (kwargs or {}).get("offs", rest[0] if rest and "grouped" in kind else None)
            self._see_product(left, right, ends)
        elif args and isinstance(args[0], torch.Tensor) and args[0] in self._views:
            self._trace(kind, args, result)
        return result

    def _trace(self, kind: str, args: tuple[Any, ...], result: Any) -> None:
        """Record the op's result as a view of the weight, if the op leaves the weight's groups whole."""
        source, *rest = args
        view: _WeightView = self._views[source]
        if kind == "t" or (
            kind == "transpose" and {dim % source.dim() - source.dim() for dim in rest} == {-1, -2}
        ):
            self._views[result] = view._replace(input_dim=-3 - view.input_dim)
        elif kind in _COPIES and result.shape[-2:] == source.shape[-2:]:
            if len(view.groups) == 1 or result.shape == source.shape:
                self._views[result] = view
        elif kind in ("split", "split_with_sizes") and source.dim() == 2 and view.input_dim == -1:
            groups = view.groups[0]
            for rows in result if len(groups) > 1 and rest[1:] in ([], [0]) else ():
                count = len(rows) * len(view.groups[0]) // len(source)
                self._views[rows], groups = view._replace(groups=[groups[:count]]), groups[count:]
        elif source.dim() == 3 and len(view.groups) == len(source):
            if kind == "select" and rest[0] == 0:
                self._views[result] = view._replace(groups=[view.groups[rest[1]]])
            elif kind == "index" and len(rest[0]) == 1 and rest[0][0].dim() <= 1:
                chosen = torch.arange(len(source), device=source.device)[rest[0][0]].flatten().tolist()
                self._views[result] = view._replace(groups=[view.groups[number] for number in chosen])
            elif kind == "unbind" and rest in ([], [0]):
                self._views.update({one: view._replace(groups=[g]) for one, g in zip(result, view.groups)})

    def _see_product(self, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor | None) -> None:
        """Report the other operand if one is a watched weight. `ends` are a grouped product's row offsets."""
        for weight, x, summed_dim in (right, left, -2), (left, right.mT, -1):
            view = self._views.get(weight)
            if view is None or view.name in self._called or view.input_dim != summed_dim:
                continue
            if ends is not None:
                inputs = dict(zip(view.groups, x.tensor_split(ends.tolist())))
            elif len(view.groups) == 1:
                inputs = {view.groups[0]: x}
            else:
                firsts = torch.tensor([groups.start for groups in view.groups], device=x.device)
                inputs = {groups: x[firsts == groups.start] for groups in set(view.groups)}
            for groups, rows in inputs.items():
                _show(self._receive, view.name, slice(groups.start, groups.stop), rows)
