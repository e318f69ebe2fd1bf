"""`distill`: training a pruned model toward the outputs of its dense teacher.

`entry.py` has the function, and `loop.py` the training loop. The loop takes its batches from `data.py` and
its loss from `objective.py` and `vocabulary.py`. `rates.py` chooses the learning rates, `stages.py` raises
the sparsity, `ranks.py` divides the work under torchrun, and `checkpoints.py` stores the run.
"""

from .entry import distill

__all__ = ["distill"]
