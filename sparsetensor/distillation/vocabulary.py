"""The KL divergence between two language models' predictions, computed a few tokens at a time.

Over a large vocabulary, a batch's logits can take more memory than the model. So each chunk's logits are
computed, differentiated and freed at once, and the backward pass only scales the stored gradients.
"""

from typing import NamedTuple

import torch
from torch import nn

from ..compat.torch_private import AutogradContext
from ..pruning.blockwise.spared import vocabulary_head

_LOGITS_AT_ONCE = 2**22
# A product with fewer tokens than this would spend its time on reading the head's weight.
_FEWEST_TOKENS = 64


class Head(NamedTuple):
    """A model's last layer, and the factor by which the model multiplies that layer's output."""

    layer: nn.Module
    scale: float

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.layer(hidden)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits if self.scale == 1 else logits * self.scale


def head_layer(model: nn.Module) -> nn.Module | None:
    """Return the head over the model's vocabulary, if it has one.

    A Hugging Face model declares its head. Its classifier may be as wide as a table of token types by chance.
    """
    layer = vocabulary_head(model)
    declared = [m.get_output_embeddings() for m in model.modules() if hasattr(m, "get_output_embeddings")]  # type: ignore[operator]
    return layer if not declared or layer in declared else None


def divergence(
    heads: tuple[Head, Head], hidden: torch.Tensor, target: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Return the weighted sum over the tokens of KL(teacher || student).

    Args:
        heads: the student's head, and the teacher's.
        hidden: the input of the student's head.
        target: the input of the teacher's head.
        weights: a weight for each token.
    """
    ours, theirs = heads
    needs_gradients = torch.is_grad_enabled()
    trained = [parameter for parameter in ours.layer.parameters() if parameter.requires_grad]
    at_once = max(_FEWEST_TOKENS, _LOGITS_AT_ONCE // len(next(ours.layer.parameters())))
    chunks = (t.detach().reshape(weights.numel(), -1).split(at_once) for t in (hidden, target, weights))
    total, of_hidden, of_head = weights.new_zeros(()), [], list[torch.Tensor]()
    for part, goal, weight in zip(*chunks):
        logits = ours.logits(part.requires_grad_(needs_gradients))
        with torch.no_grad():
            divergences, gradient = _compare(logits, theirs.logits(goal).to(logits.device))
            total = total + (divergences * weight).sum()
        if needs_gradients:
            first, *others = torch.autograd.grad(logits, [part, *trained], gradient.mul_(weight))
            of_hidden.append(first)
            of_head = [old.add_(new) for old, new in zip(of_head, others)] or others
        del logits, gradient  # They are freed before the next chunk's are made.
    if not needs_gradients:
        return total
    gradients = [torch.cat(of_hidden).view(hidden.shape), *of_head]
    return _WithGradients.apply(total, gradients, hidden, *trained)  # type: ignore[no-any-return]


def _compare(logits: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's divergence, and its gradient with respect to `logits`. This overwrites `target`."""
    if target.shape != logits.shape:
        raise ValueError(
            f"the student predicts {logits.shape[-1]:,} tokens, and the teacher {target.shape[-1]:,}: they "
            "need the same vocabulary"
        )
    expected, found = target.log_softmax(-1), logits.log_softmax(-1)
    probabilities = torch.exp(expected, out=target)
    divergences = expected.sub_(found).mul_(probabilities).sum(-1, keepdim=True)
    return divergences, found.exp_().sub_(probabilities)


class _WithGradients(torch.autograd.Function):
    """Returns a number whose gradients with respect to the inputs are known already."""

    @staticmethod
    def forward(
        ctx: AutogradContext, value: torch.Tensor, gradients: list[torch.Tensor], *inputs: torch.Tensor
    ) -> torch.Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(gradient.mul_(grad) for gradient in ctx.gradients)
