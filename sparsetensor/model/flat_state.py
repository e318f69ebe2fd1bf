"""Converting a parameter and its optimizer state to and from the flat vectors that `OnValues` steps.

Between steps, state that has one float per value is stored in the parameter's own form, as under any other
optimizer: as a SparseTensor, or as a DTensor. Any other state, such as 8-bit codes with a scale for each
block, is stored as the inner optimizer created it. Such state records the digest of its mask under
`MASK_DIGEST_KEY`, and is valid only for that mask. `quantized_state.py` takes it to a new mask.
"""

from typing import Any, NamedTuple

import torch

from ..errors import MaskError
from ..tensor import SparseTensor, raw
from ..tensor.checks import DTYPES
from ..tensor.packing import is_packed_as
from ..tensor.subclass import repack
from .local_parts import is_shard, local_part, spread_like

State = dict[str, Any]
MASK_DIGEST_KEY = "mask_digest"
# bitsandbytes and torchao leave the state of a smaller tensor unquantized.
FEWEST_QUANTIZED = 4096
# The state of the values after the last whole quantization block is stored under this key.
_TAIL = "tail"
_NO_MASK = "dense"
# A shard's flat state is nested under a key that begins like this and names the rank. Without that key, a
# distributed checkpoint would take all ranks' state for copies, and would store only one.
_SHARD = "shard "


class InnerParameter(NamedTuple):
    """What the inner optimizer steps in place of a parameter.

    Attributes:
        tensor: a plain tensor that views some or all of the parameter's values, and has their `.grad`.
        state: the inner optimizer's state for that tensor.
    """

    tensor: torch.Tensor
    state: State


def _mask_name(local: torch.Tensor) -> str:
    return raw.pattern(local).digest.hex() if isinstance(local, SparseTensor) else _NO_MASK


def _shard_key(parameter: torch.Tensor) -> str | None:
    if not is_shard(parameter):
        return None
    mesh = parameter.device_mesh
    place = list(mesh.get_coordinate() or ())
    return f"{_SHARD}{place} of {list(mesh.shape)}, {local_part(parameter).numel()} entries"


def _own_state(parameter: torch.Tensor, state: State) -> State:
    """Return the state of the part of the parameter that this rank holds."""
    if (key := _shard_key(parameter)) in state:
        return state[key]  # type: ignore[index, no-any-return]
    if stored := next((other for other in state if other.startswith(_SHARD)), None):
        raise MaskError(
            f"the optimizer's quantized state was made for {stored}, but this rank holds "
            f"{key or 'the whole parameter'}. Nothing has changed. Load each rank's own state, on as many "
            "ranks as before, or make a new optimizer"
        )
    return {key: local_part(value) for key, value in state.items()}


def check_fits(parameter: torch.Tensor, state: State) -> None:
    """Raise MaskError if the state is valid only for a mask or a shard that the parameter no longer has."""
    if MASK_DIGEST_KEY not in state:
        return
    if _own_state(parameter, state)[MASK_DIGEST_KEY] != _mask_name(local := local_part(parameter)):
        what = raw.describe(local) if isinstance(local, SparseTensor) else "a dense parameter"
        raise MaskError(
            f"the optimizer's quantized state for {what} was made under another mask. Nothing has changed. "
            "Give the model that mask again, and pass the optimizer to whatever changes the mask, or make a "
            "new optimizer"
        )


def to_inner(parameter: torch.Tensor, state: State, block_size: int | None = None) -> list[InnerParameter]:
    """Return the inner parameters for this rank's part of a parameter. They share its memory and its state's.

    Args:
        parameter: a packed or plain parameter, which may be sharded.
        state: what `state_from_inner` returned after the last step, if there was one.
        block_size: if the optimizer quantizes only tensors whose length is a multiple of this, the remaining
            values become a second inner parameter, in the first step and from then on.
    """
    state, local = _own_state(parameter, state), local_part(parameter)
    own = {key: value for key, value in state.items() if key not in (MASK_DIGEST_KEY, _TAIL)}
    if not isinstance(local, SparseTensor):
        own = {k: v.to_dense() if isinstance(v, SparseTensor) else v for k, v in own.items()}
        if local is parameter:
            return [InnerParameter(parameter, own)]
    elif MASK_DIGEST_KEY not in state:
        own = {key: _flat(value, local) for key, value in own.items()}
    values, grad = _values_of(local), _local_gradient(parameter)
    parts: list[Any] = [...]
    states = [own]
    if _TAIL in state:
        cut = next(len(value) for value in own.values() if _is_vector(value))
        parts, states = [slice(cut), slice(cut, None)], [own, dict(state[_TAIL])]
    elif not state and values.dim() and (cut := whole_blocks(values, block_size)) < len(values):
        parts, states = [slice(cut), slice(cut, None)], [{}, {}]
    inners = [InnerParameter(values[part].detach(), state) for part, state in zip(parts, states)]
    if grad is not None:
        for part, inner in zip(parts, inners):
            inner.tensor.grad = _values_of(grad)[part].detach()
    return inners


def whole_blocks(values: torch.Tensor, block_size: int | None) -> int:
    """Return how many of a vector's values fill whole blocks, or its whole length if it cannot be cut so."""
    if not block_size or values.numel() != len(values) or len(values) < FEWEST_QUANTIZED:
        return len(values)
    return len(values) - len(values) % block_size


def _values_of(local: torch.Tensor) -> torch.Tensor:
    return raw.values(local) if isinstance(local, SparseTensor) else local.detach()


def _local_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    grad = parameter.grad
    if is_shard(grad) and is_shard(parameter) and grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    return None if grad is None else local_part(grad)


def _flat(value: object, parameter: SparseTensor) -> object:
    """Return the values of state that is shaped like the parameter, under the parameter's mask."""
    if not (isinstance(value, torch.Tensor) and value.dim() and value.shape == parameter.shape):
        return value
    pattern, stride = raw.pattern(parameter), parameter.stride()
    return raw.values(value if is_packed_as(value, pattern, stride) else repack(value, pattern, stride))


def state_from_inner(
    parameter: torch.Tensor, inners: list[InnerParameter], *, may_be_quantized: bool = False
) -> State:
    """Return the parameter's state, assembled from the states of its inner parameters.

    If the optimizer's state `may_be_quantized`, a shard's state is stored flat even if it is not. Whether it
    is quantized depends on the shard's size, and a distributed checkpoint needs one form on all ranks.
    """
    (first, state), *rest = inners
    local = local_part(parameter)
    is_by_rank = may_be_quantized and is_shard(parameter)
    if rest or is_by_rank or not all(can_be_repacked(value, first) for value in state.values()):
        flat = state | {MASK_DIGEST_KEY: _mask_name(local)} | ({_TAIL: rest[0].state} if rest else {})
        if key := _shard_key(parameter):
            flat = {MASK_DIGEST_KEY: "sharded", key: flat}
        return flat if state else {}

    def like_parameter(values: torch.Tensor) -> torch.Tensor:
        return spread_like(
            parameter, raw.with_values(local, values) if isinstance(local, SparseTensor) else values
        )

    return {key: like_parameter(value) if _is_vector(value) else value for key, value in state.items()}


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
