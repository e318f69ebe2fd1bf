"""The rules for the ops with which cuDNN and MIOpen run an LSTM, GRU or RNN.

Both libraries need all of a module's weights in one flat dense buffer, and the forward op returns that buffer
for autograd to save. Here the dense buffer exists only during one op, and the op returns a packed copy of it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch

from ...compat.torch_private import OpOverload
from ..packing import mask_of
from ..pattern import Pattern
from ..subclass import SparseTensor, pack
from ..tables import Args, Kwargs, rule
from ..view import plain
from .arguments import map_tensors

aten = torch.ops.aten

# A function that copies dense weights into a new flat buffer in the vendor's layout, with zeros in any gaps.
Flatten = Callable[[list[torch.Tensor]], torch.Tensor]


def _is_masked(weight: torch.Tensor) -> TypeGuard[SparseTensor]:
    return isinstance(weight, SparseTensor) and weight._packed.mask_locked and weight._order is not None


def _packed(buffer: torch.Tensor, weights: Sequence[torch.Tensor], flatten: Flatten) -> torch.Tensor:
    """Return the weights' flat buffer, packed if autograd will save it.

    Only the vendor's library knows the layout, so the buffer's mask is found by flattening the weights'
    masks. The resulting pattern is cached.
    """
    masked = [weight for weight in weights if _is_masked(weight)]
    if not masked or not torch.is_grad_enabled():
        return buffer

    def find_pattern() -> Pattern:
        masks = [mask_of(w) if _is_masked(w) else buffer.new_ones(w.shape) for w in weights]
        return Pattern.from_mask(flatten([mask.to(buffer.dtype).contiguous() for mask in masks]) != 0)

    layout = tuple((w._packed.pattern.digest, w._order) if _is_masked(w) else w.shape for w in weights)
    key = "flat buffer", layout, buffer.dtype, len(buffer)
    return pack(buffer, masked[0]._packed.pattern.table(key, find_pattern), (1,))


@rule(aten._cudnn_rnn.default)
def cudnn_forward(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[torch.Tensor, ...]:
    """Flatten dense copies of the weights first, because the op would warn if it had to flatten them."""
    x, weights, per_layer, _, *rest = args
    _, _, mode, hidden_size, proj_size, layers, batch_first, _, _, bidirectional, *_ = rest

    def flatten(dense: list[torch.Tensor]) -> torch.Tensor:
        sizes = x.shape[-1], mode, hidden_size, proj_size, layers
        return aten._cudnn_rnn_flatten_weight(dense, per_layer, *sizes, batch_first, bidirectional)

    # Flattening makes its arguments views of the buffer, so unpacked parameters must be copied too.
    copies = [plain(weight) if isinstance(weight, SparseTensor) else weight.clone() for weight in weights]
    buffer = flatten(copies)
    *results, _ = op(plain(x), copies, per_layer, buffer, *map(plain, rest))
    return *results, _packed(buffer, weights, flatten)


@rule(aten.miopen_rnn.default)
def miopen_forward(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[torch.Tensor, ...]:
    """Run the op on dense copies. MIOpen has no separate op for flattening, so this op does it."""
    x, weights, *rest = args
    *sizes_and_states, dropout, train, bidirectional, batch_sizes, dropout_state = map_tensors(plain, rest)

    def run(dense: list[torch.Tensor], *, train: bool) -> Sequence[torch.Tensor]:
        options = dropout if train else 0.0, train, bidirectional, batch_sizes, dropout_state
        return op(plain(x), dense, *sizes_and_states, *options)

    *results, buffer = run([plain(weight) for weight in weights], train=train)
    return *results, _packed(buffer, weights, lambda dense: run(dense, train=False)[-1])


@rule(aten._cudnn_rnn_backward.default, aten.miopen_rnn_backward.default)
def backward(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    """Run the op on dense copies, and clone the gradients of the weights that are not packed.

    All gradients are views of one flat dense buffer, which the `.grad` of a bias would otherwise keep alive.
    """
    _, weights, *_ = args
    *state_grads, grads = op(*map_tensors(plain, args))
    return *state_grads, [g if isinstance(w, SparseTensor) else g.clone() for w, g in zip(weights, grads)]


@rule(aten._cudnn_rnn_flatten_weight.default)
def flatten_parameters(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Make `flatten_parameters()` create no flat buffer if any weight is packed.

    The dense weights are moved out of any buffer that was created before packing, so that it can be freed.
    """
    weights, *_ = args
    for weight in weights:
        if not isinstance(weight, SparseTensor) and weight.untyped_storage().nbytes() > weight.nbytes:
            weight.set_(weight.clone())
    return weights[0].new_empty(0)
