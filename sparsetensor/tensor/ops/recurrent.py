"""Getting the packed weights of an LSTM, GRU or RNN through PyTorch's C++, to `rules/recurrent.py`.

Before any op is dispatched, PyTorch's cuDNN code opens the first weight's storage, to see whether all the
weights lie in it. A packed parameter refuses that, so the first weight is replaced by a copy. Its storage is
too short to hold the others, and PyTorch then looks no further.
"""

from functools import partial
from typing import Any

import torch

from ..subclass import SparseTensor
from ..tables import TorchFunction, override


def _copy(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a differentiable copy. That of a packed parameter is packed, and known to prune to zero."""
    copy = weight.to(dtype, copy=True)
    if isinstance(copy, SparseTensor) and isinstance(weight, SparseTensor):
        copy._packed.mask_locked = weight._packed.mask_locked
    return copy


def _ready_for_cudnn(weights: list[torch.Tensor], x: torch.Tensor) -> list[torch.Tensor]:
    """Return the weights as cuDNN can take them, for this input."""
    first, *others = weights
    autocast = torch.is_autocast_enabled("cuda") and torch.backends.cudnn.is_acceptable(x)
    if autocast and first.dtype != torch.float64:
        # Whatever its dtype, autocast would make a dense float16 buffer of them, for autograd to save.
        return [_copy(weight, torch.float16) for weight in weights]
    return [_copy(first, first.dtype), *others]


def _recurrent(function: TorchFunction, *args: Any, **options: Any) -> Any:
    """Call `torch.lstm` or one of its kin. The weights are the last list of tensors among the arguments."""
    lists = [place for place, arg in enumerate(args) if isinstance(arg, list | tuple) and len(arg) > 0]
    if options or not lists:
        return function(*args, **options)
    x, place = args[0], lists[-1]
    return function(*args[:place], _ready_for_cudnn(args[place], x), *args[place + 1 :])


for _function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
    override(_function)(partial(_recurrent, _function))
