"""`deepcopy`, pickle and `torch.save`, all packed.

Stored files name the three `rebuild_*` functions by this module's path, so they must stay importable
from here. `torch.load` may call them with anything, so they check all that a kernel will rely on.
"""

import copy
import copyreg
from typing import Any

import torch

from ..backends.positions import index_dtype
from ..base.formats import check_version
from ..compat.torch_private import in_legacy_load, no_torch_function
from .geometry import compact_strides, extent
from .packing import rearrange
from .pattern import Pattern, checksum
from .storage import PackedStorage
from .subclass import DTYPES, SparseTensor, wrap, wrap_view
from .tables import override

FORMAT_VERSION = 1
# A pattern that is a bitmask. One of indices, or one that keeps everything, is stored in version 1.
BITMASK_VERSION = 2

_OWN_ATTRIBUTES = ("_packed", "_order", "_is_param")


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if key not in _OWN_ATTRIBUTES}


@override(torch.Tensor.__deepcopy__)
def _deepcopy(tensor: SparseTensor, memo: dict[int, Any]) -> torch.Tensor:
    if not tensor.is_leaf:
        raise RuntimeError("only graph leaves can be deep-copied: detach() the SparseTensor first")
    storage = tensor._packed
    if tensor._is_param:  # Like nn.Parameter: its own memory, and no gradient.
        stride = compact_strides(tensor)
        copied = wrap(_clone(rearrange(tensor, stride)), tensor.shape, stride)
        return torch.nn.Parameter(copied, tensor.requires_grad)
    if id(storage) not in memo:  # Views of one storage stay so.
        memo[id(storage)] = _clone(storage)
    copied = wrap_view(
        memo[id(storage)], tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    )
    copied.requires_grad_(tensor.requires_grad)
    copied.grad = copy.deepcopy(tensor.grad, memo)
    vars(copied).update(copy.deepcopy(users_attributes(tensor), memo))
    return copied


def _clone(storage: PackedStorage) -> PackedStorage:
    return PackedStorage(storage.pattern, storage.values.clone(), name=storage.name)


@override(SparseTensor.__reduce_ex__)
def _reduce_tensor(tensor: SparseTensor) -> Any:
    geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype
    flags = tensor.requires_grad, tensor._is_param
    return rebuild_tensor, (FORMAT_VERSION, tensor._packed, *geometry, *flags, users_attributes(tensor))


def _reduce_storage(storage: PackedStorage) -> Any:
    return rebuild_storage, (FORMAT_VERSION, storage.pattern, storage.values, storage.name)


def _reduce_pattern(pattern: Pattern) -> Any:
    # Copies, because multiprocessing moves the memory of what it pickles, and kernels hold the address.
    if pattern.is_bitmask and not pattern.code.is_meta:
        bitmask = pattern.bitmask[: (pattern.numel + 7) // 8].clone()
        digest = checksum(pattern.numel, [bitmask])
        return rebuild_pattern, (BITMASK_VERSION, pattern.numel, bitmask, pattern.nnz, digest.hex())
    indices = None if pattern.full else pattern.kept_indices()
    return rebuild_pattern, (FORMAT_VERSION, pattern.numel, indices, pattern.digest.hex())


def rebuild_pattern(version: int, *fields: Any) -> Pattern:
    if version == BITMASK_VERSION:
        return _rebuild_from_bitmask(*fields)
    _check_version(version)
    numel, indices, digest = fields
    _require(_is_count(numel), "its size is not a count")
    if indices is None:
        return Pattern.all_kept(numel, torch.device("cpu"))
    _require(_is_vector(indices, (torch.int32, torch.int64)), "its indices are not a vector of integers")
    if indices.is_meta:
        return Pattern.fake(indices, numel, len(indices))
    _require(not in_legacy_load(), "its indices cannot be checked")
    try:
        pattern = Pattern.from_untrusted(indices, numel)
    except ValueError:
        raise _refusal("its indices are out of range or order") from None
    _require(pattern.digest_of_indices().hex() == digest, "its indices do not match their checksum")
    return pattern


def _rebuild_from_bitmask(numel: Any, bitmask: Any, nnz: Any, digest: Any) -> Pattern:
    _require(_is_count(numel) and _is_count(nnz), "its size is not a count")
    _require(_is_vector(bitmask, (torch.uint8,)), "its bitmask is not a vector of bytes")
    if bitmask.is_meta:
        return Pattern.fake(bitmask.new_empty(nnz, dtype=index_dtype(numel)), numel, nnz)
    _require(not in_legacy_load(), "its bitmask cannot be checked")
    _require(checksum(numel, [bitmask]).hex() == digest, "its bitmask does not match its checksum")
    try:
        return Pattern.from_bitmask(bitmask, numel, nnz)
    except ValueError:
        raise _refusal("its bitmask does not fit its size and its values") from None


def rebuild_storage(version: int, *fields: Any) -> PackedStorage:
    _check_version(version)
    pattern, values, name = fields
    _require(type(pattern) is Pattern and (name is None or type(name) is str), "its storage is malformed")
    _require(_is_vector(values, DTYPES) and len(values) == pattern.slots, "its values do not fit its mask")
    return PackedStorage(pattern.to(values.device), values.detach(), name=name)


def rebuild_tensor(version: int, *fields: Any) -> torch.Tensor:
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
        _require(key not in _OWN_ATTRIBUTES and not hasattr(SparseTensor, key), f"it redefines {key!r}")
    with no_torch_function():
        tensor: torch.Tensor = wrap_view(storage, size, stride, offset, dtype).requires_grad_(requires_grad)
        if is_parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**62


def _is_vector(value: Any, dtypes: tuple[torch.dtype, ...]) -> bool:
    plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_neg()
    return plain and value.dim() == 1 and value.dtype in dtypes and value.is_contiguous()


def _check_version(version: Any) -> None:
    check_version({"version": version}, FORMAT_VERSION, "SparseTensor")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise _refusal(problem)


def _refusal(problem: str) -> ValueError:
    return ValueError(
        f"cannot load a stored SparseTensor: {problem}. The file is damaged, or was written in "
        "torch.save's legacy format, which SparseTensor does not support"
    )


copyreg.pickle(Pattern, _reduce_pattern)
copyreg.pickle(PackedStorage, _reduce_storage)
torch.serialization.add_safe_globals([rebuild_pattern, rebuild_storage, rebuild_tensor])
