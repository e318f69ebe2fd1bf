"""Pruning methods, which choose a mask either once (one-shot) or repeatedly during training.

`weights.py` selects the parameters to prune, and `layouts.py` classifies them. A method scores their entries,
if need be from calibration batches (`calibration.py`, `layer_inputs.py`). `from_scores.py` turns the scores
into a mask, with the per-layer counts of `budgets.py` and the top-k selection of `selection.py`. `blockwise/`
is `sparsetensor.prune`, which also repairs the kept weights.
"""

from .early_bird import EarlyBird
from .gradual import Gradual
from .one_shot import magnitude, n_of_m, random, snip, wanda
from .rigl import RigL

__all__ = ["EarlyBird", "Gradual", "RigL", "magnitude", "n_of_m", "random", "snip", "wanda"]
