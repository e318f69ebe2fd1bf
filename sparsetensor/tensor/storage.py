"""The packed storage that a SparseTensor and all its views share."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from operator import attrgetter

import torch

from ..backends.interface import bits
from ..compat.callers import UsersLine
from ..compat.torch_private import is_fake
from .pattern import Pattern

# The dtypes that packed values can have.
DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class DenseLoad(Enum):
    """What happened when a dense checkpoint was loaded into a packed parameter."""

    MATCHED_THE_MASK = auto()
    # Many kept positions received zeros, which training would regrow.
    WAS_SPARSER_THAN_THE_MASK = auto()
    # The checkpoint had nonzeros at pruned positions.
    LOST_NONZEROS = auto()


class PackedStorage:
    """Stands for a flat dense buffer that is never stored.

    A view of a parameter cannot reach the parameter, so what it must know of it is kept here.

    Attributes:
        pattern: which positions of the buffer are kept.
        values: the kept values and then the background, which is the value of every pruned position.
        mask_locked: whether this belongs to a parameter or its gradient. The background is then always zero,
            and a write never changes the pattern.
        of_parameter: whether this belongs to a parameter, and not to its gradient.
        last_lossy_write: the user's line that last dropped nonzeros here, and did not add an adapter.
        frozen: whether this belongs to a parameter that needs no gradient.
        name: the parameter's name, for messages.
        dense_load: how a dense checkpoint fitted the mask, from its loading until training starts.
        awaited_loads: the state dicts that a running `load_state_dict` is about to copy from.
        unclaimed_broadcasts: how many dense copies of this went to other ranks, and have not been loaded.
        may_lack_load_hooks: whether the parameter was unpickled and its module's hooks have not been seen.
        gradient_observer: a function that is shown each gradient dense, before it is masked.
        is_stack_of_parameters: whether `torch.stack` made this of packed parameters. A leaf over it that is
            made to require a gradient becomes a parameter.
        is_compiler_input: whether torch.compile is tracing with this as an input. It must then keep its
            values tensor, since the compiler would not notice another in its place.
    """

    __slots__ = (
        "_background",
        "_values",
        "awaited_loads",
        "dense_load",
        "frozen",
        "gradient_observer",
        "is_compiler_input",
        "is_stack_of_parameters",
        "last_lossy_write",
        "mask_locked",
        "may_lack_load_hooks",
        "name",
        "of_parameter",
        "pattern",
        "unclaimed_broadcasts",
    )

    def __init__(
        self, pattern: Pattern, values: torch.Tensor, *, mask_locked: bool = False, name: str | None = None
    ) -> None:
        self.pattern = pattern
        self._values = values
        self._background: torch.Tensor | None = None
        self.mask_locked = mask_locked
        self.name = name
        self.of_parameter = self.frozen = self.is_stack_of_parameters = False
        self.is_compiler_input = self.may_lack_load_hooks = False
        self.last_lossy_write: UsersLine | None = None
        self.dense_load: DenseLoad | None = None
        self.awaited_loads: tuple[Mapping[str, object], ...] = ()
        self.unclaimed_broadcasts = 0
        self.gradient_observer: Callable[[torch.Tensor], None] | None = None

    @property
    def values(self) -> torch.Tensor:
        return self._values

    @values.setter
    def values(self, values: torch.Tensor) -> None:
        self._values, self._background = values, None

    # Every op reads the values. This getter does the same as the one above, without a Python call.
    values = values.getter(attrgetter("_values"))  # type: ignore[attr-defined, no-redef]

    @property
    def kept(self) -> torch.Tensor:
        """A view of the values without the background."""
        return self.values[: self.pattern.nnz]

    @property
    def background(self) -> torch.Tensor:
        """A view of the background. It has one element, or none if nothing is pruned."""
        background = self._background
        if background is None:
            background = self._values[self.pattern.nnz :]
            if type(background) is torch.Tensor:  # A tracer's view belongs to one trace.
                self._background = background  # Each step resets it, and making it takes longer than that.
        return background

    def has_zero_background(self) -> bool:
        """Return whether pruned positions read as zero. Unless mask-locked, it waits for the device."""
        return self.mask_locked or self.values.is_meta or not self.background.any()

    def describe(self) -> str:
        """Return what to call this storage in a message."""
        return "a packed parameter or gradient" if self.name is None else f"parameter {self.name!r}"

    def write(self, buffer: torch.Tensor) -> None:
        """Take new contents from a flat dense buffer that the caller gives up.

        Mask-locked storage takes only the kept entries. Any other takes everything: it stays packed if all
        pruned positions hold the same bits, and stores every entry if they do not.
        """
        pattern = self.pattern
        values = pattern.gather(buffer)
        if self.mask_locked or pattern.full or buffer.is_meta or self._find_background(buffer, values):
            self.values.copy_(values)
        else:
            self.pattern, self.values = Pattern.all_kept(pattern.numel, pattern.device), buffer

    def _find_background(self, buffer: torch.Tensor, values: torch.Tensor) -> bool:
        """Set the background of `values` from the buffer, and return whether they now stand for all of it."""
        if is_fake(buffer) and not self.is_compiler_input:  # For an input, the test below breaks the graph.
            return False
        pattern = self.pattern
        values[-1].copy_(buffer[0 if is_fake(buffer) else pattern.first_pruned()])
        return torch.equal(bits(pattern.scatter(values)), bits(buffer))
