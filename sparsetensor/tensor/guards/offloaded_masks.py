"""Prevents a weight that is offloaded to disk from coming back with the wrong mask.

accelerate saves the weight as a dense array, moves the parameter to the meta device, and later rebuilds the
parameter from the array alone. A kept entry whose value is zero would come back pruned. So the mask is
remembered at the move to the meta device, and is found again by the positions of the weight's nonzeros.
"""

from weakref import WeakKeyDictionary

import torch

from ...errors import MaskError
from ..packing import mask_of
from ..pattern import Pattern
from ..view import PackedView, dense_copy

# For each live pattern on the meta device: the real masks, keyed by the digest of the weight's nonzeros.
_masks: WeakKeyDictionary[Pattern, dict[bytes, Pattern]] = WeakKeyDictionary()


def remember(parameter: PackedView, on_meta: Pattern) -> None:
    """Remember the mask of a parameter that is moving to the meta device, if any kept value is zero."""
    if not parameter._packed.kept.all():
        nonzeros, mask = (
            Pattern.from_mask(m.flatten().cpu()) for m in (dense_copy(parameter) != 0, mask_of(parameter))
        )
        _masks.setdefault(on_meta, {})[nonzeros.digest] = mask


def mask_for(dense: torch.Tensor) -> torch.Tensor:
    """Return the remembered mask of the offloaded weight with these nonzeros, or else `dense != 0`."""
    nonzeros = dense != 0
    digest = Pattern.from_mask(nonzeros.flatten()).digest if _masks else b""
    found = {masks[digest] for masks in _masks.values() if digest in masks}
    if len(found) > 1:
        raise MaskError(
            f"two offloaded weights of shape {tuple(dense.shape)} have the same zeros and different masks, "
            "which a dense file cannot tell apart: use cpu_offload, or call sparsetensor.densify(model) first"
        )
    return found.pop().mask().view(dense.shape) if found else nonzeros
