"""The packed storage that a SparseTensor and all its views share."""

from operator import attrgetter

import torch

from ..backends.interface import bits
from ..compat.torch_private import is_fake
from .notes import ParameterNotes
from .pattern import Pattern


class PackedStorage:
    """Stands for a flat dense buffer that is never stored.

    Attributes:
        pattern: which positions of the buffer are kept.
        values: the kept values and then the background, which is the value of every pruned position.
        mask_locked: whether this belongs to a parameter or its gradient. The background is then always zero,
            and a write never changes the pattern.
        name: the name of the parameter that this holds or was copied from, for messages.
        notes: the notes of the parameter that owns this storage, or None if no parameter does.
    """

    __slots__ = ("__weakref__", "_background", "_values", "mask_locked", "name", "notes", "pattern")
    is_compiler_input = False

    def __init__(
        self, pattern: Pattern, values: torch.Tensor, *, mask_locked: bool = False, name: str | None = None
    ) -> None:
        self.pattern = pattern
        self._values = values
        self._background: torch.Tensor | None = None
        self.mask_locked = mask_locked
        self.name = name
        self.notes: ParameterNotes | None = None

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

    @property
    def frozen(self) -> bool:
        """Whether this belongs to a parameter that needs no gradient."""
        return self.notes is not None and self.notes.frozen

    @property
    def gradient_is_observed(self) -> bool:
        """Whether this belongs to a parameter whose gradient must be computed dense, as RigL asks."""
        return self.notes is not None and self.notes.gradient_observer is not None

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


class CompilerInput(PackedStorage):
    """The storage of an input that `torch.compile` is tracing with.

    It must keep its values tensor, since the compiler would not notice another in its place.
    """

    __slots__ = ()
    is_compiler_input = True
