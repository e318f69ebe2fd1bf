"""What a SparseTensor and all its views share."""

from collections.abc import Callable
from typing import Literal

import torch

from ..backends.interface import bits
from ..compat.torch_private import is_fake
from .pattern import Pattern


class PackedStorage:
    """A dense buffer that is never stored: a pattern, its kept values, and the background.

    `mask_locked` storage belongs to a parameter or its gradient: its background is zero and a write
    never changes its pattern. `frozen` and `name` describe the parameter, which its aliases cannot reach.
    `dense_load` says how a dense checkpoint fitted the mask, until training starts: see `resuming`.
    An `observer` is shown each gradient dense, before it is masked.
    A `traced_input` must keep its values tensor, since the compiler would not notice another in its place.
    """

    __slots__ = (
        "dense_load",
        "frozen",
        "mask_locked",
        "name",
        "observer",
        "pattern",
        "traced_input",
        "values",
    )

    def __init__(
        self, pattern: Pattern, values: torch.Tensor, *, mask_locked: bool = False, name: str | None = None
    ) -> None:
        self.pattern = pattern
        self.values = values
        self.mask_locked = mask_locked
        self.frozen = self.traced_input = False
        self.name = name
        self.dense_load: Literal["fitted", "hollow", "cut"] | None = None
        self.observer: Callable[[torch.Tensor], None] | None = None

    @property
    def kept(self) -> torch.Tensor:
        return self.values[: self.pattern.nnz]

    @property
    def background(self) -> torch.Tensor:
        """One element, or none if nothing is pruned."""
        return self.values[self.pattern.nnz :]

    def has_zero_background(self) -> bool:
        """Waits for the device, unless the storage is mask_locked."""
        return self.mask_locked or self.values.is_meta or not self.background.any()

    def describe(self) -> str:
        return "a packed parameter or gradient" if self.name is None else f"parameter {self.name!r}"

    def write(self, buffer: torch.Tensor) -> None:
        """Take new contents from a flat dense buffer that the caller gives up.

        Pinned storage takes the kept entries. Any other takes everything: packed if all pruned positions
        hold the same bits, and fully stored if not.
        """
        pattern = self.pattern
        values = pattern.gather(buffer)
        if self.mask_locked or pattern.full or buffer.is_meta or self._fits(buffer, values):
            self.values.copy_(values)
        else:
            self.pattern, self.values = Pattern.all_kept(pattern.numel, pattern.device), buffer

    def _fits(self, buffer: torch.Tensor, values: torch.Tensor) -> bool:
        """Sets the background of `values`, and says whether they now stand for the buffer."""
        if is_fake(buffer) and not self.traced_input:  # For an input, the test below breaks the graph.
            return False
        pattern = self.pattern
        values[-1].copy_(buffer[0 if is_fake(buffer) else pattern.first_pruned()])
        return torch.equal(bits(pattern.scatter(values)), bits(buffer))
