"""The top-k hook on real ranks."""

import copy
import itertools
import math
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sparsetensor as st
from sparsetensor.distributed import TopKState
from sparsetensor.distributed.hook_state import PackedBucket, Segment
from tests import architectures
from tests.distributed.test_ddp import Reversed, train_on_shards, wrapped
from tests.processes import ROOT, run_ranks
from tests.recording_cuda import recording_cuda
from tests.reference import (
    DEVICE,
    assert_close,
    assert_equal,
    assert_same_state,
    random_mask,
    sgd,
    step,
    through_a_file,
    twins,
)


def flat_gradient(model):
    return torch.cat([p.grad.to_dense().flatten() for p in model.parameters()])


def unsent(state):
    return sum(r.to_dense().sum() for r in state.state_dict()["residuals"].values())


def _equals_by_hand(rank, world):
    for way, packed, method in itertools.product(("hook", "buckets"), (False, True), ("threshold", "exact")):
        model, make_inputs = architectures.build("tied")
        model, reference = twins(model, None if packed else {"mix.bias": torch.ones(6)})
        model = model if packed else st.densify(model)
        ddp, state = wrapped(model, way, TopKState(0.1, method=method))
        length = st.summary(model).nnz + 2 * (packed and way == "buckets")
        k, residuals = math.ceil(0.1 * length), [0] * world
        for _ in range(4):  # DDP reorders its bucket after the first.
            shards, expected = [make_inputs() for _ in range(world)], 0
            for other, shard in enumerate(shards):
                reference.model.zero_grad()
                reference.model(shard).square().sum().backward()
                total = residuals[other] + flat_gradient(reference.model)
                sent = total * (total.abs() >= total.abs().topk(k).values[-1])
                residuals[other], expected = total - sent, expected + sent / world
            ddp.zero_grad()
            ddp(shards[rank]).square().sum().backward()
            assert_close(flat_gradient(model), expected, ulps=256)
        assert state.bytes_sent == 4 * k * 12 and state.steps == 4


@pytest.mark.parametrize("world", [2, 3])
def test_it_equals_top_k_with_error_feedback_done_by_hand(world):
    run_ranks(_equals_by_hand, world, world=world)


def _everything(rank):
    for state in (TopKState(1), TopKState(1, method="random"), TopKState(0.01, warmup_steps=3)):
        model, make_inputs = architectures.build("conv")
        model, reference = twins(model, random_mask(model) | {"2.weight": torch.zeros(4, 4, 1, 1)})
        ddp, _ = wrapped(model, "hook", state, bucket_cap_mb=1e-5)
        train_on_shards(ddp, reference, make_inputs)
    step(ddp, sgd(model.parameters()), make_inputs())
    assert flat_gradient(model).count_nonzero() <= 2 * 6


@pytest.mark.equivalence
def test_full_density_and_warm_up_send_everything():
    run_ranks(_everything)


def add_to(total, grad):
    total += grad.to_dense().double().sum()


def _nothing_is_lost(rank):
    """All gradient is sent or still held, through a regrouping into several buckets and a mask that grows."""
    for way, dtype in [("hook", torch.float64), ("buckets", torch.float64), ("late", torch.bfloat16)]:
        model = Reversed().to(DEVICE, dtype)
        st.sparsify(model, mask := random_mask(model))
        ddp, state = wrapped(model, way, TopKState(0.2), bucket_cap_mb=1e-4)
        balance = torch.zeros(2, dtype=torch.float64, device=DEVICE)
        for parameter in model.parameters():
            parameter.register_hook(partial(add_to, balance[0]))
        for number in range(6):
            if number == 3:
                st.sparsify(model, {name: keep | (torch.rand(6, 6) < 0.5) for name, keep in mask.items()})
            ddp.zero_grad()
            ddp(torch.rand(3, 6).to(DEVICE, dtype) * (rank + 1)).sum().backward()
            balance[1] += flat_gradient(model).double().sum()
        balance[0] -= unsent(state)
        dist.all_reduce(balance)
        assert len(state.state_dict()["groups"]) > 1
        assert balance[0].item() == pytest.approx(balance[1].item(), rel=4 * torch.finfo(dtype).eps * 4)


def test_residuals_survive_new_buckets_and_masks():
    run_ranks(_nothing_is_lost)


