"""Cutting a batch into microbatches, and weighting each microbatch's share of the loss."""

import zlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from ..files.container import raw_bytes
from .p2p import trees
from .p2p.trees import Message

# Takes the last layer's output and the targets, and returns the loss.
LossFunction = Callable[[Message, Message], torch.Tensor]
# Takes a microbatch's targets, and returns the number that its mean loss was divided by.
LossWeight = Callable[[Message], float | torch.Tensor]


class Microbatch(NamedTuple):
    """Some samples of a batch. `loss_weight` is the weight of their mean loss in the batch's loss."""

    inputs: Message
    targets: Message
    loss_weight: float


def _sample_count(batch: Message) -> int:
    """Return the length of the first dimension, which all of the batch's tensors must share."""
    lengths = {len(tensor) for tensor in trees.tensors_in(batch) if tensor.dim()}
    if len(lengths) != 1:
        raise ValueError(
            "the tensors of a batch must have one first dimension, its samples, but "
            + (f"it has lengths {sorted(lengths)}" if lengths else "it has no tensor with a dimension")
        )
    return lengths.pop()


def split(
    inputs: Message, targets: Message, replicas: int, count: int, loss_weight: LossWeight | None
) -> list[list[Microbatch]]:
    """Split a batch into `count` microbatches for each replica, or fewer if there are too few samples.

    Without `loss_weight`, every microbatch has weight 1. A microbatch of weight 0 is left out.
    """
    tree, tensors = trees.flatten((inputs, targets))
    shares: list[list[Microbatch]] = [[] for _ in range(replicas)]
    for share, whole in zip(shares, _even_slices(0, _sample_count((inputs, targets)), replicas)):
        for samples in _even_slices(whole.start, whole.stop - whole.start, count):
            part = trees.unflatten(tree, [tensor[samples] if tensor.dim() else tensor for tensor in tensors])
            own_inputs, own_targets = part
            weighed = part if own_targets is None else own_targets
            weight = 1.0 if loss_weight is None else float(loss_weight(weighed))
            if not 0 <= weight < float("inf"):
                raise ValueError(f"loss_weight gave {weight}, but it must be finite and not negative")
            if weight > 0:  # The mean over no targets is NaN.
                share.append(Microbatch(own_inputs, own_targets, weight))
    return shares


def _even_slices(start: int, length: int, count: int) -> list[slice]:
    """Cut a range into `count` near-equal slices, and leave out the empty ones."""
    edges = [start + -(-length * part // count) for part in range(count + 1)]
    return [slice(first, end) for first, end in pairwise(edges) if first < end]


def default_loss_weight(loss_fn: LossFunction) -> LossWeight:
    """Return a function that computes the denominator of PyTorch's mean losses.

    For class targets, this is the number of targets that are not ignored, weighted by any class weights. For
    other targets, it is the number of samples.
    """
    ignored = getattr(loss_fn, "ignore_index", -100)
    class_weights = getattr(loss_fn, "weight", None) if hasattr(loss_fn, "ignore_index") else None

    def loss_weight(targets: Message) -> float | torch.Tensor:
        if not (isinstance(targets, torch.Tensor) and targets.dtype == torch.int64 and targets.dim()):
            return _sample_count(targets)
        if class_weights is None:
            return (targets != ignored).sum()
        targets = targets.cpu()  # Not every device has float64.
        return class_weights.cpu()[targets[targets != ignored]].sum(dtype=torch.float64)

    return loss_weight


def fingerprint(inputs: Message, targets: Message, *, with_inputs: bool) -> str:
    """Summarise a batch by its size and a checksum of sampled targets, for the ranks to compare.

    If the ranks drew different batches, the first stage's inputs would be paired with unrelated targets on
    the last stage. With `with_inputs`, the checksum covers the inputs too.
    """
    checksum = 0
    for tensor in trees.tensors_in((inputs, targets) if with_inputs else targets):
        flat = tensor.detach().to_dense().reshape(-1)
        checksum = zlib.crc32(raw_bytes(flat[:: len(flat) // 1024 + 1]), checksum)
    kind = "checksum" if with_inputs else "target checksum"
    return f"{_sample_count((inputs, targets))} samples with {kind} {checksum:08x}"


def to_device(batch: Message, device: torch.device) -> Message:
    tree, tensors = trees.flatten(batch)
    return trees.unflatten(tree, [t.to(device, non_blocking=device.type == "cuda") for t in tensors])


def concatenate(outputs: Sequence[Message]) -> Message:
    """Join the microbatches' outputs into the batch's. Tensors without a dimension are stacked."""
    output_trees, tensor_lists = zip(*map(trees.flatten, outputs))
    joined = [torch.cat(parts) if parts[0].dim() else torch.stack(parts) for parts in zip(*tensor_lists)]
    return trees.unflatten(output_trees[0], joined)
