"""The ops by which cuDNN and MIOpen run an LSTM, GRU or RNN.

Both want all of a module's weights in one flat dense buffer, which the forward op also returns, for autograd
to save. Here that buffer lasts for one op: what is returned is a packed tensor that equals it.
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

# Lays dense weights out in a new flat buffer, as the vendor wants them, with zeros in any gap.
Flatten = Callable[[list[torch.Tensor]], torch.Tensor]


def _is_masked(weight: torch.Tensor) -> TypeGuard[SparseTensor]:
    return isinstance(weight, SparseTensor) and weight._packed.mask_locked and weight._order is not None


def _packed(buffer: torch.Tensor, weights: Sequence[torch.Tensor], flatten: Flatten) -> torch.Tensor:
    """Return the weights' flat buffer, packed if autograd will keep it.

    Only the vendor knows the layout, so the buffer's mask is found by flattening the weights' masks, once.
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
    """Flatten dense copies for this call. Left to do so itself, the op would warn each time."""
    x, weights, per_layer, _, *rest = args
    _, _, mode, hidden_size, proj_size, layers, batch_first, _, _, bidirectional, *_ = rest

    def flatten(dense: list[torch.Tensor]) -> torch.Tensor:
        sizes = x.shape[-1], mode, hidden_size, proj_size, layers
        return aten._cudnn_rnn_flatten_weight(dense, per_layer, *sizes, batch_first, bidirectional)

    # Flattening moves its arguments into the buffer, so it must not get a plain parameter either.
    copies = [plain(weight) if isinstance(weight, SparseTensor) else weight.clone() for weight in weights]
    buffer = flatten(copies)
    *results, _ = op(plain(x), copies, per_layer, buffer, *map(plain, rest))
    return *results, _packed(buffer, weights, flatten)


@rule(aten.miopen_rnn.default)
def miopen_forward(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[torch.Tensor, ...]:
    """Run the op on dense copies. It flattens them itself, and no other op does."""
    x, weights, *rest = args
    *sizes_and_states, dropout, train, bidirectional, batch_sizes, dropout_state = map_tensors(plain, rest)

    def run(dense: list[torch.Tensor], *, train: bool) -> Sequence[torch.Tensor]:
        options = dropout if train else 0.0, train, bidirectional, batch_sizes, dropout_state
        return op(plain(x), dense, *sizes_and_states, *options)

    *results, buffer = run([plain(weight) for weight in weights], train=train)
    return *results, _packed(buffer, weights, lambda dense: run(dense, train=False)[-1])


@rule(aten._cudnn_rnn_backward.default, aten.miopen_rnn_backward.default)
def backward(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    """Copy each plain weight's gradient out of the flat one, which a bias's `.grad` would keep alive."""
    _, weights, *_ = args
    *state_grads, grads = op(*map_tensors(plain, args))
    return *state_grads, [g if isinstance(w, SparseTensor) else g.clone() for w, g in zip(weights, grads)]


@rule(aten._cudnn_rnn_flatten_weight.default)
def flatten_parameters(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Make no buffer, and take the plain weights out of any that was made before the others were packed."""
    weights, *_ = args
    for weight in weights:
        if not isinstance(weight, SparseTensor) and weight.untyped_storage().nbytes() > weight.nbytes:
            weight.set_(weight.clone())
    return weights[0].new_empty(0)
