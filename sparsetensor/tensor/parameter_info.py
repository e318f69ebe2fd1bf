"""What the library remembers about a packed parameter between calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import torch

from ..compat.callers import UsersLine


class DenseLoad(Enum):
    """What happened when a dense checkpoint was loaded into a packed parameter."""

    MATCHED_THE_MASK = auto()
    # Many kept positions received zeros, which training would regrow.
    WAS_SPARSER_THAN_THE_MASK = auto()
    # The checkpoint had nonzeros at pruned positions.
    LOST_NONZEROS = auto()


@dataclass(slots=True)
class ParameterInfo:
    """What is known about one packed parameter.

    It is attached to the parameter's storage, because a view can reach the storage but not the parameter.

    Attributes:
        frozen: whether the parameter needs no gradient.
        gradient_observer: a function that is called with each dense gradient, before the gradient is masked.
        dense_load: how a loaded dense checkpoint fitted the mask. It is cleared when training starts.
        awaited_loads: the state dicts that a running `load_state_dict` is about to copy from.
        last_lossy_write: the last line of user code whose write dropped nonzeros and was found not to merge
            an adapter. `guards/low_rank_writes.py` does not examine that line again.
    """

    frozen: bool = False
    gradient_observer: Callable[[torch.Tensor], None] | None = None
    dense_load: DenseLoad | None = None
    awaited_loads: tuple[Mapping[str, object], ...] = ()
    last_lossy_write: UsersLine | None = None
