"""The batches of a distillation: those that are held out, and a repeatable stream of the others."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, islice

import torch
from torch import nn

from ..base.generators import seeded
from ..pruning.batches import as_keywords, each_batch, map_tensors, tensors_in

# Without `held_out`, one batch in this many is held out, but at least one and at most `_MOST_HELD_OUT`.
_HELD_OUT_EVERY, _MOST_HELD_OUT = 20, 8


class Data:
    """The user's batches.

    Attributes:
        held_out: the batches on which the student is judged.
        length: how many batches one pass trains on.
    """

    def __init__(self, batches: Iterable[object], held_out: Iterable[object] | None) -> None:
        self._batches, length = batches, None
        with seeded(0):
            with suppress(TypeError):  # A DataLoader has `__len__` even if its data set has none.
                length = len(batches)  # type: ignore[arg-type]
            if length is None or isinstance(batches, Iterator):
                self._batches = list(each_batch(batches))
                length = len(self._batches)
        self._skipped = 0 if held_out is not None else min(_MOST_HELD_OUT, 1 + length // _HELD_OUT_EVERY)
        self.length = length - self._skipped
        with seeded(0):
            first = list(islice(each_batch(self._batches), self._skipped or 1))
            self.held_out = [_checked(b) for b in (first if held_out is None else each_batch(held_out))]
        if not self.length:
            raise ValueError("distill needs at least two batches, since it holds one out. Or pass held_out")
        self.first = _checked(first[0])

    def stream(self) -> Iterator[object]:
        """Yield the training batches, pass after pass. This seeds PyTorch's generator on the CPU.

        A loader thus shuffles alike on every rank, and in a resumed run. If the held-out batches are the
        loader's first ones, every pass has the same order, so that their examples are never trained on.
        """
        for epoch in count():
            torch.default_generator.manual_seed(0 if self._skipped else epoch)
            yield from map(_checked, islice(each_batch(self._batches), self._skipped, None))


def _checked(batch: object) -> object:
    if not tensors_in(batch):
        raise TypeError(
            f"a batch must hold tensors, and this {type(batch).__name__} has none. Tokenize text first, "
            'with return_tensors="pt"'
        )
    return batch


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


def has_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
