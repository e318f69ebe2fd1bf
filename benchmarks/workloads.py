"""The models that are measured, and one training step of each under each peer."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune

import sparsetensor as st
from examples.byte_gpt import GPT

from .timing import DEVICE


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[nn.Module], torch.Tensor]


def gpt(rows: int = 4, **shape: int) -> Workload:
    text = torch.randint(256, (rows, 129), device=DEVICE)
    return Workload(GPT(**shape).to(DEVICE), lambda model: model(text))


WORKLOADS: dict[str, Callable[[], Workload]] = {"GPT-29M": gpt}


def random_mask(model: nn.Module, sparsity: float) -> dict[str, torch.Tensor]:
    """Every matrix, pruned at random."""
    return {name: torch.rand_like(p) >= sparsity for name, p in model.named_parameters() if p.dim() > 1}


def prepared(model: nn.Module, peer: str, sparsity: float) -> nn.Module:
    """`model` itself as "dense", "prune" (torch.nn.utils.prune) or "ours"."""
    if peer == "ours":
        return st.sparsify(model, random_mask(model, sparsity))
    if peer == "prune":
        for name, keep in random_mask(model, sparsity).items():
            owner, _, attribute = name.rpartition(".")
            prune.custom_from_mask(model.get_submodule(owner), attribute, keep)
    return model


class Step:
    """A whole training step with fused AdamW."""

    def __init__(self, workload: Workload, peer: str, sparsity: float = 0.9, in_place: bool = False) -> None:
        self.model = prepared(workload.model if in_place else copy.deepcopy(workload.model), peer, sparsity)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.loss = workload.loss

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        self.loss(self.model).backward()
        self.optimizer.step()
