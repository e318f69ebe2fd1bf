"""Running calibration batches to collect input norms for Wanda, and gradients for SNIP.

The model and the random number generators are left unchanged.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..base import text
from ..compat.callers import users_line
from ..errors import SparsityWarning
from .batches import Batch, call_model, each_batch, without_padding
from .layer_inputs import channel_rows, watching_inputs
from .layouts import Kind, WeightLayout
from .model_state import evaluating, preserve_state, unwrapped

# SNIP's gradient for weights that no batch reaches, so that they are pruned first, in order of magnitude.
_FAINT_GRADIENT = 1e-30


def warn_of_unreached(names: Sequence[str], consequence: str) -> None:
    if names:
        warnings.warn(
            f"no batch reaches {text.some_names(names)}, so {consequence}. Add batches that reach them, or "
            "name those layers in exclude",
            SparsityWarning,
            stacklevel=users_line().stack_level,
        )


def unreached_names(name: str, layout: WeightLayout, reached: torch.Tensor) -> list[str]:
    """Return the weight's name if no input reached it, or else a name for each expert without input."""
    if not reached.any():
        return [name]
    missed = reached.logical_not().nonzero().flatten().tolist() if layout.kind is Kind.EXPERTS else []
    return [f"{name}[{expert}]" for expert in missed]


@torch.inference_mode(mode=False)
@torch.no_grad()
def squared_input_norms(
    model: nn.Module,
    weights: Mapping[str, torch.Tensor],
    layouts: Mapping[int, WeightLayout],
    batches: Iterable[object],
) -> dict[str, torch.Tensor]:
    """Return the sum of squares of each input feature over the batches, by the name of the layer's weight.

    Each result broadcasts to its weight's shape. Only linear layers, convolutions and fused experts get a
    result, which is all ones for a layer or an expert that no batch reaches.
    """
    watched = {name: weight for name, weight in weights.items() if layouts[id(weight)].has_inputs}
    sums, reached = {}, {}
    for name, weight in watched.items():
        layout = layouts[id(weight)]
        shape = layout.groups, weight.shape[layout.input_dim]
        dtype = torch.promote_types(weight.dtype, torch.float32)
        sums[name] = torch.zeros(shape, dtype=dtype, device=weight.device)
        reached[name] = torch.zeros(layout.groups, dtype=torch.bool, device="cpu")

    def add_squares(name: str, groups: slice, x: torch.Tensor) -> None:
        rows = channel_rows(layouts[id(watched[name])], x).to(sums[name].dtype)
        sums[name][groups] += torch.linalg.vector_norm(rows, dim=1) ** 2
        reached[name][groups] = True

    model = unwrapped(model)
    watch = {name: (weight, layouts[id(weight)]) for name, weight in watched.items()}
    with preserve_state(model), evaluating(model):
        for batch in each_batch(batches):
            for unpadded in without_padding(model, batch):
                with watching_inputs(watch, add_squares):
                    call_model(model, unpadded)
    unreached = []
    for name, (weight, layout) in watch.items():
        unreached += unreached_names(name, layout, reached[name])
        sums[name][~reached[name]] = 1
        sums[name] = _broadcastable(sums[name], layout, weight.shape)
    warn_of_unreached(unreached, "those weights are ranked by magnitude")
    return sums


def _broadcastable(by_group: torch.Tensor, layout: WeightLayout, shape: torch.Size) -> torch.Tensor:
    """Reshape a number for each group and input, so that it broadcasts to a weight of this shape."""
    if layout.kind is Kind.CONVOLUTION or (layout.kind is Kind.LINEAR and layout.groups > 1):
        by_output = by_group.repeat_interleave(shape[0] // len(by_group), 0)
        return by_output.view(*by_output.shape, *[1] * (len(shape) - 2))
    by_group = by_group[:, None] if layout.kind is Kind.EXPERTS else by_group
    return by_group.movedim(-1, layout.input_dim)


def _own_loss(model: nn.Module, batch: object) -> object:
    """Return the loss of a model that computes its own loss: the output's `loss`, or the output itself."""
    output = call_model(model, batch)
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)


@contextmanager
def summed_gradients(
    model: nn.Module,
    weights: Mapping[str, torch.Tensor],
    layouts: Mapping[int, WeightLayout],
    batches: Iterable[Batch],
    loss_fn: Callable[[nn.Module, Batch], torch.Tensor] | None,
) -> Iterator[Callable[[str], torch.Tensor]]:
    """Yield a function that reads the named weight's gradient, summed over the batches.

    Each gradient goes to a temporary file as soon as it exists, so that only one is in memory.
    """
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{number}.npy") for number, name in enumerate(weights)}
        # Whether each expert, or else the whole weight, has had a gradient.
        reached = {
            name: torch.zeros(
                len(w) if layouts[id(w)].kind is Kind.EXPERTS else 1, dtype=torch.bool, device="cpu"
            )
            for name, w in weights.items()
        }

        def read(name: str) -> torch.Tensor:
            weight = weights[name]
            if files[name].exists():
                return torch.from_numpy(np.load(files[name])).to(weight.device)
            return torch.zeros(
                weight.shape, dtype=torch.promote_types(weight.dtype, torch.float32), device=weight.device
            )

        def add_to_file(name: str, weight: torch.Tensor) -> None:
            grad, weight.grad = weight.grad, None
            if grad is not None:
                total = read(name).add_(grad.to_dense())
                is_fused = layouts[id(weight)].kind is Kind.EXPERTS
                reached[name] |= total.flatten(1).any(1).cpu() if is_fused else True
                np.save(files[name], total.cpu().numpy())

        def read_filled(name: str) -> torch.Tensor:
            gradient = read(name)
            gradient[~reached[name].expand(len(gradient))] = _FAINT_GRADIENT
            return gradient

        def differentiate(model: nn.Module, batch: Batch) -> None:
            loss = (loss_fn or _own_loss)(model, batch)
            if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise TypeError(
                    "snip needs a loss: pass a loss_fn(model, batch) that returns a scalar with a gradient"
                )
            loss.backward(inputs=list(weights.values()))

        with ExitStack() as stack, torch.enable_grad():
            for name, weight in weights.items():
                stack.callback(weight.requires_grad_, weight.requires_grad)
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.requires_grad_().grad = None
                stack.callback(weight.register_post_accumulate_grad_hook(partial(add_to_file, name)).remove)
            model = unwrapped(model)
            with preserve_state(model):
                for batch in each_batch(batches):
                    differentiate(model, batch)
        unreached = (unreached_names(name, layouts[id(w)], reached[name]) for name, w in weights.items())
        warn_of_unreached([name for names in unreached for name in names], "those weights are pruned first")
        yield read_filled
