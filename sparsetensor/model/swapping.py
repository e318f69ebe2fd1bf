"""Changing a parameter between plain and packed in place, so that it remains the same Python object."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..compat import torch_private
from ..tensor import SparseTensor, raw
from ..tensor.checkpoint_loads import update_load_hooks
from ..tensor.guards.shared_memory import check_no_process_shares, is_shared
from ..tensor.parameter import allow_swap, become_parameter, change_mask, remove_hooks, repack_gradient
from ..tensor.view import users_attributes


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")


@contextmanager
def converting(model: nn.Module) -> Iterator[None]:
    """A context in which the model's parameters can be swapped. On exit, it updates the modules' hooks."""
    check_model(model)
    torch.clear_autocast_cache()  # It holds casts of the parameters, and references that forbid a swap.
    with (
        torch.inference_mode(mode=False),
        torch.no_grad(),
        torch_private.rnn_references_dropped(model.modules()),
    ):
        for module in model.modules():
            for name in torch_private.normalised_names(module):
                # weight_norm's or spectral_norm's cached weight holds the parameters. Forward recomputes it.
                setattr(module, name, getattr(module, name).detach())
        yield
        for module in model.modules():
            update_load_hooks(module)
            if isinstance(module, nn.TransformerEncoder):
                _disable_nested_tensors_if_packed(module)


def _disable_nested_tensors_if_packed(encoder: nn.TransformerEncoder) -> None:
    """Turn off the encoder's nested tensors if a later layer is packed, since packed layers reject them.

    The encoder's own check looks only at its first layer.
    """
    packed = [any(isinstance(p, SparseTensor) for p in layer.parameters()) for layer in encoder.layers]
    if any(packed) and not packed[0]:
        encoder.use_nested_tensor = False


def can_change_mask_in_place(parameter: torch.Tensor) -> bool:
    """Return whether the parameter can take another mask without being swapped."""
    return isinstance(parameter, SparseTensor) and raw.covers_storage(parameter) and not parameter.is_meta


def check_swappable(parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Raise if any of these named parameters is held by something that keeps it from changing type."""
    for name, parameter in parameters:
        check_no_process_shares(parameter, f"parameter {name!r}")
        if weakref.getweakrefs(parameter) or torch_private.is_held(parameter):
            raise RuntimeError(
                f"parameter {name!r} is still held by something else, so it cannot change type in place. "
                "Nothing has changed. Convert the model before wrapping it in DistributedDataParallel or "
                "torch.compile, or delete the wrapper, and delete any view of the parameter and any output "
                "or loss that has not been through backward()"
            )


def make_packed(name: str, parameter: torch.Tensor, contents: SparseTensor) -> None:
    """Make the parameter packed. It takes ownership of `contents`, which must have its compact strides."""
    if can_change_mask_in_place(parameter):
        assert isinstance(parameter, SparseTensor)
        change_mask(parameter, contents)
    else:
        _swap(parameter, contents)
    assert isinstance(parameter, SparseTensor)
    raw.set_name(parameter, name)
    with torch_private.no_torch_function():
        become_parameter(parameter)
    repack_gradient(parameter)


def make_plain(parameter: torch.Tensor, contents: torch.Tensor) -> None:
    """Make the parameter a plain one with these contents, and unpack its gradient."""
    _swap(parameter, contents)
    remove_hooks(parameter)
    if parameter.grad is not None:
        parameter.grad = parameter.grad.to_dense()


def _swap(parameter: torch.Tensor, contents: torch.Tensor) -> None:
    """Give the parameter the type and memory of `contents`. It keeps its gradient and attributes."""
    if isinstance(parameter, SparseTensor):
        allow_swap(parameter)
    if is_shared(parameter):
        contents.share_memory_()
    new = nn.Parameter(contents, parameter.requires_grad)
    vars(new).update(users_attributes(parameter))
    with torch_private.no_torch_function():
        new.grad = None if parameter.is_meta else parameter.grad
        torch.utils.swap_tensors(parameter, new)
