"""Giving `nn.DataParallel` dense memory to broadcast.

It joins parameters into flat chunks of 10 MB, and hands NCCL each chunk's address. Joining several makes a
dense tensor, but a weight that is alone in its chunk would be passed on as a view, which has no memory.
With this, the first GPU computes with the packed weights, and each other one with dense copies for one step.
"""

import torch

from ...compat import torch_private
from ..guards.origins import Origin, note_origin
from ..subclass import SparseTensor


def _with_memory(flat: torch.Tensor) -> torch.Tensor:
    flat = flat.to_dense() if isinstance(flat, SparseTensor) else flat
    note_origin(flat, Origin.FLATTEN_DENSE_TENSORS)
    return flat


torch_private.convert_flattened_tensors(_with_memory)
