"""Lets the packed weights of an LSTM, GRU or RNN pass PyTorch's C++ checks and reach `rules/recurrent.py`.

Before it dispatches any op, PyTorch's cuDNN code accesses the first weight's storage, to check whether all
the weights are in that storage. A packed parameter raises an error on such access, so the first weight is
replaced with a copy. The copy's storage is too short to hold the other weights, so PyTorch does not access
them.
"""

from functools import partial
from typing import Any

import torch

from ..subclass import SparseTensor
from ..tables import TorchFunction, override


def _copy(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a differentiable copy. The copy of a packed parameter is packed and mask-locked too."""
    copy = weight.to(dtype, copy=True)
    if isinstance(copy, SparseTensor) and isinstance(weight, SparseTensor):
        copy._packed.mask_locked = weight._packed.mask_locked
    return copy


def _ready_for_cudnn(weights: list[torch.Tensor], x: torch.Tensor) -> list[torch.Tensor]:
    """Return the weights in a form that PyTorch's cuDNN code accepts for this input."""
    first, *others = weights
    autocast = torch.is_autocast_enabled("cuda") and torch.backends.cudnn.is_acceptable(x)
    if autocast and first.dtype != torch.float64:
        # Autocast would otherwise flatten the weights into a dense float16 buffer, whatever its own dtype is,
        # and autograd would save that buffer.
        return [_copy(weight, torch.float16) for weight in weights]
    return [_copy(first, first.dtype), *others]


def _recurrent(function: TorchFunction, *args: Any, **options: Any) -> Any:
    """Call `torch.lstm` or a similar function, whose last list of tensors holds the weights."""
    lists = [place for place, arg in enumerate(args) if isinstance(arg, list | tuple) and len(arg) > 0]
    if options or not lists:
        return function(*args, **options)
    x, place = args[0], lists[-1]
    return function(*args[:place], _ready_for_cudnn(args[place], x), *args[place + 1 :])


for _function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
    override(_function)(partial(_recurrent, _function))
