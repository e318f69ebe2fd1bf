"""Storing each finished block on disk, so that a pruning run can resume after an interruption.

A resumed run reads the finished blocks' weights from here, and computes the activations again.
"""

from pathlib import Path
from typing import NamedTuple

import torch

from ...files import packed, sources
from ...files.contents import contents_of
from ...tensor import SparseTensor

_REACHED = "/reached"


class PrunedBlock(NamedTuple):
    """The result of pruning a block, by the names of its weights.

    Attributes:
        values: each pruned weight as a dense tensor, in the model's dtype.
        masks: their masks.
        reached: for each weight whose inputs were recorded, one flag per group: whether it received input.
    """

    values: dict[str, torch.Tensor]
    masks: dict[str, torch.Tensor]
    reached: dict[str, torch.Tensor]


class Journal:
    """A folder with one packed file per finished block. It is valid for one run of `prune`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __len__(self) -> int:
        return len(list(self._folder.glob("block-*.safetensors")))

    def write(self, number: int, block: PrunedBlock) -> None:
        tensors: dict[str, torch.Tensor] = {
            name + _REACHED: flags.clone() for name, flags in block.reached.items()
        }
        for name, mask in block.masks.items():
            tensors[name] = SparseTensor.from_dense(block.values[name].contiguous(), mask.contiguous())
        packed.write(self._path(number), contents_of(tensors))

    def read(self, number: int) -> PrunedBlock | None:
        """Return the block, or None if its file is missing or damaged and it has to be pruned again."""
        try:
            tensors = sources.read_all(self._path(number))
        except (FileNotFoundError, ValueError):
            return None
        weights = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, SparseTensor)}
        return PrunedBlock(
            {name: weight.to_dense() for name, weight in weights.items()},
            {name: weight.mask() for name, weight in weights.items()},
            {name.removesuffix(_REACHED): tensors[name] for name in tensors if name not in weights},
        )

    def _path(self, number: int) -> Path:
        return self._folder / f"block-{number}.safetensors"
