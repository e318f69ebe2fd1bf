"""Packed RNNs under cuDNN and MIOpen: replayed on the CPU, and on a GPU if there is one."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import sparsetensor as st
from tests.pattern_work import pattern_work
from tests.reference import DEVICE, assert_close, assert_matches, random_mask, sgd, step, train_both, twins
from tests.tensor.rules.replayed_rnns import flatten_parameters, replayed

KINDS = {
    "lstm": nn.LSTM,
    "projected lstm": partial(nn.LSTM, proj_size=3),
    "gru": partial(nn.GRU, bidirectional=True),
    "tanh": partial(nn.RNN, bias=False),
    "relu": partial(nn.RNN, nonlinearity="relu"),
}
# The dense reference warns where the packed model must not.
pytestmark = pytest.mark.filterwarnings("ignore:the RNN's weights are not flat", "ignore:.*contiguous chunk")


class Sequences(nn.Module):
    def __init__(self, kind, *, ragged=False):
        super().__init__()
        self.rnn, self.ragged = KINDS[kind](6, 5, num_layers=2, batch_first=True), ragged

    def forward(self, x):
        self.rnn.flatten_parameters()
        if self.ragged:
            return self.rnn(pack_padded_sequence(x, [4, 2], batch_first=True))[0].data
        return self.rnn(x)[0]


@pytest.fixture(params=["cudnn", "miopen", "gpu"])
def device(request):
    if request.param == "gpu" and DEVICE.type != "cuda":
        pytest.skip("needs a GPU")
    with nullcontext() if request.param == "gpu" else replayed(request.param):
        yield DEVICE if request.param == "gpu" else torch.device("cpu")


def inputs_on(device, dtype=torch.float64):
    return lambda: torch.randn(2, 4, 6).to(device, dtype)


def dense_bytes_behind(tensors):
    """Return the size of the largest storage that these tensors keep alive, packed ones aside."""
    plain = (tensor for tensor in tensors if not isinstance(tensor, st.SparseTensor))
    return max(tensor.untyped_storage().nbytes() for tensor in plain)


@pytest.mark.equivalence
@pytest.mark.parametrize("ragged", [False, True], ids=["padded", "packed sequence"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_rnn_trains_as_the_reference(device, kind, ragged):
    train_both(*twins(Sequences(kind, ragged=ragged).to(device, torch.float64)), inputs_on(device), steps=2)


@pytest.mark.equivalence
def test_only_a_later_weight_is_packed_and_then_its_mask_changes(device):
    model = Sequences("lstm").to(device, torch.float64)
    for _ in range(2):
        mask = {"rnn.weight_hh_l1": random_mask(model)["rnn.weight_hh_l1"]}
        train_both(*twins(st.densify(model), mask), inputs_on(device), steps=1)
        model.zero_grad()


@pytest.mark.filterwarnings("error:the RNN's weights are not flat", "error:.*contiguous chunk")
@pytest.mark.parametrize("autocast", [False, True])
def test_no_dense_buffer_outlives_an_op(device, autocast, monkeypatch, request):
    model = nn.LSTM(64, 64).to(device)
    st.sparsify(model, random_mask(model, 0.1))
    if autocast:
        if device.type == "cpu":
            monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
        request.addfinalizer(partial(torch.set_autocast_enabled, "cuda", False))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.set_autocast_enabled("cuda", autocast)
        output, _ = model(torch.randn(1, 1, 64, device=device))
        torch.set_autocast_enabled("cuda", False)
    output.sum().backward()
    weight_bytes = 256 * 64 * output.itemsize
    # cuDNN also saves its workspace and its state for dropout, which are bytes.
    assert dense_bytes_behind(tensor for tensor in saved if tensor.is_floating_point()) < weight_bytes / 4
    assert max(tensor.nnz for tensor in saved if isinstance(tensor, st.SparseTensor)) < 0.13 * 2 * 256 * 64
    assert dense_bytes_behind([*model.parameters(), *(p.grad for p in model.parameters())]) == 256 * 4
    assert output.dtype == (torch.float16 if autocast else torch.float32)
    assert model.weight_ih_l0.grad.values().any()


@pytest.mark.equivalence
def test_flattening_frees_the_buffer_that_the_dense_model_had():
    model = Sequences("lstm").double()
    with replayed("cudnn"):
        flatten_parameters(model.rnn)
    model, reference = twins(model)
    assert dense_bytes_behind(model.parameters()) > 8 * sum(p.numel() for p in model.parameters())
    with replayed("cudnn"):
        flatten_parameters(model.rnn)
        assert dense_bytes_behind(model.parameters()) == model.rnn.bias_ih_l0.nbytes
        train_both(model, reference, inputs_on("cpu"), steps=1)


def test_saved_tensors_may_come_back_dense(device):
    model, reference = twins(Sequences("gru").to(device, torch.float64))
    x = inputs_on(device)()
    for one in (model, reference.model):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.to_dense().clone(), lambda t: t):
            one(x).square().sum().backward()
    assert_matches(model, reference)


def test_the_buffers_mask_is_found_once_and_never_without_gradients(device):
    model, reference = twins(Sequences("lstm").to(device, torch.float64))
    x, optimizer = inputs_on(device)(), sgd(model.parameters())
    with pattern_work() as work, torch.no_grad():
        assert_close(model(x), reference.model(x))
    assert not work["made"]
    step(model, optimizer, x)
    with pattern_work() as work:
        step(model, optimizer, x)
    assert not work
