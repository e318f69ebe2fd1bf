"""Finding a block's arguments for each calibration batch, without recomputing the blocks before it.

The model's own `forward` runs up to the block, so attention masks, rotary positions and anything else that
the model computes between blocks are correct for any architecture. The earlier blocks do no work: each
returns the stored output of the latest finished block of its stack. We call this a replay.

A replay is correct if a block depends on earlier blocks only through that latest output, which `can_replay`
tests. The test fails when blocks are shared, or when the model adds their outputs between them.
`calls_in_full_runs` then runs the real model up to each block. That takes time quadratic in the number of
blocks, and is less accurate, since the dense model's activations are no longer available as targets.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ...model.stacks import StopForward
from ..batches import call_model, map_tensors, tensors_in
from .blocks import Block


class BlockCall(NamedTuple):
    """The arguments that a block received for one calibration batch. `batch` is that batch's index."""

    batch: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Replay:
    """Finds the arguments of one block after another, and stores each stack's latest output per batch."""

    def __init__(self, model: nn.Module, blocks: Sequence[Block], batches: Sequence[object]) -> None:
        self._model, self._blocks, self._batches = model, list(blocks), batches
        self._outputs: list[dict[int, object]] = [{} for _ in batches]

    def calls(self, block: Block) -> list[BlockCall]:
        """Return the block's call for each batch that reaches it. Store earlier blocks' outputs first."""
        position, calls = self._blocks.index(block), []
        latest = {earlier.stack: earlier for earlier in self._blocks[:position]}
        copies: dict[int, object] = {}

        def stored_output(earlier: Block, /, *args: object, **kwargs: object) -> object:
            # The model may modify an output in place, so it gets a copy. Blocks before the latest of their
            # stack share one copy, since their outputs are not used.
            if earlier is latest[earlier.stack] or earlier.stack not in copies:
                stored = self._outputs[number][earlier.stack]
                copies[earlier.stack] = map_tensors(torch.clone, stored)
            return copies[earlier.stack]

        def capture(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if module is block.module:
                calls.append(BlockCall(number, args, kwargs))
            raise StopForward

        with ExitStack() as stack:
            for earlier in self._blocks[:position]:
                stack.enter_context(patch.object(earlier.module, "forward", partial(stored_output, earlier)))
            for later in self._blocks[position:]:
                stack.enter_context(_before_each_call(later.module, capture))
            for number, batch in enumerate(self._batches):  # noqa: B007
                copies.clear()
                with suppress(StopForward):
                    call_model(self._model, batch)
        return calls

    def store_outputs(self, block: Block, calls: Sequence[BlockCall], outputs: Sequence[object]) -> None:
        """Store the block's outputs for these calls, so that later blocks can be replayed."""
        for call, output in zip(calls, outputs, strict=True):
            self._outputs[call.batch][block.stack] = output


def calls_in_full_runs(
    model: nn.Module, block: Block, batches: Sequence[object], *, is_once: bool
) -> list[BlockCall]:
    """Return all calls of the block by running the real model. With `is_once`, stop at the block's call."""
    calls = []

    def capture(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(BlockCall(number, *map_tensors(torch.clone, (args, kwargs))))
        if is_once:
            raise StopForward

    with _before_each_call(block.module, capture):
        for number, batch in enumerate(batches):  # noqa: B007
            with suppress(StopForward):
                call_model(model, batch)
    return calls


def can_replay(model: nn.Module, blocks: Sequence[Block], batch: object) -> bool:
    """Return whether a replay of this batch gives every block the arguments that a real run gives it."""
    expected = {}

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        expected[module] = _fingerprint((args, kwargs))
        if module is blocks[-1].module:
            raise StopForward

    with ExitStack() as stack, suppress(StopForward):
        for block in blocks:
            stack.enter_context(_before_each_call(block.module, record))
        call_model(model, batch)
    replay = Replay(model, blocks, [batch])
    try:
        for block in blocks:
            (call,) = replay.calls(block)
            if not torch.allclose(_fingerprint((call.args, call.kwargs)), expected[block.module], rtol=1e-5):
                return False
            replay.store_outputs(block, [call], [block.module(*call.args, **call.kwargs)])
    except Exception:  # The real run worked, so skipping the earlier blocks caused this error.
        return False
    return True


def _fingerprint(tree: object) -> torch.Tensor:
    """Return a few norms of each tensor, over strided slices so that the order of its entries matters."""
    norms = [0.0]
    for tensor in tensors_in(tree):
        flat = tensor.flatten().cpu().to(torch.complex128).abs().nan_to_num(posinf=0)
        norms += [flat[first::3].norm().item() for first in range(3)]
    return torch.tensor(norms, dtype=torch.float64, device="cpu")


def _before_each_call(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    return module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)


@contextmanager
def without_caches(model: nn.Module) -> Iterator[None]:
    """Turn off a Hugging Face model's key-value cache, which would grow each time that a block runs again."""
    with ExitStack() as stack:
        for module in model.modules():
            if getattr(config := getattr(module, "config", None), "use_cache", False):
                stack.callback(setattr, config, "use_cache", config.use_cache)  # type: ignore[union-attr]
                config.use_cache = False  # type: ignore[union-attr]
        yield
