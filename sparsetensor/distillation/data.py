"""The batches of a distillation: those that are held out, and a repeatable stream of the others."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice

import torch
from torch import nn

from ..compat.callers import users_line
from ..errors import SparsityWarning
from ..pruning.batches import (
    as_keywords,
    check_has_tensors,
    each_batch,
    has_decoder,
    length_of,
    map_tensors,
    tensors_in,
)
from .checkpoints import fingerprint

# Without `held_out`, one batch in this many is held out, but at least one and at most `_MOST_HELD_OUT`.
_HELD_OUT_EVERY, _MOST_HELD_OUT = 20, 8
_IF_ENDLESS = "Pass a list, or a DataLoader with a length whose batches hold only the inputs"


class Data:
    """The user's batches. Each pass seeds PyTorch's generator on the CPU, which the caller must restore.

    A loader thus shuffles alike on every rank, and in a resumed run. If the held-out batches are the loader's
    first ones, every pass gets the same seed, so that their examples are never trained on.

    Attributes:
        held_out: the batches on which the student is judged.
        first: the first batch, which identifies the data.
        length: how many batches one pass trains on.
    """

    def __init__(self, batches: Iterable[object], held_out: Iterable[object] | None) -> None:
        if isinstance(held_out, int | float):
            raise TypeError(f"held_out must be a list or a loader of batches, and not the number {held_out}")
        torch.default_generator.manual_seed(0)
        self.held_out = [] if held_out is None else list(map(check_has_tensors, each_batch(held_out)))
        if (length := length_of(batches)) is None or isinstance(batches, Iterator):
            batches = list(each_batch(batches, _IF_ENDLESS))
            length = len(batches)
        self._batches = batches
        self._skipped = 0 if self.held_out else min(_MOST_HELD_OUT, 1 + length // _HELD_OUT_EVERY)
        self._first_pass = self._new_pass(0)
        (self.first,) = self.peek(1)
        self.held_out += islice(self._first_pass, self._skipped)
        self.length = length - self._skipped
        if not self.length:
            raise ValueError("distill needs at least two batches, since it holds one out. Or pass held_out")

    def peek(self, most: int) -> list[object]:
        """Return the first batches to train on, without using them up."""
        batches = list(islice(self._first_pass, most))
        self._first_pass = chain(iter(batches), self._first_pass)
        return batches

    def stream(self, step: int) -> Iterator[object]:
        """Return the endless stream of training batches, from this step on. Call it once."""
        epoch, within = divmod(step, self.length)
        batches = chain.from_iterable(self._later_pass(n) if n else self._first_pass for n in count(epoch))
        next(islice(batches, within, within), None)
        return batches

    def _new_pass(self, epoch: int) -> Iterator[object]:
        torch.default_generator.manual_seed(0 if self._skipped else epoch)
        return map(check_has_tensors, each_batch(self._batches))

    def _later_pass(self, epoch: int) -> Iterator[object]:
        batches = self._new_pass(epoch)
        skipped = list(islice(batches, self._skipped))
        if skipped and fingerprint(tensors_in(skipped[0])) != fingerprint(tensors_in(self.first)):
            warnings.warn(
                "the batches come in another order in this pass, so the held-out examples may be trained on, "
                "and their loss may look too good. Pass held_out",
                SparsityWarning,
                stacklevel=users_line().stack_level,
            )
        return batches


def inputs_for(model: nn.Module, batch: object) -> object:
    """Return the batch as the model takes it. Only a decoder needs labels, from which it makes its input."""
    named = as_keywords(model, batch)
    if isinstance(named, dict) and not has_decoder(model):
        named = {key: value for key, value in named.items() if key not in ("labels", "label")}
    return moved_to(model, named)


def moved_to(model: nn.Module, tree: object) -> object:
    """Move the tensors to the model's device, and give the floating-point ones the model's dtype."""
    first = next(parameter for parameter in model.parameters() if parameter.is_floating_point())
    return map_tensors(
        lambda t: t.detach().to(first.device, first.dtype if t.is_floating_point() else None), tree
    )
