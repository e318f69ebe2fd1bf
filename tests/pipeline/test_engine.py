"""Pipelines on grids of real ranks give one process's numbers."""

import copy
import json
import random
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsetensor as st
from sparsetensor.pipeline import Pipeline
from tests.pipeline.models import Twins, language_model, perceptron, rows, sentences, whole
from tests.processes import run_over
from tests.reference import DEVICE, adamw, assert_close, assert_equal, assert_state_packed


def training_matches_for_any_number_of_samples(grid):
    for options in ({"microbatches": 4}, {"microbatches": 1}, {"checkpoint": True, "in_flight": 1}):
        with Twins(perceptron(), grid, **options) as both:
            optimizers = adamw(both.pipe.parameters()), both.reference.optimizer(adamw)
            for count in (10, 1, 33):
                both.zero_grad()
                both.step(*rows(count))
                for optimizer in optimizers:
                    optimizer.step()
                both.assert_matches()
            assert assert_state_packed(optimizers[0]) == 4 // both.pipe.stages


def tuples_changing_lengths_ignored_targets_and_a_frozen_first_stage(grid):
    for frozen in (False, True):
        model = language_model()
        model[:2].requires_grad_(not frozen)
        with Twins(model, grid, F.cross_entropy, microbatches=4, checkpoint=frozen) as both:
            for length in (5, 1, 9):
                both.zero_grad()
                both.step(*sentences(10, length))


def a_tied_embedding_accumulation_and_clipping(grid):
    with Twins(language_model(tied=True), grid, nn.CrossEntropyLoss()) as both:
        optimizers = adamw(both.pipe.parameters()), both.reference.optimizer(adamw)
        for norm_type in (2.0, torch.inf, 1.0):
            both.zero_grad()
            both.step(*sentences(9, 4))
            both.step(*sentences(6, 5))
            expected = nn.utils.clip_grad_norm_(both.model.parameters(), 0.01, norm_type)
            assert expected > 0.01
            assert_close(both.pipe.clip_grad_norm_(0.01, norm_type), expected)
            for optimizer in optimizers:
                optimizer.step()
            both.assert_matches()
        own = [p.detach().cpu() for _, p in both.pipe.named_parameters() if p.shape == (19, 8)]
        copies = [weight for weights in both.from_all_ranks(own) for weight in weights]
        assert len(copies) == min(2, both.pipe.stages) * both.pipe.replicas
        for weight in copies:
            assert_equal(weight, copies[0])


def an_overflow_on_one_stage_makes_all_skip(grid):
    with Twins(perceptron(torch.float32), grid) as both:
        pipe, scaler = both.pipe, torch.amp.GradScaler(DEVICE.type, init_scale=1024.0)
        optimizer, (inputs, targets) = torch.optim.SGD(pipe.parameters(), 0.1), rows(8, torch.float32)
        for overflow in (True, False):
            before = copy.deepcopy(list(pipe.parameters()))
            hook = list(pipe.parameters())[-1].register_hook(
                lambda grad, overflow=overflow: grad * torch.inf if overflow and pipe.rank == 0 else grad
            )
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.float16):
                pipe.step(inputs, targets, scaler=scaler)
            hook.remove()
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 512
            assert all(map(torch.equal, before, pipe.parameters())) == overflow
        F.mse_loss(both.model(inputs), targets).backward()
        for name, parameter in pipe.named_parameters():
            assert_close(parameter.grad.cpu().half(), both.model.get_parameter(name).grad.half(), 8)


def bfloat16_sums_are_right(grid):
    with Twins(perceptron(torch.bfloat16), grid, microbatches=1) as both:
        both.step(*rows(8, torch.bfloat16), ulps=4)


def evaluation_and_prediction_leave_no_gradient(grid):
    with Twins(language_model(), grid, F.cross_entropy, microbatches=3) as both:
        inputs, targets = sentences(11, 4)
        assert_close(both.pipe.evaluate(inputs, targets), F.cross_entropy(whole(both.model, inputs), targets))
        assert_close(both.pipe.predict(inputs), whole(both.model, inputs))
        assert all(parameter.grad is None for parameter in both.pipe.parameters())


