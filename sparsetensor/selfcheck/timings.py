"""The check's timings of a scatter, a product and a training step. A timing never fails the check.

`make gpu` reuses the inputs that are defined here.
"""

import copy
import math
import statistics
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from ..backends import backend_for
from ..model.convert import sparsify
from ..tensor import SparseTensor, raw
from ..tensor.pattern import Pattern
from . import stopwatch, training
from .cases import describe, dtype_name
from .products import Orientation, kernels_route, packed_weight
from .stopwatch import Calls
from .target import Target

_SPARSITY = 0.9


class Sizes(NamedTuple):
    """How much work a timing does.

    Attributes:
        shape: the weight that is scattered or multiplied.
        cold_bytes: each variant rotates through this many bytes of inputs, so that none stays in the cache.
        width, tokens: the model and the batch of a training step.
    """

    shape: tuple[int, int]
    cold_bytes: int
    width: int
    tokens: int
    rounds: int


TINY = Sizes(shape=(64, 128), cold_bytes=1, width=32, tokens=32, rounds=2)


def sizes_for(target: Target) -> Sizes:
    if target.interpreted:
        return TINY
    if target.device.type != "cuda":
        return Sizes(shape=(1024, 4096), cold_bytes=2**26, width=512, tokens=512, rounds=5)
    cache = torch.cuda.get_device_properties(target.device).L2_cache_size
    return Sizes(shape=(4096, 14336), cold_bytes=max(4 * cache, 2**28), width=2048, tokens=8192, rounds=15)


class Weights:
    """Dense and packed weights of one shape, with enough copies of each to exceed the cache.

    Equal masks would be interned as one object, so each packed weight has a shifted copy of the first mask.
    """

    def __init__(self, sizes: Sizes, sparsity: float, dtype: torch.dtype, device: torch.device) -> None:
        dense = torch.randn(sizes.shape, dtype=dtype, device=device)
        kept = torch.rand(sizes.shape, device=device) >= sparsity
        self.dense = [dense.clone() for _ in range(math.ceil(sizes.cold_bytes / dense.nbytes))]
        self.packed = [packed_weight(dense, kept).requires_grad_(False)]
        pattern, values = _parts(self.packed[0])
        self.packed_bytes = pattern.code.nbytes + values.nbytes
        for shift in range(1, math.ceil(sizes.cold_bytes / self.packed_bytes)):
            self.packed.append(packed_weight(dense, kept.roll(shift)).requires_grad_(False))

    def scatters_and_copies(self) -> dict[str, Calls]:
        """Return calls that scatter the packed weights, and that copy the dense ones, to the same buffers."""
        outs = [torch.empty_like(dense).view(-1) for dense in self.dense]
        scatter = backend_for(outs[0].device).scatter
        return {
            "scatter": [
                partial(scatter, values, pattern, outs[number % len(outs)], 0)
                for number, (pattern, values) in enumerate(map(_parts, self.packed))
            ],
            "copy": [partial(out.copy_, dense.view(-1)) for out, dense in zip(outs, self.dense)],
        }

    @property
    def scatter_over_copy_bytes(self) -> float:
        """The bytes that a scatter moves, relative to a dense copy. They differ only in what they read."""
        return (self.packed_bytes + self.dense[0].nbytes) / (2 * self.dense[0].nbytes)

    def products(self, orientation: Orientation, tokens: int) -> dict[str, Calls]:
        """Return products with the packed weights, by whichever route is forced, and with the dense ones."""
        like = self.dense[0]
        x = torch.randn(tokens, orientation.inputs(*like.shape), dtype=like.dtype, device=like.device)
        return {
            name: [partial(orientation.multiply, x, weight) for weight in weights]
            for name, weights in (("packed", self.packed), ("dense", self.dense))
        }


def _parts(weight: torch.Tensor) -> tuple[Pattern, torch.Tensor]:
    assert isinstance(weight, SparseTensor)
    return raw.pattern(weight), raw.values(weight)


class Timing(NamedTuple):
    """The median seconds per call of sparsetensor and of its baseline. After an error, both are None."""

    name: str
    work: str
    baseline: str
    seconds: float | None
    baseline_seconds: float | None
    verdict: str


def _medians(variants: dict[str, Calls], target: Target, sizes: Sizes, *, in_graphs: bool) -> list[float]:
    in_graphs = in_graphs and not target.interpreted
    samples = stopwatch.compare(variants, target.device, rounds=sizes.rounds, in_graphs=in_graphs)
    return [statistics.median(seconds) for seconds in samples.values()]


def _scatter(target: Target, sizes: Sizes) -> Timing:
    weights = Weights(sizes, _SPARSITY, torch.bfloat16, target.device)
    ours, copying = _medians(weights.scatters_and_copies(), target, sizes, in_graphs=True)
    work = "{} x {}, bfloat16".format(*sizes.shape)
    verdict = f"{weights.scatter_over_copy_bytes * copying / ours:.0%} of its bandwidth"
    return Timing("scatter", work, "a copy", seconds=ours, baseline_seconds=copying, verdict=verdict)


def _product(target: Target, sizes: Sizes) -> Timing:
    calls = Weights(sizes, _SPARSITY, torch.bfloat16, target.device).products(Orientation.LINEAR, tokens=1)
    with kernels_route(target), torch.no_grad():
        ours, vendors = _medians(calls, target, sizes, in_graphs=True)
    work = "{} x {}, bfloat16, 1 token".format(*sizes.shape)
    verdict = f"{vendors / ours:.2f} times its speed"
    return Timing("product", work, "the vendor's", seconds=ours, baseline_seconds=vendors, verdict=verdict)


def _step(target: Target, sizes: Sizes) -> Timing:
    """Time an MLP with AdamW, under autocast on a GPU. No CUDA graph is used, so host time is included."""
    device, width = target.device, sizes.width
    dtype, fused = (torch.bfloat16, True) if device.type == "cuda" else (torch.float32, None)
    with device:
        dense = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        masks = {name: torch.rand_like(p) >= _SPARSITY for name, p in dense.named_parameters() if p.dim() > 1}
        inputs = torch.randn(sizes.tokens, width)
    steps: dict[str, Calls] = {
        name: [
            partial(training.step, model, torch.optim.AdamW(model.parameters(), fused=fused), inputs, dtype)
        ]
        for name, model in (("packed", sparsify(copy.deepcopy(dense), masks)), ("dense", dense))
    }
    # Several steps in a row let the host run ahead of the device, as it does in training.
    ours, theirs = _medians(
        {name: [*calls] * 3 for name, calls in steps.items()}, target, sizes, in_graphs=False
    )
    work = f"an MLP of width {width}, {dtype_name(dtype)}, {sizes.tokens} tokens"
    verdict = f"{theirs / ours:.2f} times its speed"
    return Timing("step", work, "dense", seconds=ours, baseline_seconds=theirs, verdict=verdict)


def measure(target: Target) -> Iterator[Timing]:
    """Yield each timing at 90% sparsity. An error, such as running out of memory, becomes its verdict."""
    for name, time in (("scatter", _scatter), ("product", _product), ("step", _step)):
        try:
            yield time(target, sizes_for(target))
        except Exception as error:
            yield Timing(name, "", "", seconds=None, baseline_seconds=None, verdict=describe(error))
