"""Keeping a tensor packed through `deepcopy`, pickle and `torch.save`.

Stored files refer to the three `rebuild_*` functions by this module's path, so they must stay importable from
here. A file can make `torch.load` call them with any arguments, so they validate everything that a kernel
relies on.

`torch.save`'s legacy format is not supported. It fills tensors only after unpickling, so the masks of such a
file fail their checksums. A mask is copied before it is validated, so data that is filled in later can never
reach a kernel as a position.
"""

import copy
import copyreg
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from ..backends.positions import index_dtype
from ..base.formats import check_version
from ..compat.torch_private import never_compiled, no_torch_function
from .checks import DTYPES
from .encodings import checksum
from .geometry import Geometry, compact_strides, extent
from .packing import rearrange
from .pattern import Pattern
from .storage import PackedStorage
from .subclass import SparseTensor, wrap
from .tables import override
from .view import OWN_ATTRIBUTES, users_attributes, wrap_like

FORMAT_VERSION = 1
# The format version of a pattern that is a bitmask. A pattern of indices is stored in version 1.
BITMASK_VERSION = 2

# The result of `__reduce_ex__`: a function that rebuilds the object, and that function's arguments.
_Reduced = tuple[Callable[..., Any], tuple[object, ...]]


@override(torch.Tensor.__deepcopy__)
def _deepcopy(tensor: SparseTensor, memo: dict[int, Any]) -> torch.Tensor:
    if not tensor.is_leaf:
        raise RuntimeError("only graph leaves can be deep-copied: detach() the SparseTensor first")
    storage = tensor._packed
    if tensor._is_param:  # As for nn.Parameter, the copy has its own memory and no gradient.
        stride = compact_strides(tensor)
        copied = wrap(_clone(rearrange(tensor, stride)), tensor.shape, stride)
        return SparseTensor(copied, requires_grad=tensor.requires_grad)
    if id(storage) not in memo:  # The copies of views of one storage share a storage too.
        memo[id(storage)] = _clone(storage)
    copied = wrap_like(tensor, memo[id(storage)])
    copied.requires_grad_(tensor.requires_grad)
    copied.grad = copy.deepcopy(tensor.grad, memo)
    vars(copied).update(copy.deepcopy(users_attributes(tensor), memo))
    return copied


def _clone(storage: PackedStorage) -> PackedStorage:
    return PackedStorage(storage.pattern, storage.values.clone(), name=storage.name)


@override(torch.Tensor.__reduce_ex__)
@never_compiled
def _reduce_tensor(tensor: SparseTensor, protocol: int | None = None) -> _Reduced:
    with no_torch_function():
        geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype
        flags = tensor.requires_grad, tensor._is_param
    return rebuild_tensor, (FORMAT_VERSION, tensor._packed, *geometry, *flags, users_attributes(tensor))


def _reduce_storage(storage: PackedStorage) -> _Reduced:
    return rebuild_storage, (FORMAT_VERSION, storage.pattern, storage.values, storage.name)


