"""`prune`: choosing a trained model's mask and repairing its kept weights, one block at a time.

A *block* is a member of one of the model's outermost `nn.ModuleList`s or `nn.Sequential`s, such as a
transformer layer, and a *stack* is a run of such members. `entry.py` checks the arguments, and then goes
through these stages.

1. Plan (`plan.py`), without changing the model. `blocks.py` finds the blocks, and `regrouping.py` resizes the
   batches. `survey.py` makes a trial run, which shows the order of the blocks and the output layers.
   `spared.py` chooses the layers that stay dense by default. Whatever would fail later is refused here,
   including a GPU with too little memory (`memory.py`).
2. Choose each block's sparsity. All blocks get the same, unless the budget is "owl" (`owl.py`).
3. Visit the blocks in the order in which they run (`walk.py`). `replay.py` finds a block's inputs, both in
   the dense model and in the model as pruned so far. `working_copy.py` runs the block on float32 copies of
   its parameters.
4. Prune the block's layers (`one_block.py`). `moments.py` sums statistics of each layer's inputs, which turn
   the layer into a least-squares problem (`layer_problem.py`). `admm.py` or `sparsegpt.py` solves it.
5. Tune the block's kept weights toward the dense model's outputs (`tuning.py`).
6. Swap the packed weights in, which is the only change to the block itself. If the run can be resumed,
   `journal.py` first stores the result on disk.
"""

from .entry import prune

__all__ = ["prune"]
