"""Gives `nn.DataParallel` dense memory to broadcast.

DataParallel concatenates parameters into flat chunks of 10 MB, and passes each chunk's address to NCCL. A
chunk of several parameters is a new dense tensor. But a chunk with a single weight would be a view of the
packed weight, which has no memory, so this module makes that chunk dense too. The first GPU then computes
with the packed weights, and the other GPUs with dense copies that last for one step.
"""

import torch

from ...compat import dispatcher_private
from ..guards.origins import Origin, record_origin
from ..subclass import SparseTensor


def _as_dense_buffer(flat: torch.Tensor) -> torch.Tensor:
    flat = flat.to_dense() if isinstance(flat, SparseTensor) else flat
    record_origin(flat, Origin.FLATTEN_DENSE_TENSORS)
    return flat


dispatcher_private.convert_flattened_tensors(_as_dense_buffer)
