"""The models that are measured, and one training step of each dense, masked or packed."""

import copy
import enum
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import sparsetensor as st
from examples.byte_gpt import GPT

from .dense_baseline import use_fastest_products
from .timing import DEVICE


class Weights(enum.Enum):
    """How a model holds its weights."""

    # Unpruned, with the fastest products of stock torch.
    DENSE = enum.auto()
    # Dense and masked, by `torch.nn.utils.prune`.
    MASKED = enum.auto()
    PACKED = enum.auto()
    # As the caller has prepared them.
    AS_GIVEN = enum.auto()


class Workload(NamedTuple):
    """A model, and a function that gives its loss, or that of a copy, on a fixed batch."""

    model: nn.Module
    loss: Callable[[nn.Module], torch.Tensor]


# A GPU needs 8,192 tokens, or 64 images, to be busy.
SEQUENCES, IMAGES = (64, 64) if DEVICE.type == "cuda" else (4, 4)


def gpt(**shape: int) -> Workload:
    """Build GPT-29M, with `shape` overriding its sizes."""
    text = torch.randint(256, (SEQUENCES, 129), device=DEVICE)
    return Workload(GPT(**shape).to(DEVICE), lambda model: model(text))


def gpt2(length: int = 125) -> Workload:
    """Build four of GPT-2's blocks, dropout and all, over a byte vocabulary."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=4, vocab_size=256, bos_token_id=0, eos_token_id=0, use_cache=False)
    text = torch.randint(256, (SEQUENCES, length), device=DEVICE)

    def loss(model: nn.Module) -> torch.Tensor:
        return F.cross_entropy(model(text).logits[:, :-1].flatten(0, 1), text[:, 1:].flatten())

    return Workload(GPT2LMHeadModel(config).to(DEVICE), loss)


def resnet18(memory_format: torch.memory_format = torch.contiguous_format) -> Workload:
    """Build Hugging Face's ResNet-18, for images of 224 x 224."""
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
    """Return a mask that prunes every matrix at random."""
    return {name: torch.rand_like(p) >= sparsity for name, p in model.named_parameters() if p.dim() > 1}


def convert(model: nn.Module, weights: Weights, sparsity: float) -> nn.Module:
    """Make the model hold its weights in the given way, in place, and return it."""
    if weights is Weights.AS_GIVEN:
        return model
    if weights is Weights.DENSE:
        return use_fastest_products(model)
    if weights is Weights.PACKED:
        return st.sparsify(model, random_mask(model, sparsity))
    for name, keep in random_mask(model, sparsity).items():
        owner, _, attribute = name.rpartition(".")
        prune.custom_from_mask(model.get_submodule(owner), attribute, keep)
    return model


def dense_or_packed(model: nn.Module, sparsity: float | None) -> nn.Module:
    """Pack the model under a random mask or, without a sparsity, make it the dense baseline."""
    return convert(model, Weights.PACKED, sparsity) if sparsity else use_fastest_products(model)


class Step:
    """A whole training step with fused AdamW, on a copy of the workload's model unless `in_place` is set."""

    def __init__(
        self,
        workload: Workload,
        weights: Weights,
        sparsity: float = 0.9,
        *,
        in_place: bool = False,
        autocast: bool = False,
    ) -> None:
        self.model = convert(workload.model if in_place else copy.deepcopy(workload.model), weights, sparsity)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.loss, self.autocast = workload.loss, autocast

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.autocast):
            loss = self.loss(self.model)
        loss.backward()
        self.optimizer.step()
