"""PyTorch's way to cuDNN's and MIOpen's RNNs, replayed on CPU tensors.

The ops, their dispatch and their autograd formulas are PyTorch's own. Only the kernels are stand-ins. Like
the real ones, they read every weight from one flat buffer, in a layout that the library does not know, and
return the weights' gradients as views of another.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch

from sparsetensor.compat.dispatcher_private import composite_kernel

aten = torch.ops.aten
# In the order of cuDNN's modes.
_FAMILIES = [aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru]
_NATIVE = {op: composite_kernel(op) for family in _FAMILIES for op in (family.input, family.data)}
_GAP = 3


def _views(buffer, weights):
    parts = buffer.split([weight.numel() + _GAP for weight in reversed(weights)])
    return [part[_GAP:].view(weight.shape) for part, weight in zip(reversed(parts), weights)]


def _flat(weights):
    assert all(type(weight) in (torch.Tensor, torch.nn.Parameter) for weight in weights)
    buffer = weights[0].new_zeros(sum(weight.numel() + _GAP for weight in weights))
    for view, weight in zip(_views(buffer, weights), weights):
        view.copy_(weight)
    return buffer


def _flatten_weight(weights, *options):
    buffer = _flat(weights)
    for view, weight in zip(_views(buffer, weights), weights):
        weight.set_(view)
    return buffer


def _compute(x, weights, per_layer, hx, cx, mode, layers, batch_first, bidirectional, batch_sizes):
    family, state = _FAMILIES[mode], hx if cx is None else [hx, cx]
    options = weights, per_layer > 3, layers, 0.0, True, bidirectional
    if batch_sizes:
        return _NATIVE[family.data](x, torch.tensor(batch_sizes), state, *options)
    return _NATIVE[family.input](x, state, *options, batch_first)


def _cudnn_rnn(x, weights, per_layer, buffer, hx, cx, mode, hidden, projection, layers, batch_first, *rest):
    if buffer is None:
        warnings.warn("the RNN's weights are not flat", stacklevel=1)
        buffer = _flat(weights)
    _, _, bidirectional, batch_sizes, _ = rest
    weights = _views(buffer, weights)
    y, hy, *cy = _compute(
        x, weights, per_layer, hx, cx, mode, layers, batch_first, bidirectional, batch_sizes
    )
    return y, hy, cy[0] if cy else x.new_empty(0), x.new_empty(0), buffer


def _miopen_rnn(x, weights, per_layer, hx, cx, mode, hidden, *rest):
    return _cudnn_rnn(x, weights, per_layer, _flat(weights), hx, cx, mode, hidden, 0, *rest)


def _backward(x, weights, per_layer, buffer, hx, cx, y, dy, dhy, dcy, mode, *rest):
    layers, batch_first, _, _, bidirectional, batch_sizes, _, _, _ = rest[-9:]

    def differentiate():
        leaves = [t if t is None else t.detach().clone().requires_grad_() for t in (x, hx, cx, buffer)]
        views = _views(leaves[3], weights)
        options = mode, layers, batch_first, bidirectional, batch_sizes
        outputs = _compute(leaves[0], views, per_layer, *leaves[1:3], *options)
        sum((out * grad).sum() for out, grad in zip(outputs, (dy, dhy, dcy)) if grad is not None).backward()
        return [x.new_empty(0) if leaf is None else leaf.grad for leaf in leaves]

    with ThreadPoolExecutor() as pool:  # On the thread that runs a kernel, autograd is off.
        *state_grads, flat_grad = pool.submit(differentiate).result()
    return *state_grads, _views(flat_grad, weights)


def _composite(vendor, op, x, *args):
    """Do what `torch.lstm` and its kin do with CUDA tensors, above autograd."""
    mode = _FAMILIES.index(op.overloadpacket)
    if op is op.overloadpacket.data:
        batch_sizes, args = args[0].tolist(), (*args[1:], False)
    else:
        batch_sizes = []
    state, weights, _, layers, dropout, train, bidirectional, batch_first = args
    hx, cx = state if isinstance(state, list) else (state, None)
    if vendor == "cudnn":
        assert len(weights[0].new_empty(0).set_(weights[0].untyped_storage())) == weights[0].numel()
    if torch.is_autocast_enabled("cuda"):
        x, hx, cx = (t if t is None else t.half() for t in (x, hx, cx))
        if weights[0].dtype != torch.float16:
            weights = [weight.to_dense().half() for weight in weights]
    per_layer = len(weights) // layers // (1 + bidirectional)
    options = layers, batch_first, dropout, train, bidirectional, batch_sizes, None
    if vendor == "cudnn":
        outputs = aten._cudnn_rnn(x, weights, per_layer, None, hx, cx, mode, hx.shape[2], 0, *options)
    else:
        outputs = aten.miopen_rnn(x, weights, per_layer, hx, cx, mode, hx.shape[2], *options)
    return tuple(outputs[: 2 if cx is None else 3])


@contextmanager
def replayed(vendor):
    """For the block, RNNs on the CPU take the way of "cudnn" or "miopen"."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in _NATIVE:
            library.impl(op, partial(_composite, vendor, op), "AutogradCPU")
        library.impl("_cudnn_rnn_flatten_weight", _flatten_weight, "CPU")
        library.impl("_cudnn_rnn", _cudnn_rnn, "CPU")
        library.impl("miopen_rnn", _miopen_rnn, "CPU")
        library.impl("_cudnn_rnn_backward", _backward, "CPU")
        library.impl("miopen_rnn_backward", _backward, "CPU")
        yield


def flatten_parameters(rnn):
    """Make the call that `rnn.flatten_parameters()` makes under cuDNN."""
    sizes = rnn.input_size, 0, rnn.hidden_size, rnn.proj_size, rnn.num_layers
    with torch.no_grad():
        torch._cudnn_rnn_flatten_weight(rnn._flat_weights, 4, *sizes, rnn.batch_first, rnn.bidirectional)
