"""`save`: writing a model's state as a packed safetensors file."""

import os
from collections.abc import Mapping

import torch
from torch import nn

from ..files import packed
from ..files.contents import contents_of
from ..masks.live import live_masks
from ..model import sharded
from ..model.distributed_module import DistributedModule
from ..model.swapping import check_model
from ..tensor import SparseTensor
from .gathering import write_on_first_rank


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the model's parameters and buffers, with their masks, to one safetensors file.

    Tied weights are stored once.

    Args:
        model: a packed or dense model. For a Pipeline, or under `fully_shard` or tensor parallelism, call
            this on every rank: they gather one packed tensor at a time, and rank 0 writes.
        path: the file to write. An existing file is replaced only once the new file is complete.

    Raises:
        TypeError: the model's state holds something other than plain and packed tensors.
        ValueError: a tensor is lazy or on the meta device, or PyTorch's pruning is still masking one.

    Example:
        >>> model = nn.Linear(10, 10)
        >>> model = st.sparsify(model, st.pruning.magnitude(model, 0.9))
        >>> st.save(model, "model.safetensors")
    """
    check_model(model)
    if isinstance(model, DistributedModule):
        model._save(path)
    elif sharded.is_sharded(model):
        write_on_first_rank(
            model, lambda state, describe: packed.write(path, describe(storable_state(model, state)))
        )
    else:
        packed.write(path, contents_of(storable_state(model)))


def storable_state(model: nn.Module, state: dict[str, torch.Tensor] | None = None) -> dict[str, torch.Tensor]:
    """Return the model's state dict, or else `state`. Raise if a file cannot store it."""
    if (live := next(live_masks(model), None)) is not None:
        raise ValueError(
            f"PyTorch's pruning is still masking {live.name!r}, and the file would fit no plain model: call "
            "sparsetensor.sparsify(model) first"
        )
    state = model.state_dict(keep_vars=True) if state is None else state
    check_storable(state)
    return state


def check_storable(state: Mapping[str, object]) -> None:
    """Raise unless every value is a plain or packed tensor, and is not lazy."""
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"{name!r} in the model's state is a {type(value).__name__}, and a safetensors file holds "
                "only tensors: use torch.save(model.state_dict(), path), which is packed too"
            )
        if nn.parameter.is_lazy(value):
            raise ValueError(f"{name!r} is lazy and has no shape yet: run one forward pass first")
        if type(value) not in (torch.Tensor, nn.Parameter, SparseTensor):
            raise TypeError(f"{name!r} is a {type(value).__name__}: convert it to a plain tensor first")
