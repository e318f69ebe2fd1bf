"""A parameter and its optimizer state as the flat vectors that an inner optimizer steps, and back again.

Between steps, state with a float for each value is a SparseTensor, as under any optimizer, so it follows a
new mask. Any other state, such as 8-bit codes with a scale for each block, stays as its optimizer made it,
and records the one mask that it fits.
"""

from typing import Any, NamedTuple

import torch

from ..errors import MaskError
from ..tensor import SparseTensor, raw
from ..tensor.checks import DTYPES
from ..tensor.guards.resuming import FITS_ONE_MASK
from ..tensor.packing import is_packed_as
from ..tensor.subclass import repack

State = dict[str, Any]
# The key of the state for the values past the last whole block.
_TAIL = "tail"
_NO_MASK = "dense"


class Piece(NamedTuple):
    """A plain tensor over all or some of a parameter's values, with its gradient, and its state."""

    tensor: torch.Tensor
    state: State


def _mask_name(parameter: torch.Tensor) -> str:
    return raw.pattern(parameter).digest.hex() if isinstance(parameter, SparseTensor) else _NO_MASK


def check_fits(parameter: torch.Tensor, state: State) -> None:
    """Raise if the state is for another mask than the parameter's, and cannot follow."""
    if state.get(FITS_ONE_MASK, name := _mask_name(parameter)) != name:
        what = raw.describe(parameter) if isinstance(parameter, SparseTensor) else "a dense parameter"
        raise MaskError(
            f"the optimizer's state for {what} was made under another mask, and quantized or paged state "
            "cannot follow a mask. Nothing has changed. Give the model that mask again, or make a new "
            "optimizer"
        )


def as_pieces(parameter: torch.Tensor, state: State, block_size: int | None) -> list[Piece]:
    """Return the pieces that stand for a parameter. They share its memory, and that of its state.

    Args:
        parameter: a packed or plain parameter.
        state: what `from_pieces` returned after the last step, if there was one.
        block_size: the optimizer quantizes only multiples of this length, so the rest is a second piece.
    """
    own = {key: value for key, value in state.items() if key not in (FITS_ONE_MASK, _TAIL)}
    if not isinstance(parameter, SparseTensor):
        return [
            Piece(parameter, {k: v.to_dense() if isinstance(v, SparseTensor) else v for k, v in own.items()})
        ]
    values, grad = raw.values(parameter), parameter.grad
    parts, states = [slice(None)], [own]
    if FITS_ONE_MASK not in state:
        states = [{key: _flat(value, parameter) for key, value in own.items()}]
    if block_size and len(values) > block_size and len(values) % block_size and (_TAIL in state or not state):
        cut = len(values) - len(values) % block_size
        parts, states = [slice(cut), slice(cut, None)], [own, dict(state.get(_TAIL, {}))]
    pieces = [Piece(values[part].detach(), state) for part, state in zip(parts, states)]
    if isinstance(grad, SparseTensor):
        for part, piece in zip(parts, pieces):
            piece.tensor.grad = raw.values(grad)[part].detach()
    return pieces


def _flat(value: object, parameter: SparseTensor) -> object:
    """Return the values of state that is shaped like the parameter, under the parameter's mask."""
    if not (isinstance(value, torch.Tensor) and value.dim() and value.shape == parameter.shape):
        return value
    pattern, stride = raw.pattern(parameter), parameter.stride()
    return raw.values(value if is_packed_as(value, pattern, stride) else repack(value, pattern, stride))


def from_pieces(parameter: torch.Tensor, pieces: list[Piece]) -> State:
    """Return the parameter's state, from that of its pieces."""
    (first, state), *rest = pieces
    if not state:
        return {}
    if rest or not all(can_follow(value, first) for value in state.values()):
        return state | {FITS_ONE_MASK: _mask_name(parameter)} | ({_TAIL: rest[0].state} if rest else {})
    if not isinstance(parameter, SparseTensor):
        return state
    return {
        key: raw.with_values(parameter, value) if _is_vector(value) else value for key, value in state.items()
    }


def _is_vector(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def can_follow(value: object, piece: torch.Tensor) -> bool:
    """Return whether this is a single number, or an ordinary float beside each of the piece's entries.

    bitsandbytes' paged state is not: it is a CPU tensor over memory that the GPU manages.
    """
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, list | tuple | dict)
    is_ordinary = type(value) in (torch.Tensor, type(piece)) and value.dtype in DTYPES
    return value.dim() == 0 or (is_ordinary and (value.shape, value.device) == (piece.shape, piece.device))
