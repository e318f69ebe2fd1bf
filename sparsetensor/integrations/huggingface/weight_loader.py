"""Reading a checkpoint for `from_pretrained`, so that each weight is packed before the next is read.

`WeightLoader` replaces all of transformers' conversion ops, instead of adding one op that packs. Those ops
read from a memory-mapped checkpoint, and every page that they touch stays resident until loading ends. Peak
memory would then equal the model's dense size, however small the packed model is.

So `WeightLoader` is the only converter that transformers receives. It claims every stored tensor, ignores the
data that transformers offers, and reads the files through `files/sources.py`, which also verifies checksums
and masks. `conversions.py` still applies the model's renamings and conversions.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightTransform

from ...backends.allocation import trim_heap
from ...files import packed, sources
from ...files.folders import Weights
from ...masks.zeros import packed_if_smaller
from ...tensor import SparseTensor, raw
from . import conversions
from .conversions import Tensors

_ANY_NAME = "packed"
# While this holds a list, a new WeightLoader appends itself to the list and loads only placeholder
# parameters. `read_postponed` reads the real ones later.
postponing: ContextVar["list[WeightLoader] | None"] = ContextVar("postponing", default=None)


class _NoOperation(ConversionOps):
    """A converter must have an operation, though `WeightLoader` runs none."""

    def convert(self, input_dict: Tensors, *args: Any, **kwargs: Any) -> Tensors:
        return input_dict


class WeightLoader(WeightConverter):
    """The converter that reads, converts and packs every tensor of a checkpoint.

    Args:
        model: the model, still on the meta device.
        files: the checkpoint's files.
        transforms: the conversions that transformers would have applied.
        devices: the `device_map`, which transformers may fill in until the first tensor is read.

    Attributes:
        is_packed: whether the checkpoint is in the packed format.
        postpones: whether parameters are loaded as placeholders. See `postponing`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        files: Sequence[str],
        transforms: Sequence[WeightTransform],
        devices: Mapping[str, Any],
    ) -> None:
        super().__init__(_ANY_NAME, _ANY_NAME, [_NoOperation()])
        paths = [Path(file) for file in files]
        self._open_files = ExitStack()
        source = sources.Source(paths[0] if len(paths) == 1 else paths[0].parent)
        checkpoint = self._open_files.enter_context(
            sources.opened(source, limit_packed=False, weights=Weights(paths))
        )
        self._model = model
        self._devices = devices
        self.is_packed = checkpoint.is_packed
        self._load_map = conversions.map_to_model(model, checkpoint.contents, transforms)
        self._state = model.state_dict(keep_vars=True)
        self._dtype_overrides = model._get_dtype_plan(model.config.dtype)
        # For each parameter that has only a placeholder, the key of its LoadGroup.
        self._postponed: dict[str, str] = {}
        self.postpones = (loaders := postponing.get()) is not None
        if loaders is not None:
            loaders.append(self)

    def close(self) -> None:
        self._open_files.close()

    def read_postponed(self, names: Collection[str]) -> Tensors:
        """Read the real values of the named parameters. Names without a placeholder are ignored."""
        keys = dict.fromkeys(self._postponed[name] for name in names if name in self._postponed)
        return {name: tensor for key in keys for name, tensor in self._read(key).items() if name in names}

    def stored_density(self, name: str) -> float | None:
        """Return the density of a postponed parameter in the checkpoint, or None if it is stored dense."""
        entries = self._load_map.groups[self._postponed[name]].sources if name in self._postponed else []
        if all(entry.nnz is None for entry in entries):
            return None
        kept = sum(entry.spec.numel if entry.nnz is None else entry.nnz for entry in entries)
        return kept / max(1, sum(entry.spec.numel for entry in entries))

    def share_of_dense_bytes(self, name: str) -> float:
        """Return a weight's stored size divided by its dense size."""
        entries = self._load_map.groups[name].sources if name in self._load_map.groups else []
        dense = sum(entry.spec.nbytes for entry in entries)
        return sum(map(packed.stored_bytes, entries)) / dense if dense else 1.0

    # transformers calls the following methods, in this order.

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        """Return the model's name for a stored tensor, and a dummy pattern if this loader is to read it."""
        names = self._load_map.names
        name = names.get(sources.joined_name(source_key, names), source_key)
        return name, _ANY_NAME if name in self._load_map.groups else None

    def __deepcopy__(self, memo: dict[int, object]) -> "WeightLoader":
        """Return self. transformers copies a converter to collect a weight's tensors, and we collect none."""
        return self

    def add_tensor(self, *unused: object) -> None:
        pass

    def convert(self, layer_name: str, **unused: object) -> Tensors:
        """Read the group of tensors for `layer_name`, packed and with their final dtype and device."""
        if self.postpones:
            metas = self._needed_by_model(self._load_map.groups[layer_name].read_meta())
            if all(isinstance(self._state[name], nn.Parameter) for name in metas):
                self._postponed |= dict.fromkeys(metas, layer_name)
                return _convert_keeping_ties(self._placeholder, metas)
        return self._read(layer_name)

    def _read(self, key: str) -> Tensors:
        return _convert_keeping_ties(
            self._pack_and_place, self._needed_by_model(self._load_map.groups[key].read())
        )

    def _needed_by_model(self, tensors: Tensors) -> Tensors:
        """Drop the tensors that the model lacks, and those that transformers will tie to another one here."""
        tied = self._model.all_tied_weights_keys
        return {
            name: t for name, t in tensors.items() if name in self._state and tied.get(name) not in tensors
        }

    def _dtype(self, name: str) -> torch.dtype:
        wide = (
            dtype for glob, dtype in self._dtype_overrides.items() if re.search(glob.replace("*", ".*"), name)
        )
        return next(wide, self._state[name].dtype)

    def _device(self, name: str) -> Any:
        """Return the device of the innermost enclosing module in the device map. "disk" becomes "cpu"."""
        while name and name not in self._devices:
            name = name.rpartition(".")[0]
        return "cpu" if (device := self._devices.get(name, "cpu")) == "disk" else device

    def _placeholder(self, name: str, meta: torch.Tensor) -> torch.Tensor:
        """Return a parameter of this shape that stores one element. transformers rejects meta tensors."""
        entry = torch.zeros((), dtype=self._dtype(name), device="cpu")
        return nn.Parameter(entry.expand(meta.shape), entry.is_floating_point())

    def _pack_and_place(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        target, dtype = self._state[name], self._dtype(name)
        if not (isinstance(target, nn.Parameter) and dtype.is_floating_point):
            return tensor.to_dense().to(self._device(name), dtype)
        if not (self.is_packed or isinstance(tensor, SparseTensor)):
            layer = self._model.get_submodule(name.rpartition(".")[0])
            padding_row = layer.padding_idx if isinstance(layer, nn.Embedding) else None
            trim_heap()  # Packing the previous weight has left freed blocks in the heap.
            tensor = packed_if_smaller(tensor, dtype, padding_row)
        parameter = nn.Parameter(tensor.to(self._device(name), dtype))
        if isinstance(parameter, SparseTensor):
            raw.set_name(parameter, name)
        return parameter


def _convert_keeping_ties(convert: Callable[[str, torch.Tensor], torch.Tensor], tensors: Tensors) -> Tensors:
    """Convert each distinct tensor once, so that tied names share the result."""
    results: dict[int, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if id(tensor) not in results:
            results[id(tensor)] = convert(name, tensor)
    return {name: results[id(tensor)] for name, tensor in tensors.items()}
