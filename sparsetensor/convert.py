"""`sparsify` and `densify`: changing parameters between plain and packed, in place."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from . import masks, torch_private
from .tensor import SparseTensor
from .tensor.packing import pack
from .tensor.parameter import become_parameter, remove_hooks, repack_gradient
from .tensor.pickling import users_attributes

Model = TypeVar("Model", bound=nn.Module)


def sparsify(
    model: Model, mask: Mapping[str, Any], *, optimizer: torch.optim.Optimizer | None = None
) -> Model:
    """Pack the masked parameters of `model`, in place, and return it.

    Parameters keep their identity, order, names, ties, hooks and attributes. Call it again to change
    masks; parameters that `mask` does not name stay as they are.

    Args:
        mask: parameter name -> bool or 0/1 tensor or array of the parameter's shape. True means keep.
        optimizer: one that has already stepped. Its state is packed too.

    Raises:
        MaskError: a name, shape or value in `mask` is wrong. Nothing has changed.
    """
    _check_arguments(model, optimizer)
    with torch.inference_mode(False), torch.no_grad(), torch_private.rnn_references_dropped(model.modules()):
        targets = masks.match(model, mask)
        _check_swappable(
            (target.name, target.parameter) for target in targets if not _changes_in_place(target.parameter)
        )
        # All are packed before the first is replaced, so that running out of memory changes nothing.
        packed = [pack(target.parameter, target.pattern, target.stride) for target in targets]
        for (name, parameter, pattern, stride), new in zip(targets, packed):
            if _changes_in_place(parameter):
                assert isinstance(parameter, SparseTensor)
                parameter._packed.pattern, parameter._packed.values = pattern, new._packed.values
                torch.autograd.graph.increment_version(parameter)
            else:
                _swap(parameter, new)
            assert isinstance(parameter, SparseTensor)
            parameter._packed.name = name
            with torch_private.no_torch_function():
                become_parameter(parameter)
            repack_gradient(parameter)
            _convert_state(optimizer, parameter, lambda state, at=(pattern, stride): pack(state, *at))  # type: ignore[misc]
    return model


def densify(model: Model, optimizer: torch.optim.Optimizer | None = None) -> Model:
    """Turn every packed parameter of `model` back into a plain one, in place, and return the model.

    Pruned entries become ordinary zeros, free to train. Pass `optimizer` to unpack its state too.
    """
    _check_arguments(model, optimizer)
    with torch.inference_mode(False), torch.no_grad(), torch_private.rnn_references_dropped(model.modules()):
        sparse = [(name, p) for name, p in model.named_parameters() if isinstance(p, SparseTensor)]
        _check_swappable(sparse)
        for _, parameter in sparse:
            _swap(parameter, parameter.to_dense())
            remove_hooks(parameter)
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()
            _convert_state(optimizer, parameter, lambda state: state.to_dense())
    return model


def _changes_in_place(parameter: torch.Tensor) -> bool:
    """A packed parameter changes its mask inside its storage, where every alias and wrapper sees it."""
    return isinstance(parameter, SparseTensor) and parameter._order is not None


def _check_arguments(model: Any, optimizer: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if optimizer is not None and not isinstance(getattr(optimizer, "state", None), Mapping):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")


def _check_swappable(parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, parameter in parameters:
        if weakref.getweakrefs(parameter) or torch_private.is_held(parameter):
            raise RuntimeError(
                f"parameter {name!r} is still held by something else, so it cannot change type in place. "
                "Nothing has changed. Convert the model before wrapping it in DistributedDataParallel or "
                "torch.compile, or delete the wrapper, and delete any view of the parameter and any output "
                "or loss that has not been through backward()"
            )


def _swap(parameter: torch.Tensor, contents: torch.Tensor) -> None:
    """Give the parameter these contents and their type. It keeps its gradient and the user's attributes."""
    new = nn.Parameter(contents, parameter.requires_grad)
    vars(new).update(users_attributes(parameter))
    with torch_private.no_torch_function():
        new.grad = parameter.grad
        torch.utils.swap_tensors(parameter, new)


def _convert_state(
    optimizer: torch.optim.Optimizer | None, parameter: torch.Tensor, convert: Callable[[Any], torch.Tensor]
) -> None:
    """Convert the optimizer's tensors that have one entry for each of the parameter's."""
    state = {} if optimizer is None else optimizer.state.get(parameter, {})
    for key, value in state.items():
        per_entry = isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.dim() > 0
        if per_entry and value.is_floating_point() and value.device == parameter.device:
            state[key] = convert(value)
