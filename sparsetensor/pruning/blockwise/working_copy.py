"""Running a block on full-precision copies of its parameters, so that the block itself is not changed.

The copies are in float32, or in float64 for a float64 model, and `torch.func.functional_call` runs the block
with them. Its matrix products run in bfloat16 where the hardware supports that.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..batches import map_tensors
from .replay import BlockCall


class WorkingCopy:
    """Copies of a block's parameters and buffers on the working device, with two of each weight to prune.

    Attributes:
        dense: the original values of the weights to prune, by their names in the model.
        pruned: the same weights, to be changed in place.
    """

    def __init__(self, block: nn.Module, weights: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self._block, self._device = block, device
        tensors = dict(block.named_parameters()) | dict(block.named_buffers())
        self._tensors = {
            name: self.widened(tensor.detach().to(device).to_dense()) for name, tensor in tensors.items()
        }
        local_names = {id(tensor): name for name, tensor in tensors.items()}
        self._local_names = {name: local_names[id(weight)] for name, weight in weights.items()}
        self.dense = {name: self._tensors[local] for name, local in self._local_names.items()}
        self.pruned = {name: weight.clone() for name, weight in self.dense.items()}
        self._in_bfloat16 = multiplies_bfloat16(device)

    def widened(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy on the working device, which is in float32 if the tensor has fewer bits."""
        dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else None
        return tensor.to(self._device, dtype, copy=True)

    def full_precision(self) -> torch.autocast:
        """Return a context for the solvers, in which a caller's autocast does not round their products."""
        return torch.autocast(self._device.type, enabled=False)

    def run(self, weights: Mapping[str, torch.Tensor], call: BlockCall) -> Any:
        """Return the block's output with these weights, which are `dense` or `pruned`."""
        tensors = self._tensors | {self._local_names[name]: weight for name, weight in weights.items()}
        args, kwargs = map_tensors(self.widened, (call.args, call.kwargs))
        with torch.autocast(self._device.type, torch.bfloat16, self._in_bfloat16, cache_enabled=False):
            return torch.func.functional_call(self._block, tensors, args, kwargs)


def multiplies_bfloat16(device: torch.device) -> bool:
    """Return whether the device multiplies faster in bfloat16, whose error is far below that of pruning."""
    if device.type == "cpu":
        from ...backends.cpu.vendor import dense_dtype  # This loads Numba.

        return dense_dtype(torch.bfloat16) is torch.bfloat16
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
