"""Converting a parameter and its optimizer state to and from the flat vectors that `OnValues` steps.

Between steps, state that has one float per value is stored as a SparseTensor, as under any other optimizer,
so it can be converted when the mask changes. Any other state, such as 8-bit codes with a scale for each
block, is stored as the inner optimizer created it. Such state records the digest of its mask under
`MASK_DIGEST_KEY`, and is valid only for that mask.
"""

from typing import Any, NamedTuple

import torch

from ..errors import MaskError
from ..tensor import SparseTensor, raw
from ..tensor.checks import DTYPES
from ..tensor.guards.resuming import MASK_DIGEST_KEY
from ..tensor.packing import is_packed_as
from ..tensor.subclass import repack

State = dict[str, Any]
# The state of the values after the last whole quantization block is stored under this key.
_TAIL = "tail"
_NO_MASK = "dense"


class InnerParameter(NamedTuple):
    """What the inner optimizer steps in place of a parameter.

    Attributes:
        tensor: a plain tensor that views some or all of the parameter's values, and has their `.grad`.
        state: the inner optimizer's state for that tensor.
    """

    tensor: torch.Tensor
    state: State


def _mask_name(parameter: torch.Tensor) -> str:
    return raw.pattern(parameter).digest.hex() if isinstance(parameter, SparseTensor) else _NO_MASK


def check_fits(parameter: torch.Tensor, state: State) -> None:
    """Raise MaskError if the state is valid only for a mask that the parameter no longer has."""
    if state.get(MASK_DIGEST_KEY, name := _mask_name(parameter)) != name:
        what = raw.describe(parameter) if isinstance(parameter, SparseTensor) else "a dense parameter"
        raise MaskError(
            f"the optimizer's state for {what} was made under another mask, and quantized or paged state "
            "cannot follow a mask. Nothing has changed. Give the model that mask again, or make a new "
            "optimizer"
        )


def to_inner(parameter: torch.Tensor, state: State, block_size: int | None) -> list[InnerParameter]:
    """Return the inner parameters for a parameter. They share memory with it and with its state.

    Args:
        parameter: a packed or plain parameter.
        state: what `state_from_inner` returned after the last step, if there was one.
        block_size: if the optimizer quantizes only tensors whose length is a multiple of this, the remaining
            values become a second inner parameter.
    """
    own = {key: value for key, value in state.items() if key not in (MASK_DIGEST_KEY, _TAIL)}
    if not isinstance(parameter, SparseTensor):
        dense = {k: v.to_dense() if isinstance(v, SparseTensor) else v for k, v in own.items()}
        return [InnerParameter(parameter, dense)]
    values, grad = raw.values(parameter), parameter.grad
    parts, states = [slice(None)], [own]
    if MASK_DIGEST_KEY not in state:
        states = [{key: _flat(value, parameter) for key, value in own.items()}]
    if block_size and len(values) > block_size and len(values) % block_size and (_TAIL in state or not state):
        cut = len(values) - len(values) % block_size
        parts, states = [slice(cut), slice(cut, None)], [own, dict(state.get(_TAIL, {}))]
    inners = [InnerParameter(values[part].detach(), state) for part, state in zip(parts, states)]
    if isinstance(grad, SparseTensor):
        for part, inner in zip(parts, inners):
            inner.tensor.grad = raw.values(grad)[part].detach()
    return inners


def _flat(value: object, parameter: SparseTensor) -> object:
    """Return the values of state that is shaped like the parameter, under the parameter's mask."""
    if not (isinstance(value, torch.Tensor) and value.dim() and value.shape == parameter.shape):
        return value
    pattern, stride = raw.pattern(parameter), parameter.stride()
    return raw.values(value if is_packed_as(value, pattern, stride) else repack(value, pattern, stride))


def state_from_inner(parameter: torch.Tensor, inners: list[InnerParameter]) -> State:
    """Return the parameter's state, assembled from the states of its inner parameters."""
    (first, state), *rest = inners
    if not state:
        return {}
    if rest or not all(can_be_repacked(value, first) for value in state.values()):
        return state | {MASK_DIGEST_KEY: _mask_name(parameter)} | ({_TAIL: rest[0].state} if rest else {})
    if not isinstance(parameter, SparseTensor):
        return state
    return {
        key: raw.with_values(parameter, value) if _is_vector(value) else value for key, value in state.items()
    }


def _is_vector(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def can_be_repacked(value: object, inner: torch.Tensor) -> bool:
    """Return whether this state can be converted to a new mask: a scalar, or one plain float per entry.

    The paged state of bitsandbytes cannot be converted, because it is a CPU tensor over memory that the GPU
    manages.
    """
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, list | tuple | dict)
    is_ordinary = type(value) in (torch.Tensor, type(inner)) and value.dtype in DTYPES
    return value.dim() == 0 or (is_ordinary and (value.shape, value.device) == (inner.shape, inner.device))
