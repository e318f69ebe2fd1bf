"""The masks of parameters that have gone to the meta device, where their nonzeros do not tell them.

accelerate offloads a weight to disk as a dense array, moves the parameter to the meta device, and later
rebuilds it from the array alone. A kept entry that holds zero would come back pruned.
"""

from weakref import WeakKeyDictionary

import torch

from ...errors import MaskError
from ..packing import mask_of
from ..pattern import Pattern
from ..view import PackedView, dense_copy

# For as long as a pattern on the meta device lives: its real mask, by the digest of its weight's nonzeros.
_masks: WeakKeyDictionary[Pattern, dict[bytes, Pattern]] = WeakKeyDictionary()


def remember(parameter: PackedView, on_meta: Pattern) -> None:
    """Note the mask of a parameter that is moving to the meta device, if it keeps any zero."""
    if not parameter._packed.kept.all():
        nonzeros, mask = (
            Pattern.from_mask(m.flatten().cpu()) for m in (dense_copy(parameter) != 0, mask_of(parameter))
        )
        _masks.setdefault(on_meta, {})[nonzeros.digest] = mask


def mask_for(dense: torch.Tensor) -> torch.Tensor:
    """Return the mask that a weight with these nonzeros had when it left, or else the nonzeros."""
    nonzeros = dense != 0
    digest = Pattern.from_mask(nonzeros.flatten()).digest if _masks else b""
    found = {masks[digest] for masks in _masks.values() if digest in masks}
    if len(found) > 1:
        raise MaskError(
            f"two offloaded weights of shape {tuple(dense.shape)} have the same zeros and different masks, "
            "which a dense file cannot tell apart: use cpu_offload, or call sparsetensor.densify(model) first"
        )
    return found.pop().mask().view(dense.shape) if found else nonzeros
