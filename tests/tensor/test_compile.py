"""torch.compile with `fullgraph=True`, against the eager dense reference."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel

import sparsetensor as st
from examples.byte_gpt import GPT, Block
from tests import architectures
from tests.reference import (
    DEVICE,
    Reference,
    adamw,
    assert_close,
    assert_matches,
    random_mask,
    step,
    twins,
)
from tests.tensor.ops.test_shortcuts import CALLS, OTHER_CALLS, assert_same_gradients, both


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Before 2.14, inductor may fail on the CPU's fused attention in float64, for a dense model too.
    with sdpa_kernel(SDPBackend.MATH) if torch.__version__ < "2.14" else contextlib.nullcontext():
        yield


def train_compiled(compiled, model, reference, make_inputs, steps=3):
    ours, theirs = adamw(model.parameters()), reference.optimizer(adamw)
    for _ in range(steps):
        inputs = make_inputs()
        assert_close(step(compiled, ours, inputs), step(reference.model, theirs, inputs), 1024)
        assert_matches(model, reference, 1024)


def saved_by(function, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(*args)
    return saved


@pytest.mark.equivalence
@pytest.mark.parametrize("name", ["linear", "conv", "embedding", "tied", "attention", "experts"])
def test_inductor_matches_saves_only_packed_weights_and_compiles_once(name):
    model, make_inputs = architectures.build(name, width=13)
    model, reference = twins(model)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    train_compiled(compiled, model, reference, make_inputs)
    weights = [
        p.to_dense().flatten().sort().values for p in model.parameters() if isinstance(p, st.SparseTensor)
    ]
    for tensor in saved_by(compiled, make_inputs()):
        values = tensor.to_dense().flatten().sort().values
        assert not any(values.shape == weight.shape and (values == weight).all() for weight in weights)
    assert counter.frame_count == 1


def test_a_compiled_gpt_makes_no_dense_weight_or_gradient(monkeypatch):
    from sparsetensor.backends import cpu

    model, reference = twins(GPT(blocks=1, width=32, heads=2, context=8).double())
    monkeypatch.setattr(cpu, "scatter", None)  # A call of either would raise.
    monkeypatch.setattr(cpu, "gather", None)
    text = torch.randint(256, (3, 9))
    with st.route("sparse"):
        torch.compile(model, fullgraph=True)(text).backward()
    monkeypatch.undo()
    reference.model(text).backward()
    assert_matches(model, reference, 1024)


@pytest.mark.parametrize("name", [*CALLS, *OTHER_CALLS])
def test_every_call_traces(name):
    call, ours, theirs = both(name)
    actual, expected = torch.compile(call, fullgraph=True, backend="aot_eager")(*ours), call(*theirs)
    assert_close(actual, expected)
    for output in (actual, expected):
        output.square().sum().backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.equivalence
@torch._dynamo.config.patch(recompile_limit=8)  # The default, which importing timm raises to a million.
def test_blocks_with_different_masks_share_one_compilation_and_a_new_mask_is_honoured():
    counter = CompileCounterWithBackend("inductor")
    blocks = nn.Sequential(*(Block(8, 2) for _ in range(torch._dynamo.config.recompile_limit + 3)))
    blocks, reference = twins(blocks.to(DEVICE, torch.float64))
    for block in blocks:
        block.compile(fullgraph=True, backend=counter)

    def make_inputs():
        return torch.randn(2, 3, 8, dtype=torch.float64).to(DEVICE).requires_grad_()

    train_compiled(blocks, blocks, reference, make_inputs, steps=2)
    mask = random_mask(blocks, 0.6)
    reference = Reference(reference.model, mask)
    train_compiled(st.sparsify(blocks, mask), blocks, reference, make_inputs, steps=2)
    assert counter.frame_count == 1


def test_changing_lengths_autocast_inference_and_a_cast_of_the_model():
    model, reference = twins(GPT(blocks=1, width=16, heads=2, context=8).to(DEVICE))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for length in (9, 5, 7, 4):
        text = torch.randint(256, (3, length), device=DEVICE)
        for m in (compiled, reference.model):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = m(text)
            loss.backward()
    assert counter.frame_count == 2
    assert_matches(model, reference, ulps=8 * 2**16)
    for m in (model, reference.model):
        m.double()
    with torch.inference_mode():
        assert_close(compiled(text), reference.model(text))


@pytest.mark.equivalence
def test_an_activation_checkpoint_a_penalty_and_odd_masks():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))

        def forward(self, x):
            x = torch.utils.checkpoint.checkpoint(self.layers, x, use_reentrant=False)
            weight = self.layers[0].weight
            return x + weight.abs().sum() + weight.norm() / weight.shape[0] + weight.to_dense().mean()

    model = Model().to(DEVICE, torch.float64)
    model.layers[3].requires_grad_(False)
    mask = random_mask(model) | {"layers.1.weight": torch.ones(6, 6), "layers.2.weight": torch.zeros(6, 6)}
    model, reference = twins(model, mask)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    train_compiled(compiled, model, reference, lambda: torch.randn(3, 6, dtype=torch.float64).to(DEVICE))


@pytest.mark.equivalence
def test_a_compiled_optimizer_step_is_right():
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    ours, theirs = adamw(model.parameters()), reference.optimizer(adamw)
    ours.step = torch.compile(ours.step, backend="aot_eager")
    for _ in range(3):
        inputs = make_inputs()
        step(model, ours, inputs), step(reference.model, theirs, inputs)
    assert_matches(model, reference, ulps=2**37)  # 3e-5: compiled, it works out 1 - 0.999**t in float32.
    assert copy.deepcopy(model)[0].weight.nnz == model[0].weight.nnz


def test_a_compiled_function_with_graph_breaks_and_a_backward_in_it():
    def accumulate(model, inputs):
        hidden = model.mix(model.embed(inputs))
        if hidden.sum() > 0:
            hidden = -hidden
        (hidden @ model.head.weight.t()).square().sum().backward()

    model, make_inputs = architectures.build("tied")
    model, reference = twins(model)
    compiled = torch.compile(accumulate, backend="aot_eager")
    for _ in range(3):
        inputs = make_inputs()
        compiled(model, inputs), accumulate(reference.model, inputs)
        assert_matches(model, reference)


@pytest.mark.equivalence
def test_the_eager_backend_and_an_export():
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    train_compiled(torch.compile(model, fullgraph=True, backend="eager"), model, reference, make_inputs)
    inputs = make_inputs()
    assert_close(torch.export.export(model, (make_inputs(),)).module()(inputs), reference.model(inputs))


def test_a_weight_whose_dtype_alone_is_read():
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)

    def first_layer(m, x):
        return m[0](x.to(m[2].weight.dtype)) * m[2].weight.shape[0]

    inputs = make_inputs()
    compiled = torch.compile(first_layer, fullgraph=True, backend="aot_eager")
    assert_close(compiled(model, inputs), first_layer(reference.model, inputs))


@pytest.mark.parametrize("threshold", [4, 99])
def test_a_token_count_that_depends_on_the_data(threshold):
    def routed(model, ids):
        return model(ids[ids > threshold]).square().sum()

    model, make_inputs = architectures.build("tied", width=40)
    model, reference = twins(model, random_mask(model, 0.1))
    ids = make_inputs()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.compile(routed, fullgraph=True, backend="aot_eager")(model, ids).backward()
    routed(reference.model, ids).backward()
    assert_matches(model, reference)