def each_replica_may_bring_its_own_batch(grid):
    with Twins(perceptron(), grid, per_replica=True) as both:
        batches = [rows(3 + 4 * replica) for replica in range(both.pipe.replicas)]
        inputs, targets = map(torch.cat, zip(*batches))
        expected = F.mse_loss(both.model(inputs), targets)
        expected.backward()
        assert_close(both.pipe.step(*batches[both.pipe.replica]), expected)
        both.assert_matches()


def factories_give_the_same_model_on_any_grid(grid):
    built = []

    def factory(number):
        built.append(number)
        layer = nn.Linear(12, 12, dtype=torch.float64)
        return st.sparsify(layer, {"weight": torch.rand(12, 12) < 0.5})

    layers = {f"blocks.{n}": partial(factory, n) for n in range(4)}
    batch, losses = rows(8), []
    for options in (grid | {"costs": [1] * 4}, grid, grid | {"stages": 1}):
        torch.manual_seed(1)
        pipe = Pipeline(layers, F.mse_loss, ties=[("blocks.0.weight", "blocks.3.weight")], **options)
        if "costs" in options:
            assert built == list(range(4))[pipe.stage * 4 // pipe.stages :][: 4 // pipe.stages]
        losses.append(torch.stack([pipe.step(*batch), pipe.clip_grad_norm_(1.0)]))
        pipe.close()
    assert_close(losses[0], losses[2])
    assert_close(losses[1], losses[2])


def replicas_send_packed_buckets_during_the_last_backward(grid):
    with Twins(perceptron(torch.float32, 600), grid, microbatches=2) as both:
        pipe, during = both.pipe, []
        next(pipe.parameters()).register_hook(lambda _: during.append(pipe.bytes_reduced))
        pipe.step(*rows(8, torch.float32, 600))
        values = sum(getattr(p, "nnz", p.numel()) for p in pipe.parameters()) * (pipe.replicas > 1)
        assert 4 * values <= pipe.bytes_reduced <= 4.01 * values
        assert during[0] == 0 and (during[1] > 0) == (pipe.replicas > 1)


def a_new_mask_takes_effect(grid):
    with Twins(perceptron(), grid) as both:
        both.step(*rows(8))
        both.zero_grad()
        mask = {f"{n}.weight": torch.rand(12, 12) < 0.6 for n in (0, 2, 4, 6)}
        both.reference.masks.update({both.model.get_parameter(name): keep for name, keep in mask.items()})
        both.reference.mask_weights()
        st.sparsify(both.pipe, {name: mask[name] for name, _ in both.pipe.named_parameters() if name in mask})
        both.step(*rows(8))


def random_delays_change_no_bit(grid):
    """Every send waits a while, and so does every layer. Dropout draws from each rank's generator."""
    pause = random.Random()

    def delay(*_):
        time.sleep(pause.choice([0, 0, 0.001, 0.006]))

    for trial in range(6):
        shape = random.Random(trial)
        options = {"microbatches": shape.randint(1, 9), "in_flight": shape.randint(1, 6)}
        with Twins(language_model(tied=True), grid, F.cross_entropy, **options) as both:
            pause.seed(100 * trial + both.pipe.rank)
            batch, transport = sentences(shape.randint(2, 20), 3), both.pipe._grid.channel._transport
            both.step(*batch)
            undelayed = [p.grad for p in both.pipe.parameters() if p.grad is not None]
            both.zero_grad()
            transport.send = partial(lambda send, *args: delay() or send(*args), transport.send)
            transport.receive = partial(lambda receive, *args: delay() or receive(*args), transport.receive)
            for layer in both.pipe.children():
                layer.register_forward_hook(delay)
            both.step(*batch)
            for old, new in zip(undelayed, (p.grad for p in both.pipe.parameters() if p.grad is not None)):
                assert_equal(old, new)


def ranks_that_differ_all_raise_and_can_go_on(grid):
    with Twins(perceptron(), grid) as both:
        pipe, (inputs, targets) = both.pipe, rows(8)
        with pytest.raises(ValueError, match=r"lengths \[7, 8\]"):
            pipe.step(inputs, targets[:7])
        with pytest.raises(ValueError, match="no sample"):
            pipe.step(inputs[:0], targets[:0])
        if pipe.stages > 1:
            with pytest.raises(ValueError, match=r"differ in the batch.*seed alike"):
                pipe.step(inputs, targets + pipe.rank)
            with pytest.raises(ValueError, match="differ in the call"):
                (pipe.evaluate if pipe.rank else pipe.step)(inputs, targets)
        both.step(inputs, targets)
        if pipe.replicas > 1:
            name = next(name for name, _ in pipe.named_parameters())
            st.sparsify(
                pipe, {name: torch.eye(12).roll(pipe.replica, 0) + pipe.get_parameter(name).mask().cpu() > 0}
            )
            with pytest.raises(st.MaskError, match=r"'\d.weight' has a different mask"):
                pipe.step(inputs, targets)


CHECKS = [
    training_matches_for_any_number_of_samples,
    tuples_changing_lengths_ignored_targets_and_a_frozen_first_stage,
    a_tied_embedding_accumulation_and_clipping,
    an_overflow_on_one_stage_makes_all_skip,
    bfloat16_sums_are_right,
    evaluation_and_prediction_leave_no_gradient,
    each_replica_may_bring_its_own_batch,
    factories_give_the_same_model_on_any_grid,
    replicas_send_packed_buckets_during_the_last_backward,
    a_new_mask_takes_effect,
    random_delays_change_no_bit,
    ranks_that_differ_all_raise_and_can_go_on,
]


def all_checks(rank, transport, stage_counts):
    """Run all checks in one job, since starting ranks takes longer than they do."""
    for stages in stage_counts:
        for check in CHECKS:
            torch.manual_seed(0)
            check({"transport": transport, "stages": stages})


@pytest.mark.equivalence
@pytest.mark.parametrize("transport", ["torch", "mpi"])
@pytest.mark.parametrize(("world", "stage_counts"), [(2, [2]), (4, [4, 2])], ids=["2x1", "4x1 and 2x2"])
def test_grids(transport, world, stage_counts):
    run_over(transport, all_checks, transport, stage_counts, world=world, select_gpu=False)


TRAINING_CHECKS = {training_matches_for_any_number_of_samples, a_tied_embedding_accumulation_and_clipping}


@pytest.mark.parametrize(
    "check",
    [pytest.param(c, marks=pytest.mark.equivalence) if c in TRAINING_CHECKS else c for c in CHECKS],
)
def test_one_process(check):
    check({"stages": 1})


def work_follows_arrival(rank, path):
    """The first stage is slow to send its second microbatch, so the middle one does a backward before it."""
    model, calls = perceptron(), []
    model[0].register_forward_hook(lambda *_: calls.append(0) or time.sleep(len(calls) == 2))
    pipe = Pipeline(model, F.mse_loss, microbatches=2, split=[2, "4"])
    with pipe.timeline(path):
        pipe.step(*rows(4))


def test_work_runs_in_the_order_of_arrival_and_the_timeline_shows_it(tmp_path):
    run_over("torch", work_follows_arrival, tmp_path / "trace.json", world=3)
    events = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    orders = [[e["name"][0] for e in events if e["tid"] == rank + 1 and e["args"]] for rank in range(3)]
    assert list(map("".join, orders)) == ["ffbb", "fbfb", "fbfb"]
    assert all(event["dur"] >= 0 and event["ts"] >= 0 for event in events)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stages": 2}, ValueError, "mpiexec -n 2"),
        ({"microbatches": 0}, ValueError, "microbatches must be"),
        ({"split": [1]}, ValueError, "split must give"),
        ({"costs": [1]}, ValueError, "costs must be 7"),
        ({"ties": [("0.weight", "2.wieght")]}, ValueError, "'2.wieght'"),
        ({"ties": [("0.weight", "2.bias")]}, ValueError, "shape"),
        ({"layers": nn.Linear(2, 2)}, TypeError, "forward of its own"),
        ({"layers": [nn.Linear(2, 2), torch.relu]}, TypeError, "wrap it in a module"),
        ({"layers": [nn.LazyLinear(2)]}, ValueError, "lazy"),
        ({"layers": {"step": nn.ReLU()}}, ValueError, "cannot be called 'step'"),
        ({"loss_fn": nn.Linear(2, 2)}, ValueError, "loss_fn has parameters"),
    ],
)
def test_a_wrong_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        Pipeline(**{"layers": perceptron(), "loss_fn": F.mse_loss, **options})
