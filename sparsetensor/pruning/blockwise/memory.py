"""Estimating the memory needed to prune a block, so that too small a GPU is refused at the start."""

import torch

from ...base import text
from .blocks import Block
from .moments import Needs
from .plan import PruningPlan

# Beside each group's Gram matrix, ADMM and SparseGPT hold this many inputs x inputs matrices, and this many
# of the weight's shape.
_SOLVER_MATRICES = {Needs.GRAM_AND_DRIFT: (4, 6), Needs.GRAM: (3, 2)}
# Tuning holds the untuned weights, their gradients and Adam's two moments.
_TUNING_COPIES = 4


def check_memory(plan: PruningPlan, needs: Needs, epochs: int, device: torch.device | None) -> None:
    """Raise ValueError if a block cannot fit on its GPU, which is `device`, or else the block's own."""
    for block, weights in plan.blocks.items():
        if not weights or (gpu := device or next(iter(weights.values())).device).type != "cuda":
            continue
        needed, free = working_bytes(plan, block, needs, epochs), free_bytes(gpu)
        if needed > free:
            raise ValueError(
                f"pruning {block.name!r} takes at least {text.size(needed)} on {gpu}, which has "
                f"{text.size(free)} free. Keep the model on the host, and pass device='cuda', or --offload "
                "to the command. If that is not enough, method='wanda' and tune=0 take much less"
            )


def working_bytes(plan: PruningPlan, block: Block, needs: Needs, epochs: int) -> int:
    """Return a lower bound on the bytes that pruning a block takes, which leaves out the activations."""
    weights = plan.blocks[block].values()
    pruned = sum(weight.numel() for weight in weights)
    peaks = [_TUNING_COPIES * pruned if epochs else 0]
    for weight in weights:
        layout = plan.layouts[id(weight)]
        if layout.has_inputs and needs in _SOLVER_MATRICES:
            squares, copies = _SOLVER_MATRICES[needs]
            groups, outputs, inputs = layout.matrices(torch.empty(weight.shape, device="meta")).shape
            peaks.append((groups + squares) * inputs**2 + copies * outputs * inputs)
    working_copy = sum(parameter.numel() for parameter in block.module.parameters()) + pruned
    return torch.float32.itemsize * (working_copy + max(peaks))


def free_bytes(gpu: torch.device) -> int:
    """Return the GPU's free memory, including memory that PyTorch has cached but is not using."""
    return (
        torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    )
