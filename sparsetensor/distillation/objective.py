"""The loss of a distillation: how far the student's outputs are from the teacher's.

A model with a head over its vocabulary gets the KL divergence, and any other model the squared error.
Matching each block's hidden states as well, as SquareHead does, gained nothing after `prune` on our three
models.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from ..model.stacks import StopForward
from ..pruning.batches import (
    as_keywords,
    call_model,
    example_count,
    examples,
    has_decoder,
    padding_masks,
    tensors_in,
)
from ..pruning.blockwise.regrouping import first_tokens
from .data import inputs_for, moved_to
from .vocabulary import Head, divergence, head_layer

Loss = Callable[[Any, Any, Any], torch.Tensor]


class Objective(nn.Module):
    """Runs both models on a batch, and compares them. Only the student is a submodule, for DDP's sake.

    Args:
        student: the model that is trained.
        teacher: the model that it imitates, in any dtype and on any device.
        loss: the user's loss, which replaces the default one.
        sample: a batch, from which the scale of the teacher's outputs is read.
    """

    def __init__(self, student: nn.Module, teacher: nn.Module, loss: Loss | None, sample: object) -> None:
        super().__init__()
        self.student, self._models, self._loss = student, (student, teacher), loss
        self._heads: tuple[Head, Head] | None = None
        self._scales: list[float] = []
        if loss is None:
            ours, theirs = (_find_head(model, sample) for model in self._models)
            self._heads = (ours._replace(scale=theirs.scale), theirs) if ours and theirs else None
            if self._heads is None:
                outputs = _vectors(_run(teacher, sample, None), masks := _masks(student, sample))
                self._scales = [_variance(output, masks) for output in outputs]

    def forward(self, batch: object) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the loss, and how far it is above the loss that the teacher's own outputs would have."""
        (student, teacher), heads = self._models, self._heads or (None, None)
        with torch.no_grad():
            theirs = _run(teacher, batch, heads[1])
        ours = _run(student, batch, heads[0])
        if self._loss is not None:
            targets, inputs = moved_to(student, theirs), moved_to(student, batch)
            loss = self._loss(ours, targets, inputs)
            if not isinstance(loss, torch.Tensor) or loss.dim():
                raise TypeError(
                    "loss must return a tensor with one number, which is a mean over the examples"
                )
            with torch.no_grad():
                return loss, loss - self._loss(targets, targets, inputs)
        masks = _masks(student, batch)
        if self._heads is not None:
            # An encoder-decoder's head sees the decoder's tokens, whose mask comes last.
            own_masks = masks[-1:] if has_decoder(student) else masks
            weights = _token_weights(ours, own_masks)
            loss = divergence(self._heads, ours, theirs, weights)
        else:
            loss = self._output_error(ours, theirs, masks)
        return loss, loss.detach()

    def _output_error(self, output: object, target: object, masks: list[torch.Tensor]) -> torch.Tensor:
        """Return the mean squared error of the outputs, as a fraction of the teacher's variance."""
        ours, theirs = _vectors(output, masks), _vectors(target, masks)
        shapes = [[tuple(tensor.shape) for tensor in some] for some in (ours, theirs)]
        if not ours or shapes[0] != shapes[1]:
            raise ValueError(
                f"the student's floating-point outputs have the shapes {shapes[0]}, and the teacher's have "
                f"{shapes[1]}: pass a loss that compares them"
            )
        errors = []
        for one, goal, scale in zip(ours, theirs, self._scales):
            difference = _wide(one) - goal.to(one.device)
            weights = _token_weights(one, masks)
            errors.append((difference.square().mean(-1) * weights).sum() / scale)
        return torch.stack(errors).mean()


def _run(model: nn.Module, batch: object, head: Head | None) -> Any:
    """Return the model's output or, if a head is given, that head's input, without computing any logits."""
    output: list[object] = []

    def stop(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        output.append(inputs[0])
        raise StopForward

    with ExitStack() as hooks, suppress(StopForward):
        if head is not None:
            hooks.enter_context(head.layer.register_forward_pre_hook(stop))
        output.append(call_model(model, inputs_for(model, batch)))
    return output[0]


def _find_head(model: nn.Module, sample: object) -> Head | None:
    """Return the head over the vocabulary, if the model has one whose result is the model's first output."""
    if (layer := head_layer(model)) is None:
        return None
    found: list[torch.Tensor] = []
    sample = examples(sample, slice(1)) if example_count(sample) else sample
    with layer.register_forward_hook(lambda *call: found.append(call[2].clone())):
        results = _results(call_model(model, first_tokens(model, inputs_for(model, sample))))
    if len(found) != 1 or not results or results[0].shape != found[0].shape:
        return None
    # Some models scale their logits after the head. Differences ignore a shift, such as log_softmax's.
    final, raw = (logits.reshape(-1, logits.shape[-1])[0].float().diff() for logits in (results[0], found[0]))
    return Head(layer, (final / raw).nanmedian().nan_to_num(1).item())


def _results(output: object) -> list[torch.Tensor]:
    """Return the floating-point tensors of an output, without scalars such as the model's own loss."""
    return [t for t in tensors_in(output) if t.is_floating_point() and t.dim() and t.numel()]


def _vectors(output: object, masks: list[torch.Tensor]) -> list[torch.Tensor]:
    """Like `_results`, but one number for each token, such as a span's score, becomes a vector."""
    return [t[..., None] if any(t.shape == mask.shape for mask in masks) else t for t in _results(output)]


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _masks(model: nn.Module, batch: object) -> list[torch.Tensor]:
    """Return the masks of the real tokens: none, one, or an encoder's and then a decoder's."""
    named = as_keywords(model, batch)
    # sentence-transformers takes its features as one argument.
    candidates = [named, *named.values()] if isinstance(named, dict) else []
    masks = next(
        filter(None, (padding_masks(model, dict(c)) for c in candidates if isinstance(c, Mapping))), {}
    )
    return list({id(mask): mask for mask in masks.values()}.values())


def _token_weights(tensor: torch.Tensor, masks: list[torch.Tensor]) -> torch.Tensor:
    """Weight each vector along the last dimension, so that examples count alike and padding does not."""
    weights = torch.ones(tensor.shape[:-1], device=tensor.device)
    for mask in masks:
        if weights.shape == mask.shape:
            weights *= mask.to(tensor.device)
    if weights.dim() > 1:
        weights /= weights.sum(list(range(1, weights.dim())), keepdim=True).clamp(min=1)
    return weights / (len(weights) if weights.dim() else 1)


def _variance(output: torch.Tensor, masks: list[torch.Tensor]) -> float:
    weights, values = _token_weights(output, masks)[..., None] / output.shape[-1], _wide(output)
    variance = ((values - (values * weights).sum()).square() * weights).sum().item()
    return variance if 0 < variance < math.inf else 1.0
