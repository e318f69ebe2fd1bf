"""The residuals of top-k: the gradient entries that were not sent, and are added to the next gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..tensor import SparseTensor, raw
from ..tensor.subclass import pack
from .hook_state import Segment


@dataclass
class SelectionGroup:
    """The parameters from which k entries are selected together. Usually they are one DDP bucket.

    Attributes:
        segments: one for each parameter, in the residual's order.
        residual: what has not been sent yet, in float32 or wider.
        overflowed: whether any rank's gradient held inf or NaN in the latest step.
    """

    segments: tuple[Segment, ...]
    residual: torch.Tensor
    overflowed: torch.Tensor


class Residuals:
    """One rank's residuals. They are kept when DDP regroups its buckets or a mask changes."""

    def __init__(self) -> None:
        # Each key is the `Segment.number` of each parameter in the group.
        self.groups: dict[tuple[int, ...], SelectionGroup] = {}
        # The flat residuals of parameters that are currently in no group, by `Segment.number`. The
        # residual of a packed parameter is packed.
        self._ungrouped: dict[int, torch.Tensor] = {}
        # The keys of a loaded state's groups. They are kept until the first step ends.
        self._stored_groups: list[tuple[int, ...]] = []

    def split(self, segments: Sequence[Segment]) -> list[tuple[Segment, ...]]:
        """Split a bucket's segments into selection groups. Usually there is one group.

        After a restart, DDP runs its first step with a single bucket. This bucket is split into the buckets
        of the saved run, so that the same entries are selected as without the restart.
        """
        by_number = {segment.number: segment for segment in segments}
        stored = [key for key in self._stored_groups if by_number.keys() >= set(key)]
        if sum(map(len, stored)) != len(segments):
            return [tuple(segments)]
        return [tuple(by_number[number] for number in key) for key in stored]

    def end_step(self) -> None:
        """Forget the groups of a loaded state, since DDP has its own buckets again after one step."""
        self._stored_groups = []

    def group(self, segments: tuple[Segment, ...], like: torch.Tensor) -> SelectionGroup:
        """Return the group of these segments. A new group takes over their residuals from any older groups.

        The residual has the device of `like`. Its dtype is float32, or the dtype of `like` if that is wider.
        """
        key = tuple(segment.number for segment in segments)
        if key in self.groups and self.groups[key].segments == segments:
            return self.groups[key]
        for other in [other for other in self.groups if not set(key).isdisjoint(other)]:
            self._ungrouped.update(_copies_by_parameter(self.groups.pop(other)))
        dtype = torch.promote_types(like.dtype, torch.float32)
        residual = like.new_zeros(sum(segment.length for segment in segments), dtype=dtype)
        for segment, part in zip(segments, residual.split([segment.length for segment in segments])):
            if segment.number in self._ungrouped:
                _restore(part, segment, self._ungrouped.pop(segment.number).to(like.device))
        self.groups[key] = SelectionGroup(segments, residual, like.new_zeros((), dtype=torch.bool))
        return self.groups[key]

    def state_dict(self) -> dict[str, Any]:
        """Return copies of the residuals by parameter number, and each group's numbers."""
        residuals = dict(self._ungrouped)
        for group in self.groups.values():
            residuals.update(_copies_by_parameter(group))
        keys = dict.fromkeys([*self._stored_groups, *self.groups])
        # Format 1 has a correction factor for each group's threshold, where 1 means no correction.
        return {"residuals": residuals, "groups": [(list(key), torch.ones(())) for key in keys]}

    @staticmethod
    def from_state_dict(stored: dict[str, Any]) -> "Residuals":
        new = Residuals()
        new._ungrouped = dict(stored["residuals"])
        new._stored_groups = [tuple(key) for key, _ in stored["groups"]]
        return new


def _copies_by_parameter(group: SelectionGroup) -> dict[int, torch.Tensor]:
    """Return a copy of each parameter's residual, by number. It is flat, and packed if the parameter is."""
    parts = {}
    for segment, part in zip(group.segments, group.residual.split([s.length for s in group.segments])):
        if segment.pattern is None:
            parts[segment.number] = part.clone()
        else:
            values = torch.cat([part[: segment.pattern.nnz], part.new_zeros(1)])
            parts[segment.number] = raw.assemble(segment.pattern, values, (segment.numel,), (1,))
    return parts


def _restore(part: torch.Tensor, segment: Segment, old: torch.Tensor) -> None:
    """Copy a parameter's old residual into its part of a group. Entries that a new mask drops are lost."""
    if old.shape != (segment.numel,):
        raise ValueError(
            f"the loaded TopKState is another model's: it has {old.numel()} residuals for a parameter of "
            f"{segment.numel} entries"
        )
    if segment.pattern is None:
        part.copy_(old.to_dense() if isinstance(old, SparseTensor) else old)
    else:
        part[: segment.pattern.nnz] = raw.kept(pack(old, segment.pattern, (1,)))
