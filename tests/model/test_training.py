"""Whole models against the reference."""

from functools import partial

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as s
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparsetensor as st
from examples.byte_gpt import GPT
from tests import architectures
from tests.reference import (
    BACKENDS,
    DEVICE,
    DTYPES,
    adamw,
    assert_close,
    assert_matches,
    random_mask,
    sgd,
    step,
    train_both,
    twins,
)

each_architecture = pytest.mark.parametrize("name", architectures.NAMES)


@pytest.mark.equivalence
@each_architecture
@pytest.mark.parametrize("dtypes", [DTYPES[:2], DTYPES[2:]], ids=["32 and 64 bits", "16 bits"])
@settings(max_examples=settings().max_examples // 7)
@given(
    width=s.integers(1, 9),
    density=s.sampled_from([0, 0.03, 0.1, 0.3, 0.7, 1]),
    dtype_index=s.integers(0, 1),
    backend=s.sampled_from(BACKENDS),
    sparse_products=s.booleans(),
    optimizer=s.sampled_from([sgd, adamw]),
    mask_biases=s.booleans(),
    seed=s.integers(0, 2**31),
)
def test_outputs_gradients_and_steps_match(
    name, dtypes, width, density, dtype_index, backend, sparse_products, optimizer, mask_biases, seed
):
    torch.manual_seed(seed)
    dtype, (backend_name, device) = dtypes[dtype_index], backend
    model, make_inputs = architectures.build(name, width, dtype, device)
    mask = {
        n: torch.rand(p.shape) < density for n, p in model.named_parameters() if mask_biases or p.dim() > 1
    }
    # `sparsify` refuses a mask that keeps only zeros, such as those of a padding row.
    assume(all(model.get_parameter(n)[keep].any() for n, keep in mask.items() if keep.any()))
    with (
        st.backend(backend_name),
        st.route("sparse" if sparse_products and backend_name == "cpu" else "dense"),
    ):
        train_both(*twins(model, mask), make_inputs, optimizer, ulps=8 if dtype.itemsize == 2 else 256)


@pytest.mark.equivalence
@each_architecture
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_matches_and_training_goes_on_after_it(name, mode):
    model, make_inputs = architectures.build(name)
    model, reference = twins(model)
    with mode():
        inputs = make_inputs()
        assert_close(model.eval()(inputs), reference.model.eval()(inputs))
    reference.model.train()
    train_both(model.train(), reference, make_inputs)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("packed", ["layers", "layers.1", "layers.1.linear1"])
def test_an_encoder_in_eval_with_a_padding_mask(mode, packed):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(DEVICE, torch.float64).eval()
    model, reference = twins(model, {k: v for k, v in random_mask(model).items() if k.startswith(packed)})
    x = torch.randn(2, 5, 8, dtype=torch.float64, device=DEVICE)
    padding = torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)
    with mode():
        ours, theirs = (m(x, src_key_padding_mask=padding)[~padding] for m in (model, reference.model))
    assert_close(ours, theirs)


@pytest.mark.equivalence
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_an_rnn_with_exactly_one_packed_weight(name):
    model, make_inputs = architectures.build(name)
    mask = {"rnn.weight_hh_l1": random_mask(model)["rnn.weight_hh_l1"]}
    train_both(*twins(model, mask), make_inputs)