def _overflow(rank):
    for knows_scaler in (True, False):
        model = twins(Reversed().to(DEVICE))[0]
        scaler, optimizer = torch.amp.GradScaler(DEVICE.type, 2.0**10), sgd(model.parameters())
        state = TopKState(0.1, scaler=scaler if knows_scaler else None)
        ddp, _ = wrapped(model, "buckets", state, bucket_cap_mb=1e-4)
        plain, _ = wrapped(copy.deepcopy(model), "buckets", TopKState(0.1), bucket_cap_mb=1e-4)
        poison = torch.zeros(6, 6, device=DEVICE)
        model.layers[2].weight.register_hook(lambda grad, poison=poison: grad + poison)
        for number in range(5):
            inputs, before = torch.randn(3, 6, device=DEVICE) * (rank + 1), copy.deepcopy(model)
            poison.zero_().view(-1)[model.layers[2].weight.indices()[-1]] = (
                torch.inf if (number, rank) == (2, 1) else 0
            )
            ddp.zero_grad(), plain.zero_grad()
            # Nothing new arrives after the overflow, so what is sent then is what was held back.
            scaler.scale(ddp(inputs).sum() * (number <= 2)).backward()
            (plain(inputs).sum() * (number <= 2)).backward()
            scaler.unscale_(optimizer)
            if number > 2:
                layer = slice(0, 36)
                expected = flat_gradient(plain)[layer] if knows_scaler else torch.zeros(36, device=DEVICE)
                assert_close(flat_gradient(model)[layer], expected)
                assert expected.any() == knows_scaler
            optimizer.param_groups[0]["lr"] = float(number == 2)
            scaler.step(optimizer), scaler.update()
            assert_same_state(model, before)
            assert unsent(state).isfinite() and scaler.get_scale() == (2**10 if number < 2 else 2**9)


def test_an_overflow_on_one_rank_is_skipped_by_all_and_residuals_stay_in_scale():
    run_ranks(_overflow)


def _resume(rank):
    def train(ddp, steps):
        for number in steps:
            torch.manual_seed(2 * number + rank)
            step(ddp, torch.optim.SGD(ddp.parameters(), 0.1), torch.randn(3, 6).to(DEVICE))

    for way, method in [("hook", "threshold"), ("buckets", "threshold"), ("late", "random")]:
        torch.manual_seed(0)
        model = twins(Reversed().to(DEVICE))[0]
        ddp, state = wrapped(model, way, TopKState(0.1, warmup_steps=1, method=method), bucket_cap_mb=2e-4)
        train(ddp, range(3))
        stored, resumed = through_a_file(state.state_dict()), copy.deepcopy(model)
        other = (
            pickle.loads(pickle.dumps(state))
            if way == "hook"
            else TopKState(0.1, warmup_steps=1, method=method)
        )
        if way != "hook":
            other.load_state_dict(stored)
        train(ddp, range(3, 6))
        assert not all(map(torch.equal, model.parameters(), resumed.parameters()))
        train(wrapped(resumed, way, other, bucket_cap_mb=2e-4)[0], range(3, 6))
        assert_same_state(resumed, model)
        assert (other.steps, other.bytes_sent) == (6, state.bytes_sent)
    with pytest.raises(ValueError, match=f"stored by rank {1 - rank} of 2, and this is rank {rank} of 2"):
        other.load_state_dict(stored | {"rank": (1 - rank, 2)})
    other.load_state_dict(stored)
    ddp, _ = wrapped(nn.Linear(3, 3), "hook", copy.deepcopy(other))
    with pytest.raises(ValueError, match="another model's"):
        ddp(torch.ones(3)).sum().backward()


@pytest.mark.equivalence
def test_a_resumed_run_equals_an_unbroken_one():
    run_ranks(_resume)


def _on_a_recorded_gpu(rank):
    segments, state, gathered_bytes = (Segment(0, 100, None, 100),), TopKState(0.1), 2 * 10 * 8
    with recording_cuda() as cuda:
        for _ in range(2):
            vector = torch.arange(100.0, device="cuda:1") * (rank + 1)
            cuda.calls.clear()
            state._start_step(vector.device)
            state._exchange(PackedBucket(vector, segments, lambda new: new)).wait()
        assert not cuda.named("Stream.synchronize", "Event.synchronize", "synchronize", "nonzero")
        recorded = {(call.nbytes, call.stream.device) for call in cuda.named("record_stream")}
        assert recorded == {(gathered_bytes, vector.device), (vector.nbytes, vector.device)}
        assert len(cuda.named("_allgather_base_")) == 1
        assert_equal(vector.cpu(), torch.tensor([3.0 * i * (80 <= i < 90) for i in range(100)]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the stand-in for a GPU, and gloo")
def test_the_sum_keeps_what_it_reads_alive_on_its_stream_and_nothing_waits():
    run_ranks(_on_a_recorded_gpu)


def test_a_state_of_format_1_opens():
    state = TopKState()
    state.load_state_dict(torch.load(ROOT / "tests" / "fixtures" / "topk_state_v1.pt"))
    residuals = state.state_dict()["residuals"]
    assert state.steps == 1 and residuals[0].nnz == 2
    assert_equal(torch.cat([residuals[0], residuals[1]]), torch.tensor([1.0, 0, 0, 0, 1, 1]))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: TopKState(0), "fraction to send"),
        (lambda: TopKState(10), "fraction to send"),
        (lambda: TopKState(warmup_steps=-1), "whole number"),
        (lambda: TopKState(method="sort"), "'threshold', 'exact', 'random'"),
        (lambda: TopKState().load_state_dict({"version": 2}), "upgrade"),
        (lambda: TopKState().load_state_dict({"state": {}}), "not the stored state"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
