"""Prevents other processes from silently training stale values after a shared parameter's mask changes.

A new mask needs a new tensor of values, which the processes that share the old tensor would not see.
"""

import multiprocessing

import torch

from ..view import PackedView


def is_shared(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's values are in shared CPU memory."""
    memory = tensor._packed.values if isinstance(tensor, PackedView) else tensor
    return type(memory) in (torch.Tensor, torch.nn.Parameter) and memory.is_cpu and memory.is_shared()


def check_no_process_shares(parameter: torch.Tensor, what: str) -> None:
    """Raise if another process may be using the parameter's memory, which is about to be replaced."""
    if is_shared(parameter) and (multiprocessing.parent_process() or multiprocessing.active_children()):
        raise RuntimeError(
            f"{what} is in shared memory, and other processes would go on using its old mask and values. "
            "Change masks in the main process while no worker runs, or give this process a model of its "
            "own with copy.deepcopy(model)"
        )
