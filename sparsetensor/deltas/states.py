"""A model's state as both sides see it: the same names, one flat form for each tensor, and a digest."""

import json
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..base import text
from ..base.names import without_wrappers
from ..compat.torch_private import materialized
from ..files import container
from ..files.container import Spec
from ..files.contents import Contents, Entry
from ..model.distributed_module import DistributedModule
from ..model.swapping import check_model
from ..tensor import SparseTensor, raw
from ..tensor.geometry import format_strides
from ..tensor.pattern import Pattern
from .patches import unsigned

_HOST = torch.device("cpu")


class MisfitError(ValueError):
    """The published versions are whole, but are not for this model or this release."""


class Flat(NamedTuple):
    """A tensor as a vector in row-major order. A pruned tensor has a mask, and only its kept values."""

    shape: tuple[int, ...]
    values: torch.Tensor
    mask: Pattern | None

    @staticmethod
    def of(tensor: torch.Tensor, dtype: torch.dtype) -> "Flat":
        """Return a tensor's flat form. It shares the tensor's memory if the layout and the dtype allow."""
        shape = tuple(tensor.shape)
        if not isinstance(tensor, SparseTensor):
            return Flat(shape, materialized(tensor.detach()).view(-1).to(dtype), None)
        ordered = raw.in_order(tensor, format_strides(shape, torch.contiguous_format))
        mask = raw.pattern(ordered)
        return Flat(shape, raw.kept(ordered).to(dtype), None if mask.full else mask)

    def on_host(self, *, copy: bool = False) -> "Flat":
        return Flat(self.shape, self.values.to(_HOST, copy=copy), self.mask and self.mask.to(_HOST))

    def tensor(self) -> torch.Tensor:
        """Return the values in their shape, packed if there is a mask."""
        if self.mask is None:
            return self.values.view(self.shape)
        stride = format_strides(self.shape, torch.contiguous_format)
        return raw.assemble(self.mask, F.pad(self.values, (0, 1)), self.shape, stride)

    def entry(self) -> Entry:
        nnz = None if self.mask is None else self.mask.nnz
        return Entry(Spec(self.values.dtype, self.shape), nnz, self.tensor)


class Layout(NamedTuple):
    """What all versions of one model share: each tensor's dtype and shape, and the ties."""

    specs: dict[str, Spec]
    ties: dict[str, str]

    @staticmethod
    def of(contents: Contents) -> "Layout":
        """Return the layout, with its names in the order in which the digest takes them."""
        return Layout({name: contents.entries[name].spec for name in sorted(contents.entries)}, contents.ties)

    def check_equal(self, published: "Layout", advice: str) -> None:
        """Raise unless this layout of a model equals the published one."""
        ours, theirs = self._described(), published._described()
        if different := sorted(n for n in ours.keys() | theirs.keys() if ours.get(n) != theirs.get(n)):
            name = different[0]
            raise MisfitError(
                f"the published weights do not fit the model at {text.some_names(different, 3)}: {name!r} is "
                f"{ours.get(name, 'missing')} in the model, and {theirs.get(name, 'missing')} in the files. "
                f"{advice}"
            )

    def _described(self) -> dict[str, str]:
        specs = {name: f"{spec.dtype} of shape {spec.shape}" for name, spec in self.specs.items()}
        return specs | {name: f"tied to {first!r}" for name, first in self.ties.items()}


class Digest:
    """A checksum of a whole state, to which the tensors are added in the order of its layout."""

    def __init__(self, layout: Layout) -> None:
        import xxhash

        specs = [[name, container.CODES[spec.dtype], spec.shape] for name, spec in layout.specs.items()]
        described = json.dumps([specs, sorted(layout.ties.items())], separators=(",", ":"))
        self._hash = xxhash.xxh3_128(described.encode())

    def add(self, flat: Flat) -> None:
        _, values, mask = flat.on_host()
        if mask is not None:
            self._hash.update(unsigned(mask.to_bitmask()).data)
        self._hash.update(unsigned(values).data)

    def __str__(self) -> str:
        return self._hash.hexdigest()


def check_kind_of_model(model: nn.Module) -> None:
    check_model(model)
    if isinstance(model, DistributedModule):
        raise TypeError("deltas do not support a Pipeline: use sparsetensor.save and sparsetensor.load")


def check_no_merged_adapter(model: nn.Module) -> None:
    """Raise if PEFT has merged an adapter. The weights would then count it twice, or not at all."""
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise ValueError("the model has a merged adapter: call unmerge_adapter() first, and merge it after")


def unwrapped(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return a state dict without the parts of names that DDP and other wrappers add, after checking it."""
    renamed: dict[str, torch.Tensor] = {}
    for name, tensor in state.items():
        if renamed.setdefault(without_wrappers(name), tensor) is not tensor:
            raise ValueError(f"two tensors are both called {without_wrappers(name)!r} once unwrapped")
        if tensor.dtype not in container.CODES:
            raise ValueError(f"a safetensors file cannot hold {name!r}, of dtype {tensor.dtype}")
        if isinstance(tensor, SparseTensor) and not isinstance(tensor, nn.Parameter):
            raise ValueError(f"{name!r} is packed, but is not a parameter: convert it with to_dense()")
    return renamed