def _reduce_pattern(pattern: Pattern) -> _Reduced:
    if pattern.is_bitmask and not pattern.code.is_meta:
        bitmask = pattern.bitmask[: (pattern.numel + 7) // 8].clone()
        digest = checksum(pattern.numel, [bitmask])
        return rebuild_pattern, (BITMASK_VERSION, pattern.numel, bitmask, pattern.nnz, digest.hex())
    indices = None if pattern.full else pattern.kept_indices()
    return rebuild_pattern, (FORMAT_VERSION, pattern.numel, indices, pattern.digest.hex())


def _reduce_pattern_for_process(pattern: Pattern) -> _Reduced:
    """Send a mask to another process as bytes, while the values go through shared memory as usual.

    The tensors that represent a pickled mask are temporary, so their shared memory would be closed before a
    spawned process could open it.
    """
    return pickle.loads, (pickle.dumps(pattern),)


def rebuild_pattern(version: int, *fields: Any) -> Pattern:
    """Check and rebuild a stored pattern. The fields are those of `_reduce_pattern`."""
    if version == BITMASK_VERSION:
        return _rebuild_from_bitmask(*fields)
    _check_version(version)
    numel, indices, digest = fields
    _require(_is_count(numel), "its size is not a count")
    if indices is None:
        return Pattern.all_kept(numel, torch.device("cpu"))
    _require(_is_vector(indices, (torch.int32, torch.int64)), "its indices are not a vector of integers")
    if indices.is_meta:
        return Pattern.without_positions(indices, numel, len(indices))
    try:
        pattern = Pattern.from_untrusted(indices, numel)
    except ValueError:
        raise _refusal("its indices are out of range or order") from None
    _require(pattern.digest_of_indices().hex() == digest, "its indices do not match their checksum")
    return pattern


def _rebuild_from_bitmask(numel: int, bitmask: torch.Tensor, nnz: int, digest: str) -> Pattern:
    _require(_is_count(numel) and _is_count(nnz), "its size is not a count")
    _require(_is_vector(bitmask, (torch.uint8,)), "its bitmask is not a vector of bytes")
    if bitmask.is_meta:
        return Pattern.without_positions(bitmask.new_empty(nnz, dtype=index_dtype(numel)), numel, nnz)
    _require(checksum(numel, [bitmask]).hex() == digest, "its bitmask does not match its checksum")
    try:
        return Pattern.from_bitmask(bitmask, numel, nnz)
    except ValueError:
        raise _refusal("its bitmask does not fit its size and its values") from None


def rebuild_storage(version: int, *fields: Any) -> PackedStorage:
    """Check and rebuild a stored PackedStorage. The fields are those of `_reduce_storage`."""
    _check_version(version)
    pattern, values, name = fields
    _require(type(pattern) is Pattern and (name is None or type(name) is str), "its storage is malformed")
    _require(_is_vector(values, DTYPES) and len(values) == pattern.slots, "its values do not fit its mask")
    return PackedStorage(pattern.to(values.device), values.detach(), name=name)


def rebuild_tensor(version: int, *fields: Any) -> torch.Tensor:
    """Check and rebuild a stored SparseTensor. The fields are those of `_reduce_tensor`."""
    _check_version(version)
    storage, size, stride, offset, dtype, requires_grad, is_parameter, attributes = fields
    _require(type(storage) is PackedStorage and isinstance(dtype, torch.dtype), "its storage is malformed")
    _require(
        len(size) == len(stride) and all(map(_is_count, (*size, *stride, offset))), "its shape is invalid"
    )
    length = extent(size, stride)
    available = storage.pattern.numel * storage.values.element_size()
    _require(length == 0 or (offset + length) * dtype.itemsize <= available, "its shape exceeds its storage")
    for key in attributes:
        _require(key not in OWN_ATTRIBUTES and not hasattr(SparseTensor, key), f"it redefines {key!r}")
    with no_torch_function():
        tensor: torch.Tensor = SparseTensor._over_part(storage, Geometry(size, stride, offset, dtype))
        tensor.requires_grad_(requires_grad)
        if is_parameter:
            tensor = SparseTensor(tensor, requires_grad=requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def _is_vector(value: object, dtypes: tuple[torch.dtype, ...]) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_neg():
        return False
    return value.dim() == 1 and value.dtype in dtypes and value.is_contiguous()


def _check_version(version: object) -> None:
    check_version({"version": version}, FORMAT_VERSION, "SparseTensor")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise _refusal(problem)


def _refusal(problem: str) -> ValueError:
    return ValueError(
        f"cannot load a stored SparseTensor: {problem}. The file is damaged, or was written in "
        "torch.save's legacy format, which SparseTensor does not support"
    )


copyreg.pickle(SparseTensor, _reduce_tensor)
copyreg.pickle(Pattern, _reduce_pattern)
ForkingPickler.register(Pattern, _reduce_pattern_for_process)
copyreg.pickle(PackedStorage, _reduce_storage)
torch.serialization.add_safe_globals([rebuild_pattern, rebuild_storage, rebuild_tensor])
