"""Training a block's kept weights toward the outputs that the dense model has there."""

from collections.abc import Mapping, Sequence

import torch

from ...compat.torch_private import tensors_in_tree
from .replay import Call
from .working_copy import WorkingCopy

# Adam's largest step, as a share of a layer's mean kept magnitude.
_PEAK_RATE = 0.03
_WARM_UP = 0.1
# Tuning is undone unless it lowers the loss of this many calls.
_CALLS_TO_JUDGE_BY = 4


def tune_block(
    copy: WorkingCopy,
    masks: Mapping[str, torch.Tensor],
    calls: Sequence[Call],
    targets: Sequence[object],
    epochs: int,
) -> None:
    """Change `copy.pruned` under these masks, by one step of Adam for each call and epoch."""
    weights = {name: copy.pruned[name] for name in masks}

    def loss_of(number: int) -> torch.Tensor:
        return _loss(copy, copy.run(copy.pruned, calls[number]), targets[number])

    def judged_loss() -> float:
        return sum(loss_of(n).item() for n in range(0, len(calls), max(1, len(calls) // _CALLS_TO_JUDGE_BY)))

    before, untuned = judged_loss(), {name: weight.clone() for name, weight in weights.items()}
    if not before > 0:
        return
    rates = [
        _PEAK_RATE * (w.abs().sum() / masks[name].sum().clamp(min=1)).item() for name, w in weights.items()
    ]
    optimizer = torch.optim.Adam([{"params": [w]} for w in weights.values()], eps=1e-12, fused=True)
    generator, steps = torch.Generator().manual_seed(0), epochs * len(calls)
    order = torch.cat([torch.randperm(len(calls), generator=generator, device="cpu") for _ in range(epochs)])
    for weight in weights.values():
        weight.requires_grad_()
    for step, number in enumerate(order.tolist(), start=1):
        share = min(1, step / (_WARM_UP * steps), (steps + 1 - step) / ((1 - _WARM_UP) * steps))
        with torch.enable_grad():
            if not (loss := loss_of(number)).requires_grad:
                continue
            gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
        for (name, weight), gradient, group, rate in zip(
            weights.items(), gradients, optimizer.param_groups, rates
        ):
            group["lr"] = rate * share
            weight.grad = (
                None if gradient is None else torch.mul(gradient, masks[name], out=torch.empty_like(weight))
            )
        optimizer.step()
    for weight in weights.values():
        weight.requires_grad_(False).grad = None
    if not judged_loss() < before:
        for name, weight in weights.items():
            weight.copy_(untuned[name])


def _loss(copy: WorkingCopy, output: object, target: object) -> torch.Tensor:
    """Return the mean, over tokens, of the squared error as a share of the target's mean square.

    So the few tokens with huge activations count no more than the others, as under the next norm layer. The
    block's result is its first floating-point tensor, and any other of that shape.
    """
    pairs = [
        pair for pair in zip(tensors_in_tree(output), tensors_in_tree(target)) if pair[0].is_floating_point()
    ]
    loss = torch.zeros((), device="cpu")
    for ours, stored in pairs:
        if ours.shape == stored.shape == pairs[0][0].shape and ours.numel():
            goal = copy.widened(stored)
            squares = goal.square().mean(-1)
            floor = (
                0.1 * squares.median() + 1e-4 * squares.mean() + 1e-30
            )  # A ReLU's output can be all zeros.
            loss = loss + ((ours - goal).square().mean(-1) / (squares + floor)).mean()
    return loss
