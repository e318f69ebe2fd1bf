"""What top-k has not sent yet: one vector a bucket, which follows its parameters when buckets change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..tensor import SparseTensor
from ..tensor.packing import pack
from ..tensor.storage import PackedStorage
from ..tensor.subclass import wrap
from .hook_state import Piece


@dataclass
class Group:
    """The parameters that share one choice of k entries."""

    pieces: tuple[Piece, ...]
    residual: torch.Tensor
    aim: torch.Tensor
    # Whether any rank's gradient held inf or NaN in the latest step.
    overflowed: torch.Tensor


class Residuals:
    def __init__(self) -> None:
        self.groups: dict[tuple[int, ...], Group] = {}
        # By parameter number, for those in no group now: flat, and a SparseTensor if the parameter is.
        self._loose: dict[int, torch.Tensor] = {}
        # The groups of a loaded state, with their aims, until its first step is over.
        self._loaded: dict[tuple[int, ...], torch.Tensor] = {}

    def split(self, pieces: Sequence[Piece]) -> list[tuple[Piece, ...]]:
        """A bucket's groups. After a restart DDP takes one step with a single bucket, which is then split
        as the stored run's were, so that the same entries are chosen."""
        by_number = {piece.number: piece for piece in pieces}
        stored = [key for key in self._loaded if by_number.keys() >= set(key)]
        if sum(map(len, stored)) != len(pieces):
            return [tuple(pieces)]
        return [tuple(by_number[number] for number in key) for key in stored]

    def end_step(self) -> None:
        self._loaded = {}

    def group(self, pieces: tuple[Piece, ...], like: torch.Tensor) -> Group:
        key = tuple(piece.number for piece in pieces)
        if key in self.groups and self.groups[key].pieces == pieces:
            return self.groups[key]
        for other in [other for other in self.groups if not set(key).isdisjoint(other)]:
            self._loose.update(_by_parameter(self.groups.pop(other)))
        dtype = torch.promote_types(like.dtype, torch.float32)
        residual = like.new_zeros(sum(piece.length for piece in pieces), dtype=dtype)
        for piece, part in zip(pieces, residual.split([piece.length for piece in pieces])):
            if piece.number in self._loose:
                _restore(part, piece, self._loose.pop(piece.number).to(like.device))
        aim = self._loaded.get(key, torch.ones(())).to(residual, copy=True)
        self.groups[key] = Group(pieces, residual, aim, like.new_zeros((), dtype=torch.bool))
        return self.groups[key]

    def state_dict(self) -> dict[str, Any]:
        residuals = dict(self._loose)
        for group in self.groups.values():
            residuals.update(_by_parameter(group))
        aims = self._loaded | {key: group.aim.clone() for key, group in self.groups.items()}
        return {"residuals": residuals, "groups": [(list(key), aim) for key, aim in aims.items()]}

    @staticmethod
    def loaded(stored: dict[str, Any]) -> "Residuals":
        new = Residuals()
        new._loose = dict(stored["residuals"])
        new._loaded = {tuple(key): aim for key, aim in stored["groups"]}
        return new


def _by_parameter(group: Group) -> dict[int, torch.Tensor]:
    """Copies."""
    parts = {}
    for piece, part in zip(group.pieces, group.residual.split([piece.length for piece in group.pieces])):
        if piece.pattern is None:
            parts[piece.number] = part.clone()
        else:
            values = torch.cat([part[: piece.pattern.nnz], part.new_zeros(1)])
            parts[piece.number] = wrap(PackedStorage(piece.pattern, values), (piece.numel,), (1,))
    return parts


def _restore(part: torch.Tensor, piece: Piece, old: torch.Tensor) -> None:
    """Under a new mask, survivors keep their residuals."""
    if old.shape != (piece.numel,):
        raise ValueError(
            f"the loaded TopKState is another model's: it has {old.numel()} residuals for a parameter of "
            f"{piece.numel} entries"
        )
    if piece.pattern is None:
        part.copy_(old.to_dense() if isinstance(old, SparseTensor) else old)
    else:
        part[: piece.pattern.nnz] = pack(old, piece.pattern, (1,))._packed.kept
