"""Taking the quantized optimizer state of bitsandbytes and torchao to a new mask.

A quantization block is a run of consecutive kept values, so a new mask changes every block. The state of one
parameter at a time is therefore decoded into floats, converted as ordinary state is, and quantized again.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from ..errors import MaskError
from . import flat_state
from .flat_state import MASK_DIGEST_KEY, InnerParameter, State

_BITSANDBYTES_BLOCK = 256


def check_can_follow(name: str, parameter: torch.Tensor, state: State) -> None:
    """Raise unless this optimizer state of the named parameter can be converted to a new mask."""
    if MASK_DIGEST_KEY not in state:
        return
    flat_state.check_fits(parameter, state)
    for tensor, own in flat_state.to_inner(parameter, state):
        codes = _quantized_keys(own)
        if not all(
            (own[key].shape, own[key].device) == (tensor.shape, tensor.device)
            if key in codes
            else flat_state.can_be_repacked(own[key], tensor)
            for key in own.keys() - _helper_keys(own)
        ):
            raise MaskError(
                f"the optimizer's state for {name!r} is paged or in an unknown format, so it cannot follow a "
                "new mask. Nothing has changed. Change masks under another optimizer, such as AdamW or "
                "AdamW8bit"
            )


@contextmanager
def as_floats(parameter: torch.Tensor, states: Iterable[State]) -> Iterator[None]:
    """Within the block, each of these states is ordinary state, and the parameter's mask may change."""
    formats = [(state, _decode(parameter, state)) for state in states if MASK_DIGEST_KEY in state]
    yield
    for state, old in formats:
        _encode(parameter, state, old)


def _quantized_keys(state: State) -> list[str]:
    """Return the keys of bitsandbytes' codes, such as "state1", or of torchao's quantized tensors."""
    return [
        key
        for key, value in state.items()
        if hasattr(value, "block_size") or (key.startswith("state") and _helper("qmap", key) in state)
    ]


def _helper(kind: str, key: str) -> str:
    """Return the key of the scales ("absmax") or of the code book ("qmap") for codes of bitsandbytes."""
    return kind + key.removeprefix("state")


def _helper_keys(state: State) -> set[str]:
    return {_helper(kind, key) for key in _quantized_keys(state) for kind in ("absmax", "qmap")}


def _decode(parameter: torch.Tensor, state: State) -> State:
    """Turn the state into ordinary state, in place. Return the inner state that it had, for `_encode`."""
    (tensor, old), *tail = flat_state.to_inner(parameter, state)
    floats = {key: old[key] for key in old if key not in _helper_keys(old)}
    for key in _quantized_keys(old):
        if hasattr(old[key], "block_size"):
            # This is the dtype of the state that torchao has not quantized, on this rank or on another.
            floats[key] = old[key].dequantize(torch.bfloat16 if tensor.itemsize == 2 else tensor.dtype)
        else:
            from bitsandbytes.functional import dequantize_blockwise

            scales, book = old[_helper("absmax", key)], old[_helper("qmap", key)]
            floats[key] = dequantize_blockwise(
                old[key], absmax=scales, code=book, blocksize=_BITSANDBYTES_BLOCK
            )
    for last in tail:
        floats |= {key: torch.cat([floats[key], last.state[key]]) for key in _per_value_keys(floats)}
        tensor = torch.cat([tensor, last.tensor])
    state.clear()
    state.update(flat_state.state_from_inner(parameter, [InnerParameter(tensor, floats)]))
    return old


def _encode(parameter: torch.Tensor, state: State, old: State) -> None:
    """Quantize ordinary state in place, in the format of the inner state `old`."""
    ((tensor, floats),) = flat_state.to_inner(parameter, state)
    keys = _quantized_keys(old)
    block_size = next((old[key].block_size for key in keys if hasattr(old[key], "block_size")), None)
    # As in `to_inner`, only a vector of values is cut, and never a whole plain parameter.
    cut = len(tensor) if tensor is parameter else flat_state.whole_blocks(tensor, block_size)
    if (count := tensor[:cut].numel()) < flat_state.FEWEST_QUANTIZED or count % (block_size or 1):
        cut, keys = len(tensor), []
    first = floats | {key: floats[key][:cut] for key in _per_value_keys(floats)}
    inners = [InnerParameter(tensor[:cut], first)]
    if cut < len(tensor):
        tail = {key: floats[key][cut:].clone() for key in _per_value_keys(floats)}
        counters = copy.deepcopy({key: value for key, value in floats.items() if key not in tail})
        inners.append(InnerParameter(tensor[cut:], counters | tail))
    for key in keys:
        values = first[key].float().contiguous()
        if block_size:
            signed = {"signed": old[key].signed} if hasattr(old[key], "signed") else {}
            options = {"block_size": block_size, "device": values.device, "dtype": old[key].dtype, **signed}
            first[key] = type(old[key]).zeros(values.shape, **options).copy_(values)
        else:
            from bitsandbytes.functional import quantize_blockwise

            book = first[_helper("qmap", key)] = old[_helper("qmap", key)]
            first[key], info = quantize_blockwise(values, code=book, blocksize=_BITSANDBYTES_BLOCK)
            first[_helper("absmax", key)] = info.absmax
    state.clear()
    state.update(flat_state.state_from_inner(parameter, inners, may_be_quantized=True))


def _per_value_keys(state: State) -> list[str]:
    return [key for key, value in state.items() if isinstance(value, torch.Tensor) and value.dim()]
