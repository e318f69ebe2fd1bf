"""What `register_comm_hook` adds to the plain hook. `test_ddp` runs it through DDP's options."""

import copy
import gc
import itertools
import pickle
import tracemalloc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import sparsetensor as st
from examples.byte_gpt import GPT
from sparsetensor.compat import ddp_private
from sparsetensor.distributed import PackedState, TopKState, register_comm_hook
from tests import architectures
from tests.distributed.test_ddp import Branches, Reversed, train_on_shards, wrapped
from tests.processes import run_ranks
from tests.reference import (
    DEVICE,
    Reference,
    assert_close,
    assert_matches,
    assert_same_state,
    random_mask,
    step,
    through_a_file,
    twins,
)


def _gpt_29m(rank):
    model = GPT(context=128)
    ddp, state = wrapped(st.sparsify(model, random_mask(model, 0.1)))
    optimizer, text = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(256, (1, 9))
    for _ in range(2):
        step(ddp, optimizer, text)
    # The embeddings' gradients come last, so all that was sent before them overlapped with backward.
    before, sent_early = state.bytes_sent, []
    model.tokens.weight.register_hook(lambda grad: sent_early.append(state.bytes_sent - before))
    tracemalloc.start()  # Large temporaries take NumPy's memory, which the profiler does not see.
    with profile(profile_memory=True) as allocations:
        step(ddp, optimizer, text)
        _, peak = tracemalloc.get_traced_memory()
        assert peak < 768 * 768 * 4
        # Stopping is not thread-safe in CPython, and gloo's threads may still be running the hook's
        # callbacks.
        torch.distributed.barrier()
        tracemalloc.stop()
    assert sent_early[0] > 0.75 * (state.bytes_sent - before)
    assert max(event.self_cpu_memory_usage for event in allocations.events()) < 768 * 768 * 4
    buckets = sum(bucket.buffer().nbytes for bucket in ddp.reducer._get_zeros_like_grad_buckets())
    summary = st.summary(model, optimizer)
    assert (summary.packed_bytes + buckets) / summary.numel <= 2.2


def test_gpt_29m_holds_at_most_2_2_bytes_a_parameter_makes_nothing_dense_and_overlaps():
    run_ranks(_gpt_29m)


def _memory_is_freed(rank):
    model, make_inputs = architectures.build("linear")
    ddp, _ = wrapped(twins(model)[0])
    gc.disable()
    ddp(make_inputs()).sum().backward()
    values, reducer = weakref.ref(model[0].weight.grad._packed.values), weakref.ref(ddp.reducer)
    ddp.zero_grad()
    assert values() is None
    copy.deepcopy(ddp)(make_inputs()).sum().backward()
    del ddp
    assert reducer() is None
    st.densify(model)(make_inputs()).sum().backward()


def test_gradients_and_the_wrapper_go_without_the_garbage_collector():
    run_ranks(_memory_is_freed)


def _accumulation(rank):
    """zero_grad falls between forward and backward, and a mask changes in the middle of an accumulation."""
    for view, to_none in itertools.product((False, True), repeat=2):
        model, reference = twins(Branches().to(DEVICE, torch.float64))
        ddp, _ = wrapped(model, find_unused_parameters=True, gradient_as_bucket_view=view)
        for _ in range(3):
            inputs = torch.randn(2, 3, 6, dtype=torch.float64).to(DEVICE)
            loss = ddp(inputs[rank], rank)
            ddp.zero_grad(to_none), reference.model.zero_grad(to_none)
            loss.backward()
            with ddp.no_sync():
                ddp(inputs[rank], 2).backward()
            keep = torch.rand(6, 6) < 0.9
            keep = keep.to(DEVICE) & model.branches[3].weight.mask()
            st.sparsify(model, {"branches.3.weight": keep})
            reference.masks[reference.model.branches[3].weight] = keep
            reference.mask_weights()
            ddp(inputs[rank], 0).backward()
            sum(reference.model(inputs[r], branch) for r in range(2) for branch in (r, 2, 0)).div(
                2
            ).backward()
            assert_matches(model, reference)


def test_accumulation_in_every_order():
    run_ranks(_accumulation)


class Checkpointed(Reversed):
    reentrant = False

    def forward(self, x):
        x = x + self.layers[0](x)
        for layer in self.layers[1:]:
            x = x + checkpoint(layer, x, use_reentrant=self.reentrant).tanh()
        return x


