"""Reading a checkpoint for `from_pretrained`, so that each weight is packed before the next is read."""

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

from ...backends.allocation import give_back_freed_memory
from ...files import packed, sources
from ...files.folders import Weights
from ...masks.zeros import packed_if_smaller
from ...tensor import SparseTensor, raw
from . import conversions
from .conversions import Tensors

_ANY_NAME = "packed"
# Packing leaves holes in the heap. They are given back this often, since each time costs page faults.
_BYTES_BETWEEN_TRIMS = 2**26
# While this holds a list, a new Reader adds itself to it, and leaves the parameters to be read later.
postponing: ContextVar["list[Reader] | None"] = ContextVar("postponing", default=None)


class _NoOperation(ConversionOps):
    """A converter must have an operation, though `Reader` runs none."""

    def convert(self, input_dict: Tensors, *args: Any, **kwargs: Any) -> Tensors:
        return input_dict


class Reader(WeightConverter):
    """The one converter that transformers is given for a checkpoint. It claims every tensor in it.

    transformers maps its files into memory, where each page that has been read would stay until the end. So
    its own readers are dropped unused, and ours also check the checksums and the masks.

    Args:
        model: the model, still on the meta device.
        files: the checkpoint's files.
        transforms: those that transformers would have used.
        devices: the `device_map`, which transformers may fill in until the first tensor is read.

    Attributes:
        is_packed: whether the checkpoint is in the packed format.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        files: Sequence[str],
        transforms: Sequence[WeightTransform],
        devices: Mapping[str, Any],
    ) -> None:
        super().__init__(_ANY_NAME, _ANY_NAME, [_NoOperation()])
        paths, self._open_files = [Path(file) for file in files], ExitStack()
        source = sources.Source(paths[0] if len(paths) == 1 else paths[0].parent)
        checkpoint = self._open_files.enter_context(
            sources.opened(source, limit_packed=False, weights=Weights(paths))
        )
        self._model, self._devices, self.is_packed = model, devices, checkpoint.is_packed
        self._arrivals = conversions.arrivals(model, checkpoint.contents, transforms)
        self._state = model.state_dict(keep_vars=True)
        self._wide_dtypes = model._get_dtype_plan(model.config.dtype)
        self._bytes_since_trim = 0
        # For each parameter that has only a placeholder, the name of its arrival.
        self._postponed: dict[str, str] = {}
        self.postpones = (readers := postponing.get()) is not None
        if readers is not None:
            readers.append(self)

    def close(self) -> None:
        self._open_files.close()

    def read_postponed(self, names: Collection[str]) -> Tensors:
        """Read those of these parameters that have placeholders."""
        arrivals = dict.fromkeys(self._postponed[name] for name in names if name in self._postponed)
        return {name: tensor for key in arrivals for name, tensor in self._read(key).items() if name in names}

    def stored_density(self, name: str) -> float | None:
        """Return the share of a postponed parameter that is stored, or None if it is stored dense."""
        entries = self._arrivals.by_name[self._postponed[name]].sources if name in self._postponed else []
        if all(entry.nnz is None for entry in entries):
            return None
        kept = sum(entry.spec.numel if entry.nnz is None else entry.nnz for entry in entries)
        return kept / max(1, sum(entry.spec.numel for entry in entries))

    def share_of_dense_bytes(self, name: str) -> float:
        """Return the size of a weight as it is stored, over its dense size."""
        entries = self._arrivals.by_name[name].sources if name in self._arrivals.by_name else []
        dense = sum(entry.spec.nbytes for entry in entries)
        return sum(map(packed.stored_bytes, entries)) / dense if dense else 1.0

    # What transformers calls, in this order.

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        """Return the model's name for a stored tensor, and a pattern if the model has that name."""
        names = self._arrivals.names
        name = names.get(sources.joined_name(source_key, names), source_key)
        return name, _ANY_NAME if name in self._arrivals.by_name else None

    def __deepcopy__(self, memo: dict[int, object]) -> "Reader":
        """transformers makes a copy for each weight to collect its tensors in, and none is collected."""
        return self

    def add_tensor(self, *unused: object) -> None:
        pass

    def convert(self, layer_name: str, **unused: object) -> Tensors:
        """Read the tensors that arrive with this one, in the form in which the model is to hold them."""
        if self.postpones:
            shells = self._for_the_model(self._arrivals.by_name[layer_name].shells())
            if all(isinstance(self._state[name], nn.Parameter) for name in shells):
                self._postponed |= dict.fromkeys(shells, layer_name)
                return _each_once(self._placeholder, shells)
        return self._read(layer_name)

    def _read(self, arrival: str) -> Tensors:
        return _each_once(self._as_held, self._for_the_model(self._arrivals.by_name[arrival].read()))

    def _for_the_model(self, tensors: Tensors) -> Tensors:
        """Leave out what the model lacks, and what transformers will tie to another of these."""
        tied = self._model.all_tied_weights_keys
        return {
            name: t for name, t in tensors.items() if name in self._state and tied.get(name) not in tensors
        }

    def _dtype(self, name: str) -> torch.dtype:
        wide = (
            dtype for glob, dtype in self._wide_dtypes.items() if re.search(glob.replace("*", ".*"), name)
        )
        return next(wide, self._state[name].dtype)

    def _device(self, name: str) -> Any:
        """Return the device of the innermost module that has one. What goes to disk stays on the host."""
        while name and name not in self._devices:
            name = name.rpartition(".")[0]
        return "cpu" if (device := self._devices.get(name, "cpu")) == "disk" else device

    def _placeholder(self, name: str, shell: torch.Tensor) -> torch.Tensor:
        """Return a parameter of this shape with the memory of one entry. transformers takes none on meta."""
        entry = torch.zeros((), dtype=self._dtype(name), device="cpu")
        return nn.Parameter(entry.expand(shell.shape), entry.is_floating_point())

    def _as_held(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        target, dtype = self._state[name], self._dtype(name)
        if not (isinstance(target, nn.Parameter) and dtype.is_floating_point):
            return tensor.to_dense().to(self._device(name), dtype)
        if not (self.is_packed or isinstance(tensor, SparseTensor)):
            layer = self._model.get_submodule(name.rpartition(".")[0])
            padding_row = layer.padding_idx if isinstance(layer, nn.Embedding) else None
            self._trim_now_and_then(tensor.nbytes)
            tensor = packed_if_smaller(tensor, dtype, padding_row)
        parameter = nn.Parameter(tensor.to(self._device(name), dtype))
        if isinstance(parameter, SparseTensor):
            raw.set_name(parameter, name)
        return parameter

    def _trim_now_and_then(self, bytes_read: int) -> None:
        self._bytes_since_trim += bytes_read
        if self._bytes_since_trim >= _BYTES_BETWEEN_TRIMS:
            self._bytes_since_trim = 0
            give_back_freed_memory()


def _each_once(convert: Callable[[str, torch.Tensor], torch.Tensor], tensors: Tensors) -> Tensors:
    """Convert each tensor under its first name, and give all its names the result."""
    results: dict[int, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if id(tensor) not in results:
            results[id(tensor)] = convert(name, tensor)
    return {name: results[id(tensor)] for name, tensor in tensors.items()}
