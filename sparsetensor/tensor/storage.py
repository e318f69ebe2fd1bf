"""The packed storage that a SparseTensor and all its views share.

The value of the pruned positions, the background, is stored after the kept values and need not be zero. A
pointwise op can therefore run once over all `nnz + 1` values, and is exact even if it does not preserve
zeros. For example, Adam's `m / v.sqrt().add_(eps)` stays packed.
"""

import torch

from ..backends.interface import bits
from ..compat.torch_private import is_fake
from .parameter_info import ParameterInfo
from .pattern import Pattern


class PackedStorage:
    """The packed form of a flat dense buffer.

    Storage that is not mask-locked switches to a full pattern when a write gives its pruned positions
    different values.

    Attributes:
        pattern: which positions of the buffer are kept.
        values: the kept values and then the background, which is the value of every pruned position.
        mask_locked: whether the storage belongs to a parameter or its gradient. The background is then always
            zero, and a write never changes the pattern.
        name: the name of the parameter that the storage belongs to or was copied from, for messages.
        info: what is known about the parameter that owns the storage, or None if no parameter owns it.
    """

    __slots__ = ("__weakref__", "info", "mask_locked", "name", "pattern", "values")
    is_compiler_input = False

    def __init__(
        self, pattern: Pattern, values: torch.Tensor, *, mask_locked: bool = False, name: str | None = None
    ) -> None:
        self.pattern = pattern
        self.values = values
        self.mask_locked = mask_locked
        self.name = name
        self.info: ParameterInfo | None = None

    @property
    def kept(self) -> torch.Tensor:
        """A view of the values without the background."""
        return self.values[: self.pattern.nnz]

    @property
    def background(self) -> torch.Tensor:
        """A view of the background. It has one element, or none if nothing is pruned."""
        return self.values[self.pattern.nnz :]

    @property
    def frozen(self) -> bool:
        """Whether this belongs to a parameter that needs no gradient."""
        return self.info is not None and self.info.frozen

    @property
    def gradient_is_observed(self) -> bool:
        """Whether the owning parameter's gradient must be computed dense, for an observer such as RigL."""
        return self.info is not None and self.info.gradient_observer is not None

    def has_zero_background(self) -> bool:
        """Return whether pruned positions are zero. This synchronizes the device unless mask-locked."""
        return self.mask_locked or self.values.is_meta or not self.background.any()

    def describe(self) -> str:
        """Return what to call this storage in a message."""
        return "a packed parameter or gradient" if self.name is None else f"parameter {self.name!r}"

    def write(self, buffer: torch.Tensor) -> None:
        """Replace the contents with those of a flat dense buffer, which must not be used afterwards.

        Mask-locked storage copies only the kept entries. Other storage keeps every value: it stays packed if
        all pruned positions have the same bits, and otherwise stores the whole buffer.
        """
        pattern = self.pattern
        values = pattern.gather(buffer)
        if self.mask_locked or pattern.full or buffer.is_meta or self._find_background(buffer, values):
            self.values.copy_(values)
        else:
            self.pattern, self.values = Pattern.all_kept(pattern.numel, pattern.device), buffer

    def _find_background(self, buffer: torch.Tensor, values: torch.Tensor) -> bool:
        """Set the background in `values`, and return whether `values` then represents the buffer exactly."""
        # For a compiler input, `torch.equal` below breaks the graph.
        if is_fake(buffer) and not self.is_compiler_input:
            return False
        pattern = self.pattern
        values[-1].copy_(buffer[0 if is_fake(buffer) else pattern.first_pruned()])
        return torch.equal(bits(pattern.scatter(values)), bits(buffer))


class CompilerInput(PackedStorage):
    """The storage of an input that `torch.compile` is tracing with.

    Its values tensor must never be replaced, because the compiler would not notice the replacement.
    """

    __slots__ = ()
    is_compiler_input = True
