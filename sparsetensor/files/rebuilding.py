"""Rebuilding tensors, arrays and dicts from a pickle's placeholders. Other objects become `Skipped`."""

import io
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..compat import torch_private
from ..tensor import SparseTensor, pickling, raw
from . import archives
from .archives import Storage
from .limits import ByteBudget
from .placeholders import Placeholder, name_of, named

_TORCH_CONSTANTS = {
    f"torch.{name}": value
    for name, value in vars(torch).items()
    if type(value) in (torch.dtype, torch.layout)
}
# These functions are safe to call: they validate all their arguments, because `torch.load` also passes them
# untrusted data.
_PACKED = {
    f"{function.__module__}.{function.__name__}": function
    for function in (pickling.rebuild_pattern, pickling.rebuild_storage, pickling.rebuild_tensor)
}
_DICTS = ("collections.OrderedDict", "collections.defaultdict")
# torch's rebuild functions whose first argument is already the CPU tensor.
_WRAPPERS = ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
# How many arguments may follow a tensor's strides. Any other number means that a part of the file is lost.
_FURTHER_ARGUMENTS = {"tensor": (0,), "tensor_v2": (2, 3), "tensor_v3": (3, 4)}
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32)


@dataclass(frozen=True)
class Skipped:
    """An object that was not rebuilt, because rebuilding it could run code.

    Attributes:
        name: the class or function that the file names for it.
        has_weights: whether it is a module with parameters, or a tensor of a kind that cannot be read.
    """

    name: str
    has_weights: bool = False


def array_to_tensor(array: np.ndarray) -> torch.Tensor:
    """Copy an array of any byte order and memory order into a contiguous tensor."""
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


