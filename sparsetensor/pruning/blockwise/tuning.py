"""Training a block's kept weights so that its outputs approach those of the same block in the dense model.

Adam takes one step per calibration batch, with a linear warm-up and decay. The loss is each token's squared
error divided by the mean square of its target, with less weight on large features. The tuning of a block is
undone if it does not lower that loss.
"""

from collections.abc import Mapping, Sequence

import torch

from ..batches import tensors_in
from .replay import BlockCall
from .working_copy import WorkingCopy

# The peak learning rate, as a fraction of a layer's mean kept magnitude. It is scaled by the square of the
# sparsity, since a smaller error needs finer steps.
_PEAK_LEARNING_RATE = 0.04
_WARM_UP = 0.1
# Tuning is undone unless it lowers the loss on about this many evenly spaced calls.
_CALLS_TO_JUDGE_BY = 4


def tune_block(
    copy: WorkingCopy,
    masks: Mapping[str, torch.Tensor],
    calls: Sequence[BlockCall],
    targets: Sequence[object],
    epochs: int,
) -> None:
    """Train the kept entries of `copy.pruned` in place, with one Adam step per call and epoch."""
    weights = {name: copy.pruned[name] for name in masks}

    emphasis = _emphasis(copy, targets)

    def loss_of(number: int) -> torch.Tensor:
        return _loss(copy, copy.run(copy.pruned, calls[number]), targets[number], emphasis)

    def judged_loss() -> float:
        return sum(loss_of(n).item() for n in range(0, len(calls), max(1, len(calls) // _CALLS_TO_JUDGE_BY)))

    before, untuned = judged_loss(), {name: weight.clone() for name, weight in weights.items()}
    if not before > 0:
        return
    rates = [_peak_learning_rate(weight, masks[name]) for name, weight in weights.items()]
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


def _peak_learning_rate(weight: torch.Tensor, mask: torch.Tensor) -> float:
    kept = max(1, int(mask.count_nonzero()))
    return _PEAK_LEARNING_RATE * (1 - kept / max(1, mask.numel())) ** 2 * weight.abs().sum().item() / kept


def _loss(copy: WorkingCopy, output: object, target: object, emphasis: torch.Tensor | float) -> torch.Tensor:
    """Return the mean, over tokens, of the squared error divided by the target's mean square.

    The few tokens with huge activations thus count no more than the others, as after the next norm layer.
    """
    loss = torch.zeros((), device="cpu")
    for ours, stored in zip(_results(output), _results(target)):
        if ours.shape == stored.shape:
            goal = copy.widened(stored)
            loss = loss + ((ours - goal).square() * (emphasis / _token_squares(goal))).mean()
    return loss


def _emphasis(copy: WorkingCopy, targets: Sequence[object]) -> torch.Tensor | float:
    """Return a weight for each feature's squared error, so that a few large features do not dominate."""
    goals = [result for target in targets for result in _results(target)]
    if len({goal.shape[-1] for goal in goals}) != 1:
        return 1.0
    shares = (goal.square() / _token_squares(goal) for goal in map(copy.widened, goals))
    means = torch.stack([share.reshape(-1, share.shape[-1]).mean(0) for share in shares]).mean(0)
    return (means + 0.01 * means.median() + 1e-4).rsqrt()


def _token_squares(goal: torch.Tensor) -> torch.Tensor:
    """Return each token's mean square, plus a little, since a ReLU's output can be all zeros."""
    squares = goal.square().mean(-1, keepdim=True)
    return squares + (0.1 * squares.median() + 1e-5 * squares.mean() + 1e-30)


def _results(output: object) -> list[torch.Tensor]:
    """Return what a block has computed: its first floating-point tensor, and any other of that shape."""
    tensors = [t for t in tensors_in(output) if t.is_floating_point() and t.dim() and t.numel()]
    return [tensor for tensor in tensors if tensor.shape == tensors[0].shape]
