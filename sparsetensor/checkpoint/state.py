"""The check that a model's state dict holds only what a packed file can store."""

from collections.abc import Mapping

import torch
from torch import nn

from ..tensor import SparseTensor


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