class Rebuilder:
    """Turns the result of `archives.parse` into real values. Malformed input can raise any exception."""

    def __init__(self, budget: ByteBudget) -> None:
        self.budget = budget
        # Each node is stored with its value, which keeps the node alive so that its id is not reused.
        self._cache: dict[int, tuple[object, object]] = {}

    def value(self, node: Any) -> Any:
        """Return a node's value, building each node only once. A circular reference becomes a Skipped."""
        if (name := name_of(node)) is not None:
            return _TORCH_CONSTANTS.get(name, Skipped(name))
        if not isinstance(node, Placeholder | dict | list | tuple):
            return node
        if id(node) not in self._cache:
            self._cache[id(node)] = node, Skipped("a reference to itself")
            if isinstance(node, Placeholder):
                value = self._rebuild_placeholder(node)
            elif isinstance(node, dict):
                value = {key: self.value(item) for key, item in node.items()}
            else:
                value = type(node)(map(self.value, node))
            self._cache[id(node)] = node, value
        return self._cache[id(node)][1]

    def _rebuild_placeholder(self, call: Placeholder) -> object:
        name, arguments = call.name.replace("numpy._core.", "numpy.core."), call.arguments
        rebuilds = torch_private.PICKLED_TENSOR.fullmatch(name)
        if (rebuilds or name in _PACKED) and (call.state is not None or call.entries):
            # torch never writes this. Damage has made the tensor swallow the names or tensors after it.
            raise ValueError("a tensor is malformed")
        if rebuilds:
            return self._tensor(rebuilds[1], call)
        if name in _PACKED:
            fields = self.value(arguments)
            self.budget.spend(sum(field.nbytes for field in fields if type(field) is torch.Tensor))
            packed = _PACKED[name](*fields)
            if isinstance(packed, SparseTensor) and packed.dtype != raw.values(packed).dtype:
                raise ValueError("a packed tensor's dtype is not that of its values")
            return packed
        if call.entries or name in _DICTS:
            match arguments:
                case [list(pairs)] if not call.entries:  # Python 2 stored OrderedDicts as pairs.
                    self.budget.spend(1000 * len(pairs))
                    return {key: self.value(item) for key, item in pairs if isinstance(key, str)}
                case [_, _, *_] if name in _DICTS:
                    raise ValueError("a dict is malformed")
            return self.value(call.entries)
        match name, arguments:
            case "torch.Size", [size]:
                return self.value(size)
            case torch_private.PICKLED_LAYOUT, [str(layout)]:
                return _TORCH_CONSTANTS[layout]
            case torch_private.PICKLED_STORAGE, [data]:
                data = self._bytes(data)
                return archives.parse(io.BytesIO(data), memoryview(data), self.budget)
            case "numpy.core.multiarray._reconstruct", [kind, *_] if name_of(kind) == "numpy.ndarray":
                match call.state:
                    case [1, shape, dtype, int(is_fortran), data]:
                        data = data.encode("latin-1") if isinstance(data, str) else data  # From Python 2.
                        return self._array(data, dtype, shape, "F" if is_fortran else "C")
            case "numpy.core.numeric._frombuffer", [data, dtype, shape, order]:
                return self._array(data, dtype, shape, order)
        return Skipped(name, has_weights=self._has_parameters(call.state))

    def _has_parameters(self, state: object) -> bool:
        """Return whether this is the state of a module with parameters. A loss function has none."""
        match state:
            case {"_parameters": parameters, "_modules": children}:
                members = (*self.value(parameters).values(), *self.value(children).values())
                return any(m.has_weights if isinstance(m, Skipped) else m is not None for m in members)
        return False

    def _tensor(self, kind: str, call: Placeholder) -> object:
        """Do what torch's `_rebuild_KIND` does, using only public functions that check every bound."""
        if kind == "from_type_v2":
            function, tensor_type, arguments, _attributes = call.arguments
            if tensor_type.name in ("torch.Tensor", "torch.nn.parameter.Parameter"):
                return self.value(named(function.name)(*arguments))
            return Skipped(tensor_type.name, has_weights=True)
        match kind, self.value(call.arguments):
            case _, [tensor, *_] if kind in _WRAPPERS:
                return tensor
            case "device_tensor_from_numpy", [torch.Tensor() as tensor, torch.dtype() as dtype, *_]:
                self.budget.spend(tensor.numel() * dtype.itemsize)
                return tensor.to(dtype)
            case "tensor" | "tensor_v2" | "tensor_v3", [Storage(dtype, _, data), offset, size, stride, *rest]:
                if len(rest) not in _FURTHER_ARGUMENTS[kind] or dtype in _QUANTIZED:
                    raise ValueError("a tensor is malformed")
                dtype = rest[2] if kind == "tensor_v3" else dtype
                assert data is not None
                whole = data[: len(data) // dtype.itemsize * dtype.itemsize]
                flat = whole.view(dtype) if len(whole) else torch.empty(0, dtype=dtype)
                tensor = flat.as_strided(size, stride, offset)
                self.budget.spend(math.prod(tensor.shape) * dtype.itemsize)
                flags = rest[-1] if rest and isinstance(rest[-1], dict) else {}
                tensor = tensor.conj() if flags.get("conj") else tensor
                return -tensor if flags.get("neg") else tensor
            case "sparse_tensor", [torch.sparse_coo, [indices, values, size, *_]]:
                self.budget.spend(indices.nbytes + values.nbytes)
                return torch.sparse_coo_tensor(indices, values, size, check_invariants=True)
            case "sparse_tensor", [layout, [starts, indices, values, size]]:
                self.budget.spend(starts.nbytes + indices.nbytes + values.nbytes)
                return torch.sparse_compressed_tensor(
                    starts, indices, values, size, layout=layout, check_invariants=True
                )
            case "meta_tensor_no_storage", [dtype, size, *_]:
                return torch.empty(size, dtype=dtype, device="meta")
        return Skipped(call.name, has_weights=True)

    def _array(self, data: object, dtype: Placeholder, shape: tuple[int, ...], order: Any) -> object:
        """Return a NumPy array as a tensor, if it holds plain numbers."""
        code, *_ = dtype.arguments
        _version, byte_order, *_ = dtype.state
        if not (isinstance(code, str) and re.fullmatch(r"[<>|=][biuf][1248]", byte_order + code)):
            return Skipped("numpy.ndarray")
        return array_to_tensor(
            np.frombuffer(self._bytes(data), byte_order + code).reshape(shape, order=order)
        )

    def _bytes(self, node: Any) -> bytearray:
        """Return a copy of stored bytes. Protocol 2 has no opcode for bytes, and stores them as a string."""
        if isinstance(node, Placeholder) and node.name.endswith((".encode", ".bytes", ".bytearray")):
            node = node.arguments[0] if node.arguments else b""
            node = node.encode("latin-1") if isinstance(node, str) else node
        if not isinstance(node, bytes | bytearray):
            raise ValueError("an array has no data")
        self.budget.spend(len(node))
        return bytearray(node)