def _checkpoints_and_wire(rank):
    def make_inputs():
        return torch.randn(3, 6, dtype=torch.float64).to(DEVICE)

    for reentrant, static in itertools.product((False, True), repeat=2):
        model = Checkpointed().to(DEVICE, torch.float64)
        model.reentrant = reentrant
        model, reference = twins(model)
        train_on_shards(wrapped(model, static_graph=static, bucket_cap_mb=1e-4)[0], reference, make_inputs)
    for way, wire_dtype in itertools.product(("buckets", "hook"), (torch.bfloat16, torch.float16)):
        model, reference = twins(Reversed().to(DEVICE, torch.float64))
        inputs = make_inputs()
        ddp, _ = wrapped(model, way, PackedState(wire_dtype=wire_dtype))
        ddp(inputs * (rank + 1)).sum().backward()
        reference.model(torch.cat([inputs, inputs * 2])).sum().div(2).backward()
        for ours, theirs in zip(model.parameters(), reference.model.parameters()):
            assert torch.equal(ours.grad, ours.grad.to(wire_dtype).double())
            assert_close(ours.grad.to(wire_dtype), theirs.grad.to(wire_dtype), ulps=2)


@pytest.mark.equivalence
def test_activation_checkpoints_and_a_16_bit_wire():
    run_ranks(_checkpoints_and_wire)


def _errors(rank):
    model, make_inputs = architectures.build("linear")
    ddp, _ = wrapped(twins(model)[0])
    with pytest.raises(RuntimeError, match="already has a communication hook"):
        register_comm_hook(ddp)
    st.sparsify(model, {"2.weight": torch.ones(3, 7).tril(4 + rank)})
    with pytest.raises(st.MaskError, match=r"'2\.weight' has a different mask on rank 1"):
        ddp(make_inputs())
    st.sparsify(model, {"2.weight": torch.ones(3, 7).tril(4)})
    loss = ddp(make_inputs()).sum() + model[0].weight.sum()
    st.sparsify(model, {"0.weight": torch.ones(7, 6)})
    with pytest.raises(RuntimeError, match="between the forward and the backward"):
        loss.backward()


def test_misuse_is_explained():
    run_ranks(_errors)
    with pytest.raises(TypeError, match="PackedState or a TopKState"):
        register_comm_hook(nn.Linear(2, 2), PackedState)
    with pytest.raises(ValueError, match="wire_dtype"):
        PackedState(wire_dtype=torch.int8)


def _moved_names(rank):
    assert ddp_private.why_buckets_stay_dense(DDP(nn.Linear(2, 2))) is None
    ddp_private._DDP_NAMES += ("_a_name_that_moved",)
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    with pytest.warns(st.SparsityWarning, match="buckets stay dense.*_a_name_that_moved"):
        ddp, state = wrapped(model)
    train_on_shards(ddp, reference, make_inputs)
    assert 0 < state.bytes_sent < 0.6 * state.bytes_dense


@pytest.mark.equivalence
def test_where_private_names_have_moved_it_falls_back_to_the_plain_hook():
    run_ranks(_moved_names)


def _wrapped_twice(rank):
    model, make_inputs = architectures.build("linear")
    mask = random_mask(model)
    reference = Reference(model, mask)
    state = register_comm_hook(st.sparsify(model, mask))
    model(make_inputs())
    assert state.bytes_sent == 0
    for _ in range(2):
        before, ddp = state.bytes_sent, DDP(model)
        if rank == 0:
            with torch.no_grad():
                ddp(torch.ones(1, 6, dtype=torch.float64, device=DEVICE))
        train_on_shards(ddp, reference, make_inputs)
        assert state.bytes_sent > before
        del ddp
    sent = state.bytes_sent
    DDP(pickle.loads(pickle.dumps(model)))(make_inputs()).sum().backward()
    assert state.bytes_sent == sent


@pytest.mark.equivalence
def test_a_bare_model_follows_each_wrapper_and_its_copies_do_not():
    run_ranks(_wrapped_twice)


def _saved_wrapper(rank):
    for way in ("buckets", "late", "hook"):
        model, make_inputs = architectures.build("linear")
        model, reference = twins(model)
        ddp, state = wrapped(model, way)
        train_on_shards(ddp, reference, make_inputs, steps=1)
        loaded = through_a_file(ddp, weights_only=False)
        train_on_shards(loaded, reference, make_inputs, steps=1)
        loaded = through_a_file(loaded, weights_only=False)
        new_state, sent = register_comm_hook(loaded), state.bytes_sent
        train_on_shards(loaded, reference, make_inputs)
        assert state.bytes_sent == sent and 0 < new_state.bytes_sent < 0.6 * new_state.bytes_dense
    ddp, _ = wrapped(model, state=TopKState(0.5))
    ddp(make_inputs()).sum().backward()
    assert_same_state(through_a_file(ddp, weights_only=False), ddp)


@pytest.mark.equivalence
def test_a_saved_wrapper_trains_on_and_takes_a_new_hook():
    run_ranks(_saved_wrapper)
