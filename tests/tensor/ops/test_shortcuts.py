"""Products and lookups by both routes, against the same call on a dense masked weight."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as s
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sparsetensor as st
from sparsetensor.backends import backend_for
from tests import architectures
from tests.reference import (
    DEVICE,
    DTYPES,
    assert_close,
    assert_equal,
    assert_matches,
    assert_packed_like,
    pair,
    twins,
)

ROUTES = [("sparse", torch.device("cpu")), ("dense", DEVICE)]
each_route = pytest.mark.parametrize(("route", "device"), ROUTES, ids=["sparse", "dense"])


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


# Each gives the shapes of the weight and of x from (tokens, inputs, outputs), and the call.
CALLS = {
    "linear": (lambda n, i, o: ((o, i), (n, i)), lambda x, w, b: F.linear(x, w, b)),
    "linear, batched": (lambda n, i, o: ((o, i), (2, n, i)), lambda x, w, b: F.linear(input=x, weight=w)),
    "linear, one vector": (lambda n, i, o: ((o, i), (i,)), lambda x, w, b: F.linear(x, w, bias=b)),
    "linear, strided x": (lambda n, i, o: ((o, i), (i, n)), lambda x, w, b: F.linear(x.t(), w, b)),
    "linear, transposed w": (lambda n, i, o: ((i, o), (n, i)), lambda x, w, b: F.linear(x, w.t(), b)),
    "addmm": (lambda n, i, o: ((i, o), (n, i)), lambda x, w, b: torch.addmm(b, x, w)),
    "addmm, w.T": (lambda n, i, o: ((o, i), (n, i)), lambda x, w, b: b.addmm(x, w.T)),
    "x @ w": (lambda n, i, o: ((i, o), (2, n, i)), lambda x, w, b: x @ w),
    "x @ w.mT": (lambda n, i, o: ((o, i), (n, i)), lambda x, w, b: torch.matmul(x, w.mT)),
    "w @ x": (lambda n, i, o: ((o, i), (3, i, n)), lambda x, w, b: w @ x),
    "w.t() @ x": (lambda n, i, o: ((i, o), (i, n)), lambda x, w, b: w.t().mm(x)),
    "w @ vector": (lambda n, i, o: ((o, i), (i,)), lambda x, w, b: w.matmul(x)),
    "expert": (lambda n, i, o: ((3, o, i), (n, i)), lambda x, w, b: F.linear(x, w[1], b) + x @ w[2].t()),
    "rows": (lambda n, i, o: ((o + 3, i), (n, i)), lambda x, w, b: F.linear(x, w[2:-1], b)),
    "conv1d": (lambda n, i, o: ((o, i, 1), (2, i, n)), lambda x, w, b: F.conv1d(x, w, b)),
    "conv2d": (
        lambda n, i, o: ((o, i, 1, 1), (2, i, n, 3)),
        lambda x, w, b: F.conv2d(x, w, b, padding="same"),
    ),
    "conv2d, strided": (
        lambda n, i, o: ((o, i, 1, 1), (2, i, n, 3)),
        lambda x, w, b: F.conv2d(x, w, None, 2),
    ),
    "conv2d, channels last": (
        lambda n, i, o: ((o, i, 1, 1), (2, i, n, 3)),
        lambda x, w, b: F.conv2d(channels_last(x), w, b),
    ),
    "conv2d, few patches": (
        lambda n, i, o: ((o + 12, i, 3, 2), (2, i, 4, 3)),
        lambda x, w, b: F.conv2d(x, w, F.pad(b, (0, 12)), (2, 1), 1, (1, 3)),
    ),
    "conv3d": (
        lambda n, i, o: ((o, i, 1, 1, 1), (1, i, 2, n, 2)),
        lambda x, w, b: F.conv3d(x, w, b, (1, 2, 1)),
    ),
    "embedding": (
        lambda n, i, o: ((i, o), (n, 2)),
        lambda x, w, b: F.embedding((x.detach().abs() * 99).long() % len(w), w, padding_idx=-1),
    ),
}
# No shortcut takes these, so only the results are checked.
OTHER_CALLS = {
    "cast weight": (lambda n, i, o: ((o, i), (n, i)), lambda x, w, b: F.linear(x, w * 2, b)),
    "background": (lambda n, i, o: ((o, i), (n, i)), lambda x, w, b: F.linear(x, w + 1, b)),
    "columns": (lambda n, i, o: ((o, i + 2), (n, i)), lambda x, w, b: F.linear(x, w[:, 1:-1], b)),
    "scaled addmm": (lambda n, i, o: ((i, o), (n, i)), lambda x, w, b: torch.addmm(b, x, w, beta=2, alpha=3)),
    "broadcast addmm": (lambda n, i, o: ((i, o), (n, i)), lambda x, w, b: torch.addmm(b[:1], x, w)),
    "copied weight": (lambda n, i, o: ((o, i), (n, i)), lambda x, w, b: x @ w.t().contiguous()),
    "edited copy": (lambda n, i, o: ((o, i), (n, i)), lambda x, w, b: F.linear(x, w.clone().add_(x[0]))),
    "both packed": (lambda n, i, o: ((o, i), (o,)), lambda x, w, b: x @ (w @ w.t())),
    "unbind": (lambda n, i, o: ((2, i, o), (n, i)), lambda x, w, b: sum(x @ expert for expert in w)),
    "padded conv": (lambda n, i, o: ((o, i, 1), (2, i, n)), lambda x, w, b: F.conv1d(x, w, b, padding=1)),
    "unbatched conv": (lambda n, i, o: ((o, i, 1), (i, n)), lambda x, w, b: F.conv1d(x, w, b)),
    "no ids": (lambda n, i, o: ((i, o), (0, 2)), lambda x, w, b: F.embedding(x.long(), w)),
    "no tokens": (lambda n, i, o: ((o, i), (0, i)), lambda x, w, b: F.linear(x, w, b)),
}


def both(name, sizes=(5, 7, 6), density=0.4, dtype=torch.float64, device=DEVICE):
    """The call, and its arguments (x, weight, bias) with a packed weight and with a dense one."""
    shapes, call = (CALLS | OTHER_CALLS)[name]
    weight_shape, x_shape = shapes(*sizes)
    x, bias = (torch.randn(shape).to(device, dtype) for shape in (x_shape, sizes[2]))
    weights = pair(weight_shape, density, dtype, device)
    return call, *([nn.Parameter(t.clone()) for t in (x, weight, bias)] for weight in weights)


def assert_same_gradients(ours, theirs, ulps=32):
    for a, b in zip(ours, theirs):
        assert (a.grad is None) == (b.grad is None)
        if a.grad is not None:
            assert_close(a.grad, torch.where(a.mask(), b.grad, 0) if a is ours[1] else b.grad, ulps)
    if ours[1].grad is not None:
        assert_packed_like(ours[1].grad, ours[1])


@each_route
@pytest.mark.parametrize("name", [*CALLS, *OTHER_CALLS])
@settings(max_examples=settings().max_examples // 6)
@given(
    sizes=s.tuples(s.integers(1, 80), s.integers(1, 40), s.integers(1, 40)),
    density=s.sampled_from([0, 0.02, 0.1, 0.5, 1]),
    dtype=s.sampled_from(DTYPES),
    frozen=s.sampled_from([None, None, 0, 1]),
    seed=s.integers(0, 2**31),
)
def test_outputs_and_gradients_match(route, device, name, sizes, density, dtype, frozen, seed):
    torch.manual_seed(seed)
    call, ours, theirs = both(name, sizes, density, dtype, device)
    for arguments in (ours, theirs):
        if frozen is not None:
            arguments[frozen].requires_grad_(False)
    ulps = 8 if dtype.itemsize == 2 else 64
    with st.route(route):
        actual, expected = call(*ours), call(*theirs)
        assert type(actual) is torch.Tensor and actual.is_contiguous() == expected.is_contiguous()
        assert_close(actual, expected, ulps)
        with torch.inference_mode():
            assert_close(call(*ours), expected, ulps)
        if expected.requires_grad:
            grad = torch.randn_like(expected)
            for output in (actual, expected):
                output.mul_(2).backward(grad)
    assert_same_gradients(ours, theirs, ulps)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_sparse_route_makes_no_dense_weight_or_gradient(name, autocast, dense_copies):
    call, ours, _ = both(name, dtype=torch.float32, device="cpu")
    dense_copies.clear()
    with st.route("sparse"):
        for _ in range(2):
            with torch.autocast("cpu", enabled=autocast):
                output = call(*ours)
            output.sum().backward()
    assert not dense_copies and ours[1].grad.values().any()


@each_route
@pytest.mark.parametrize("name", CALLS)
def test_autocast(route, device, name):
    call, ours, theirs = both(name, dtype=torch.float32, device=device)
    with st.route(route):
        with torch.autocast(device.type, torch.bfloat16):
            actual, expected = call(*ours), call(*theirs)
        for output in (actual, expected):
            output.float().square().sum().backward()
    assert_close(actual, expected, ulps=2)
    assert_same_gradients(ours, theirs, ulps=2 * 2**16)


@each_route
@pytest.mark.parametrize("name", CALLS)
def test_double_backward_and_batched_gradients(route, device, name):
    call, ours, theirs = both(name, device=device)
    jacobians = []
    with st.route(route):
        for x, weight, bias in (ours, theirs):
            output = call(x, weight, bias) + x.sum()
            basis = torch.eye(output.numel(), device=device)[:3].view(-1, *output.shape).to(output)
            jacobians.append(
                torch.autograd.grad(output, x, basis, retain_graph=True, is_grads_batched=True)[0]
            )
            grads = torch.autograd.grad(output.sin().sum(), (x, weight), create_graph=True)
            (grads[0].square().sum() + (grads[1] * ours[1].mask()).square().sum()).backward()
    assert_close(*jacobians)
    assert_same_gradients(ours, theirs, ulps=256)


@pytest.mark.parametrize("nonfinite", [math.inf, math.nan])
@pytest.mark.parametrize("tokens", [3, 70])
def test_inf_and_nan_spread_as_in_a_dense_product(nonfinite, tokens):
    call, ours, theirs = both("linear", (tokens, 7, 6), device="cpu")
    outputs, grad = [], torch.ones(tokens, 6, dtype=torch.float64)
    grad[2, 1] = nonfinite
    with st.route("sparse"):
        for arguments in (ours, theirs):
            arguments[0].data[1, 2] = nonfinite
            outputs.append(call(*arguments))
            outputs[-1].backward(grad)
    assert outputs[1][1].isnan().any()
    assert_close(*outputs)
    assert_same_gradients(ours, theirs)


@each_route
@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: F.linear(x[:, 1:], w),
        lambda x, w: F.linear(x.float(), w),
        lambda x, w: F.linear(x, w, torch.ones(2).to(x)),
        lambda x, w: torch.mm(x[None], w.t()),
        lambda x, w: x @ w,
        lambda x, w: F.conv1d(x[..., None], w[..., None], stride=0),
        lambda x, w: F.embedding(torch.tensor([0], device=x.device), w, padding_idx=6),
    ],
)
def test_wrong_arguments_raise_as_for_a_dense_weight(route, device, call):
    _, ours, theirs = both("linear", device=device)
    with pytest.raises((RuntimeError, AssertionError)) as dense:
        call(*theirs[:2])
    with st.route(route), pytest.raises(dense.type):
        call(*ours[:2])


@pytest.mark.parametrize("bad", [-1, 6])
def test_an_id_out_of_range_raises(bad):
    with pytest.raises(IndexError, match="out of range"):
        F.embedding(torch.tensor([0, bad]), nn.Parameter(pair((6, 4), device="cpu")[0]))


def test_the_dense_route_scatters_only_the_expert_in_use(monkeypatch):
    _, (x, weight, _), _ = both("expert")
    backend = backend_for(weight.device)
    sizes, scatter = [], backend.scatter
    monkeypatch.setattr(backend, "scatter", lambda *args: sizes.append(args[2].numel()) or scatter(*args))
    with st.route("dense"):
        F.linear(x, weight[1]).sum().backward()
        weight[2].sum(0)
    assert len(sizes) >= 3 and set(sizes) == {6 * 7}


def test_a_custom_function_on_the_weight_gets_the_unmasked_gradient():
    class Flipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return weight.view_as(weight)

        @staticmethod
        def backward(ctx, grad):
            return grad.flip(0)

    _, ours, theirs = both("linear")
    for x, weight, _ in (ours, theirs):
        F.linear(x, Flipped.apply(weight)).square().sum().backward()
    assert_same_gradients(ours, theirs)


def test_a_tensor_that_is_no_parameter_gets_the_whole_gradient():
    _, (x, ours, _), (_, theirs, _) = both("linear")
    weights = [weight.detach().requires_grad_() for weight in (ours, theirs)]
    assert_close(*(torch.autograd.grad(F.linear(x, weight).sum(), weight)[0] for weight in weights))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torch_func_and_forward_mode():
    _, ours, theirs = both("linear")
    results = []
    for x, weight, bias in (ours, theirs):

        def layer(x, weight=weight, bias=bias):
            return F.linear(x, weight, bias).tanh()

        with torch.autograd.forward_ad.dual_level():
            dual = layer(torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x)))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        results.append([torch.vmap(layer)(x), torch.func.jacrev(layer)(x[0]), tangent])
    for actual, expected in zip(*results):
        assert_close(actual, expected)


@pytest.mark.parametrize("how", ["grad", "inputs", "on cpu"])
def test_checkpoints_and_saved_tensor_hooks_under_any_kind_of_backward(how):
    model, make_inputs = architectures.build("tied")
    model, reference = twins(model)
    inputs = make_inputs()
    for m in (model, reference.model):
        with (
            torch.autograd.graph.save_on_cpu(pin_memory=True) if how == "on cpu" else contextlib.nullcontext()
        ):
            loss = (
                (m(inputs) if how == "on cpu" else checkpoint(m, inputs, use_reentrant=False)).square().sum()
            )
        if how == "grad":
            for parameter, grad in zip(m.parameters(), torch.autograd.grad(loss, list(m.parameters()))):
                parameter.grad = grad
        else:
            loss.backward(inputs=list(m.parameters()))
    assert_matches(model, reference)


def test_unused_inputs_and_a_packed_output():
    _, (x, weight, _), (_, dense, _) = both("linear")
    assert_equal(torch.autograd.grad(x.sum(), weight, materialize_grads=True)[0], torch.zeros_like(dense))
    (weight * weight).backward(torch.ones_like(dense))
    assert_equal(weight.grad, 2 * dense)


def test_a_flop_counter_sees_ordinary_products():
    call, ours, _ = both("linear")
    with FlopCounterMode(display=False) as counter:
        call(*ours).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 5 * 7 * 6


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="needs a newer torch")
def test_multihead_attention_takes_the_sparse_route(dense_copies):
    model, _ = twins(nn.MultiheadAttention(8, 2))
    x = torch.randn(5, 2, 8)
    dense_copies.clear()
    with st.route("sparse"):
        model(x, x, x)[0].sum().backward()
    assert not dense_copies


def test_a_wrong_route_is_explained():
    call, ours, _ = both("linear")
    with pytest.raises(ValueError, match="unknown route"), st.route("fast"):
        pass
    with (
        pytest.raises(RuntimeError, match="needs the 'cpu' or the 'triton' backend"),
        st.route("sparse"),
        st.backend("torch"),
    ):
        call(*ours)


def test_an_input_replaced_before_backward_raises():
    call, ours, _ = both("linear", device="cpu")
    with st.route("sparse"):
        output = call(*ours)
        ours[0].data = ours[0].data[:1].clone()
        with pytest.raises(RuntimeError, match="shapes"):
            output.sum().backward()


def test_a_padded_channels_last_convolution_keeps_its_layout():
    model, reference = twins(nn.Conv2d(4, 96, 1, padding=1).to(memory_format=torch.channels_last))
    x = torch.randn(2, 4, 3, 3)
    with st.route("sparse"):
        assert model(x).stride() == reference.model(x).stride()
