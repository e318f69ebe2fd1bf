"""What the library remembers about a packed parameter between one call and the next."""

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
class ParameterNotes:
    """The notes of one parameter. Its storage points to them, since a view cannot reach the parameter.

    Attributes:
        frozen: whether the parameter needs no gradient.
        gradient_observer: a function that is shown each gradient dense, before it is masked.
        dense_load: how a dense checkpoint fitted the mask, from its loading until training starts.
        awaited_loads: the state dicts that a running `load_state_dict` is about to copy from.
        last_lossy_write: the user's line that last dropped nonzeros here, and did not add an adapter.
    """

    frozen: bool = False
    gradient_observer: Callable[[torch.Tensor], None] | None = None
    dense_load: DenseLoad | None = None
    awaited_loads: tuple[Mapping[str, object], ...] = ()
    last_lossy_write: UsersLine | None = None
