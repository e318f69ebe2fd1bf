"""The models that are measured, and one training step of each under each peer."""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import sparsetensor as st
from examples.byte_gpt import GPT

from .dense_baseline import at_its_fastest
from .timing import DEVICE


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[nn.Module], torch.Tensor]


# A GPU needs 8,192 tokens, or 64 images, to be busy.
ROWS, IMAGES = (64, 64) if DEVICE.type == "cuda" else (4, 4)


def gpt(**shape: int) -> Workload:
    text = torch.randint(256, (ROWS, 129), device=DEVICE)
    return Workload(GPT(**shape).to(DEVICE), lambda model: model(text))


def gpt2(length: int = 125) -> Workload:
    """Four of GPT-2's blocks, dropout and all, over a byte vocabulary."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=4, vocab_size=256, bos_token_id=0, eos_token_id=0, use_cache=False)
    text = torch.randint(256, (ROWS, length), device=DEVICE)

    def loss(model: nn.Module) -> torch.Tensor:
        return F.cross_entropy(model(text).logits[:, :-1].flatten(0, 1), text[:, 1:].flatten())

    return Workload(GPT2LMHeadModel(config).to(DEVICE), loss)


def resnet18(memory_format: torch.memory_format = torch.contiguous_format) -> Workload:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    images, labels = (
        torch.randn(IMAGES, 3, 224, 224, device=DEVICE).contiguous(memory_format=memory_format),
        torch.randint(1000, (IMAGES,), device=DEVICE),
    )
    return Workload(
        ResNetForImageClassification(config).to(DEVICE, memory_format=memory_format),
        lambda model: model(images, labels).loss,
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "GPT-29M": gpt,
    "GPT-2 blocks": gpt2,
    "ResNet-18": resnet18,
    "ResNet-18, channels last": partial(resnet18, torch.channels_last),
}


def random_mask(model: nn.Module, sparsity: float) -> dict[str, torch.Tensor]:
    """Every matrix, pruned at random."""
    return {name: torch.rand_like(p) >= sparsity for name, p in model.named_parameters() if p.dim() > 1}


def prepared(model: nn.Module, peer: str, sparsity: float) -> nn.Module:
    """`model` itself as "dense" (at its fastest), "prune" (torch.nn.utils.prune) or "ours"."""
    if peer == "dense":
        return at_its_fastest(model)
    if peer == "ours":
        return st.sparsify(model, random_mask(model, sparsity))
    if peer == "prune":
        for name, keep in random_mask(model, sparsity).items():
            owner, _, attribute = name.rpartition(".")
            prune.custom_from_mask(model.get_submodule(owner), attribute, keep)
    return model


class Step:
    """A whole training step with fused AdamW."""

    def __init__(
        self,
        workload: Workload,
        peer: str,
        sparsity: float = 0.9,
        in_place: bool = False,
        autocast: bool = False,
    ) -> None:
        self.model = prepared(workload.model if in_place else copy.deepcopy(workload.model), peer, sparsity)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.loss, self.autocast = workload.loss, autocast

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.autocast):
            loss = self.loss(self.model)
        loss.backward()
        self.optimizer.step()
