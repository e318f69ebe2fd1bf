"""`MaskHistory`: what `EarlyBird` remembers of each weight, divided over the ranks as the weight is."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..model import sharded
from ..model.weight import Weight
from .budgets import Quota
from .from_scores import Scores
from .model_weights import ModelWeights
from .selection import keep_highest

_SET_BITS_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class MaskHistory:
    """The latest masks of some weights, at one bit for each entry, and moving averages of their magnitudes.

    The tensors are kept by name, and those of a sharded weight are DTensors. `torch.distributed.checkpoint`
    can therefore save them, and load them on another number of ranks.

    Attributes:
        masks: for each weight, a matrix of bytes with one column for each of `window` masks, the newest last.
        averages: for each weight, the averaged magnitudes, if `decay` is not zero.
        length: how many of the columns hold a mask so far.
        has_averages: whether the averages have been computed, and not only allocated.
    """

    def __init__(self, window: int, decay: float) -> None:
        self.window, self.decay, self.length = window, decay, 0
        self.masks: dict[str, torch.Tensor] = {}
        self.averages: dict[str, torch.Tensor] = {}
        self.has_averages = False

    def append(self, weights: ModelWeights, quota: Quota) -> tuple[int, list[int]]:
        """Add the mask that the weights would get now. This is a collective.

        Returns:
            How many entries it keeps, and in how many it differs from each earlier mask, oldest first.
        """
        self.allocate(weights)
        scores = self._updated_averages(weights) if self.decay else Scores.magnitudes(weights)
        counts, flips = scores.counts(quota), {}
        for name, weight in weights.own.items():
            keep = keep_highest(scores.keys(name, weight.gathered()), counts[name])
            newest = sharded.local_part(weight.divide(torch.from_numpy(np.packbits(keep.cpu().numpy()))))
            self.masks[name] = self.masks[name].clone()  # A state dict may hold the old tensor.
            masks = sharded.local_part(self.masks[name])
            flips[name] = [_count_set(column ^ newest) for column in masks.T]
            masks.copy_(torch.cat([masks[:, 1:], newest[:, None]], dim=1))
        differences = weights.total(
            (self.window,), lambda name, total: total.add_(total.new_tensor(flips[name]))
        )
        earlier, self.length = self.length, min(self.window, self.length + 1)
        return sum(counts.values()), differences[self.window - earlier :].tolist()

    def newest(self, name: str, weight: Weight) -> torch.Tensor:
        """Return the newest mask of a whole weight. For a sharded weight, this is a collective."""
        bits = sharded.whole_of(self.masks[name])[:, -1].cpu().numpy()
        keep = np.unpackbits(bits, count=weight.shape.numel()).view(bool)
        return torch.from_numpy(keep).view(weight.shape).to(weight.device)

    def allocate(self, weights: ModelWeights) -> None:
        """Create any missing tensor, and divide those of a weight that has been sharded meanwhile."""
        for name, weight in weights.own.items():
            if name not in self.masks:
                self.masks[name] = torch.zeros(self._mask_shape(weight), dtype=torch.uint8, device="cpu")
            if self.decay and name not in self.averages:
                self.averages[name] = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
            for tensors in (self.masks, self.averages):
                if name in tensors and not sharded.is_shard(tensors[name]):
                    tensors[name] = weight.divide(tensors[name])

    def state_dict(self) -> dict[str, Any]:
        """Return the history, in tensors that later steps do not change."""
        counts = {"length": self.length, "has_averages": self.has_averages}
        return counts | {"masks": dict(self.masks), "averages": dict(self.averages)}

    def load_state_dict(self, state: Mapping[str, Any], weights: ModelWeights) -> None:
        """Copy this rank's weights' part of a stored history, or raise and change nothing."""
        if state["has_averages"] and not self.decay:
            raise ValueError("this state has averaged scores: make the EarlyBird with the same `average`")
        masks, averages = {}, {}
        for name, weight in weights.own.items():
            stored = state["masks"].get(name)
            if stored is None or (stored.shape, stored.dtype) != (self._mask_shape(weight), torch.uint8):
                raise ValueError(f"this EarlyBird's stored masks are damaged, or lack {name!r}")
            masks[name] = stored.clone() if sharded.is_shard(stored) else stored.to("cpu", copy=True)
            if state["has_averages"]:
                stored = state["averages"].get(name)
                if stored is None or stored.shape != weight.shape:
                    raise ValueError(f"this EarlyBird's stored averages are damaged, or lack {name!r}")
                averages[name] = stored.clone()
        self.masks, self.averages = masks, averages
        self.length, self.has_averages = state["length"], state["has_averages"]

    def _mask_shape(self, weight: Weight) -> tuple[int, int]:
        return math.ceil(weight.shape.numel() / 8), self.window

    def _updated_averages(self, weights: ModelWeights) -> Scores:
        """Add the weights' magnitudes to the averages, and return those as scores."""
        for name, weight in weights.own.items():
            average = weight.divide(weight.gathered().to_dense().abs().float())
            if self.has_averages:
                own = sharded.local_part(average)
                own.lerp_(sharded.local_part(self.averages[name]).to(own.device), self.decay)
            self.averages[name] = average
        self.has_averages = True
        return Scores(
            weights,
            lambda name, weight: sharded.whole_of(self.averages[name]),
            lambda name: sharded.local_part(self.averages[name]),
        )


def _count_set(bits: torch.Tensor) -> int:
    return int(_SET_BITS_IN_BYTE[bits.cpu().numpy()].sum(dtype=np.int64))
