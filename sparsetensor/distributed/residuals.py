"""The residuals of top-k: the gradient entries that were not sent, and are added to the next gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..tensor import SparseTensor, raw
from ..tensor.subclass import pack
from .hook_state import BucketPiece


@dataclass
class SelectionGroup:
    """The parameters from which k entries are selected together. Usually they are one DDP bucket.

    Attributes:
        pieces: the parameters' parts of the residual, in order.
        residual: what has not been sent yet, in float32 or wider.
        overflowed: whether any rank's gradient held inf or NaN in the latest step.
    """

    pieces: tuple[BucketPiece, ...]
    residual: torch.Tensor
    overflowed: torch.Tensor


class Residuals:
    """One rank's residuals. They are kept when DDP regroups its buckets or a mask changes."""

    def __init__(self) -> None:
        # Each key is the `BucketPiece.number` of each parameter in the group.
        self.groups: dict[tuple[int, ...], SelectionGroup] = {}
        # The flat residuals of parameters that are currently in no group, by `BucketPiece.number`. The
        # residual of a packed parameter is packed.
        self._ungrouped: dict[int, torch.Tensor] = {}
        # The keys of a loaded state's groups. They are kept until the first step ends.
        self._stored_groups: list[tuple[int, ...]] = []

    def split(self, pieces: Sequence[BucketPiece]) -> list[tuple[BucketPiece, ...]]:
        """Split a bucket's pieces into selection groups. Usually there is one group.

        After a restart, DDP runs its first step with a single bucket. This bucket is split into the buckets
        of the saved run, so that the same entries are selected as without the restart.
        """
        by_number = {piece.number: piece for piece in pieces}
        stored = [key for key in self._stored_groups if by_number.keys() >= set(key)]
        if sum(map(len, stored)) != len(pieces):
            return [tuple(pieces)]
        return [tuple(by_number[number] for number in key) for key in stored]

    def end_step(self) -> None:
        """Forget the groups of a loaded state, since DDP has its own buckets again after one step."""
        self._stored_groups = []

    def group(self, pieces: tuple[BucketPiece, ...], like: torch.Tensor) -> SelectionGroup:
        """Return the group of these pieces. A new group takes over their residuals from any older groups.

        The residual has the device of `like`. Its dtype is float32, or the dtype of `like` if that is wider.
        """
        key = tuple(piece.number for piece in pieces)
        if key in self.groups and self.groups[key].pieces == pieces:
            return self.groups[key]
        for other in [other for other in self.groups if not set(key).isdisjoint(other)]:
            self._ungrouped.update(_copies_by_parameter(self.groups.pop(other)))
        dtype = torch.promote_types(like.dtype, torch.float32)
        residual = like.new_zeros(sum(piece.length for piece in pieces), dtype=dtype)
        for piece, part in zip(pieces, residual.split([piece.length for piece in pieces])):
            if piece.number in self._ungrouped:
                _restore(part, piece, self._ungrouped.pop(piece.number).to(like.device))
        self.groups[key] = SelectionGroup(pieces, residual, like.new_zeros((), dtype=torch.bool))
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
    for piece, part in zip(group.pieces, group.residual.split([piece.length for piece in group.pieces])):
        if piece.pattern is None:
            parts[piece.number] = part.clone()
        else:
            values = torch.cat([part[: piece.pattern.nnz], part.new_zeros(1)])
            parts[piece.number] = raw.assemble(piece.pattern, values, (piece.numel,), (1,))
    return parts


def _restore(part: torch.Tensor, piece: BucketPiece, old: torch.Tensor) -> None:
    """Copy a parameter's old residual into its part of a group. Entries that a new mask drops are lost."""
    if old.shape != (piece.numel,):
        raise ValueError(
            f"the loaded TopKState is another model's: it has {old.numel()} residuals for a parameter of "
            f"{piece.numel} entries"
        )
    if piece.pattern is None:
        part.copy_(old.to_dense() if isinstance(old, SparseTensor) else old)
    else:
        part[: piece.pattern.nnz] = raw.kept(pack(old, piece.pattern, (1,)))