@pytest.mark.parametrize("name", ["linear", "conv", "embedding", "tied", "experts"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_autocast_and_activation_checkpoints(name, reentrant):
    model, make_inputs = architectures.build(name, dtype=torch.float32)
    model, reference = twins(model)
    inputs, outputs = make_inputs(), []
    for m in (model, reference.model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            if reentrant is None:
                output = m(inputs)
            else:
                anchor = torch.ones((), requires_grad=True)
                output = checkpoint(lambda x, _, m=m: m(x), inputs, anchor, use_reentrant=reentrant)
        output.float().square().sum().backward()
        outputs.append(output)
    assert_close(*outputs, ulps=2)
    assert_matches(model, reference, ulps=2 * 2**16)  # Two bfloat16 units, in float32 ones.


@pytest.mark.parametrize("name", ["linear", "conv", "tied", "experts"])
def test_double_backward(name):
    model, make_inputs = architectures.build(name)
    model, reference = twins(model)
    inputs = make_inputs()
    for m in (model, reference.model):
        grads = torch.autograd.grad(m(inputs).square().sum(), list(m.parameters()), create_graph=True)
        sum((grad + 1).square().sum() for grad in grads).backward()
    assert_matches(model, reference)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_that_asks_for_torch_sparse_gradients_gets_packed_ones(kind):
    model = kind(9, 4).to(DEVICE, torch.float64)
    model, reference = twins(model)
    model.sparse = True
    for _ in range(2):
        tokens = torch.randint(9, (3, 5), device=DEVICE)
        for m in (model, reference.model):
            m(tokens).exp().sum().backward()
        assert_matches(model, reference)


@each_architecture
@pytest.mark.parametrize("autocast", [False, True])
def test_autograd_saves_no_dense_weight(name, autocast):
    """No saved plain tensor has the values of a weight, in any order or precision."""
    model, make_inputs = architectures.build(name, dtype=torch.float32)
    model, _ = twins(model)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast and name not in ("lstm", "gru")),
    ):
        model(make_inputs())

    def fingerprint(tensor):
        return tensor.detach().to_dense().flatten().bfloat16().sort().values.tolist()

    weights = [fingerprint(p) for p in model.parameters() if isinstance(p, st.SparseTensor)]
    assert any(isinstance(tensor, st.SparseTensor) for tensor in saved)
    assert not [t.shape for t in saved if not isinstance(t, st.SparseTensor) and fingerprint(t) in weights]


def test_gpt_29m_holds_at_most_1_8_bytes_a_parameter():
    model = GPT().to(DEVICE)
    st.sparsify(model, random_mask(model, 0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randint(256, (1, 65), device=DEVICE)).backward()
    optimizer.step()
    state = st.summary(model, optimizer)
    assert round(state.numel / 1e6) == 29
    assert round(state.dense_bytes / state.numel, 2) == 16
    assert 1.7 < state.packed_bytes / state.numel <= 1.8


@pytest.mark.parametrize("foreach", [False, True])
def test_a_step_reads_nothing_back_from_the_device(foreach):
    """On the meta device any such read raises, where on a GPU it would only wait."""
    model = GPT(blocks=1, width=16, heads=2, context=8)
    st.sparsify(model, random_mask(model)).to("meta")
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    for _ in range(2):
        for _ in range(2):
            model(torch.zeros(2, 9, dtype=torch.int64, device="meta")).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
        nn.utils.clip_grad_value_(model.parameters(), 1.0, foreach=False)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert type(optimizer.state[model.head.weight]["exp_avg"]) is st.SparseTensor


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_a_step_on_cuda_never_waits_for_the_device():
    model = GPT(blocks=1, width=64, heads=2, context=8).cuda()
    st.sparsify(model, random_mask(model))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    text = torch.randint(256, (2, 9), device="cuda")
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            optimizer.zero_grad()
            model(text).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.head.weight.grad.values().any()


@pytest.mark.equivalence
@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_a_step_can_be_captured_in_a_cuda_graph():
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    make = partial(torch.optim.AdamW, eps=1e-3, fused=True, capturable=True)
    ours, theirs, inputs = make(model.parameters()), reference.optimizer(make), make_inputs()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, ours, inputs)
    torch.cuda.current_stream().wait_stream(stream)
    step(reference.model, theirs, inputs)
    ours.zero_grad()
    with torch.cuda.graph(graph):
        step(model, ours, inputs)
    for _ in range(3):
        inputs.copy_(make_inputs())
        graph.replay()
        step(reference.model, theirs, inputs)
    assert_matches(model, reference)
