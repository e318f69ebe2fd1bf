"""Masks that change during training, in every parallel mode, against one process.

`tests/pruning/test_schedules.py` compares one process with the dense masked reference.
"""

import copy
import math
import os
import signal
import time
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.fsdp import fully_shard as stock_fully_shard

import sparsetensor as st
from sparsetensor.model.sharded import local_part
from sparsetensor.model.sharded_weights import ShardedWeight
from sparsetensor.model.weight import Weight
from sparsetensor.pruning import EarlyBird, Gradual, RigL
from tests.distributed.modes import PRUNERS, Job, assert_same_model, blank_model, masks
from tests.distributed.test_fsdp import run_sharded
from tests.processes import run_ranks
from tests.reference import assert_same_state

# transformers computes norms and the loss in float32, so the order of a sum shows in the eighth digit.
ROUNDING = 1e-6
slow = pytest.mark.slow
PAIRS = [("fsdp", "tp"), ("pp", "tp"), ("dp", "pp"), ("hsdp", "fsdp")]


def label(mode):
    return "x".join(f"{name}{size}" for name, size in mode.items()) if isinstance(mode, dict) else None


def run_in(mode, function, *args):
    run_sharded(function, mode, *args, world=math.prod(mode.values()))


def assert_balanced(job):
    """Assert that no rank's shard of a parameter or of its state is longer than an equal share."""
    for parameter in job.model.parameters():
        for tensor in (parameter, job.optimizer.state[parameter]["exp_avg"]):
            assert len(local_part(tensor)) <= math.ceil(len(parameter) / job.mode["fsdp"])


def _methods(rank, mode, folder):
    for method, make_pruner in PRUNERS.items():
        job, alone = Job(mode, make_pruner), Job({}, make_pruner)
        updates = alone.train(range(1, 8))
        assert job.train(range(1, 8)) == updates and updates and updates[-1] < 7, method
        assert_same_model(job.whole(folder / "model"), alone.whole(None), ROUNDING)
        assert job.pruner.metrics() == alone.pruner.metrics() and job.pruner.metrics()["mask_change"] > 0
        pruned = set(job.pruner.parameters())
        names = {name for name, parameter in job.model.named_parameters() if parameter in pruned}
        assert len(names) == len(pruned) and (
            "pp" in mode or len(names) == len(alone.pruner.parameters()) > 0
        )
        if "fsdp" in mode:
            assert_balanced(job)
        job.close()


def _new_masks(rank, mode, folder):
    """Masks from the one-shot methods and from the user, also between backward and the optimizer's step."""
    job, alone = Job(mode), Job({})
    generator = torch.Generator().manual_seed(1)
    given = {n: torch.rand(p.shape, generator=generator) < 0.3 for n, p in alone.model.named_parameters()}
    given["lm_head.weight"] = given.pop("model.embed_tokens.weight")
    given["model.norm.weight"] = torch.arange(12) == 5  # So few that some shards are empty.
    for one in (job, alone):
        one.train([1])
        if "ddp" not in mode:  # A parameter that DDP holds cannot become packed.
            st.sparsify(one.model, st.pruning.magnitude(one.model, 0.4), optimizer=one.optimizer)
        one.train([2])
        one.backward(3)
        st.sparsify(one.model, given, optimizer=one.optimizer)
        one.optimizer.step()
        mask = st.pruning.random(one.model, 0.9, budget="global", include="layers")
        st.sparsify(one.model, mask, optimizer=one.optimizer)
        one.train([4, 5])
    assert_same_model(job.whole(folder / "model"), alone.whole(None), ROUNDING)
    job.close()


def _all_changes(rank, mode, folder):
    _methods(rank, mode, folder)
    if "ddp" not in mode:
        _new_masks(rank, mode, folder)


@pytest.mark.equivalence
@pytest.mark.parametrize(
    "mode",
    [
        *({name: 2} for name in ("fsdp", "tp", "pp", "ddp")),
        pytest.param({"fsdp": 3}, marks=slow),
        *(pytest.param(dict.fromkeys(pair, 2), marks=slow) for pair in PAIRS),
    ],
    ids=label,
)
def test_every_method_equals_one_process(mode, tmp_path):
    run_in(mode, _all_changes, tmp_path)


def _pruner_first(rank, mode, folder):
    job, alone = (Job(one, PRUNERS["gradual"], prunes_first=True) for one in (mode, {}))
    assert job.train(range(1, 8)) == alone.train(range(1, 8)) == [2, 4, 5]
    assert_same_model(job.whole(folder / "model"), alone.whole(None), ROUNDING)


def _ties_in_16_bits(rank):
    """In bfloat16, many weights have the threshold's magnitude, and all ranks must keep the same of them."""
    for budget in ("global", "uniform"):
        layers = [nn.Sequential(nn.Linear(64, 50), nn.Linear(50, 64)).bfloat16() for _ in range(2)]
        layers[1].load_state_dict(layers[0].state_dict())
        for rank_zero in layers[0].parameters():
            assert rank_zero.abs().unique().numel() < 1000
        st.distributed.fully_shard(layers[0])
        kept = []
        for model in layers:
            Gradual(model, 0.7, end=1, budget=budget).step(torch.optim.SGD(model.parameters()))
            weights = st.model.sharded.weights_by_id(model).values()
            kept.append([weight.gathered().mask().tolist() for weight in weights if weight.is_packed])
        assert kept[0] == kept[1] and len(kept[0]) == 2


def _fsdp_options(rank, mode, folder):
    """A mask changes under mixed precision and offload, and after a forward pass left weights gathered."""
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False), "reshard_after_forward": False}
    job, alone = Job(mode, PRUNERS["set"], fsdp_options=options), Job({}, PRUNERS["set"])
    for one in (job, alone):
        one.train([1])
        one.backward(2)
        one.optimizer.step()
        with torch.no_grad():
            one.model(torch.zeros(1, 2, dtype=torch.int64))
        assert one.pruner.step(one.optimizer)
        one.train([3])
    assert_same_model(job.whole(folder / "model"), alone.whole(None), ROUNDING)
    job = Job(mode, PRUNERS["rigl"], fsdp_options={"mp_policy": MixedPrecisionPolicy(torch.float32)})
    alone = Job({}, PRUNERS["rigl"])
    assert job.train(range(1, 4)) == alone.train(range(1, 4))
    assert job.model(torch.zeros(1, 2, dtype=torch.int64)).logits.dtype == torch.float32
    assert_same_model(job.whole(folder / "model"), alone.whole(None), 1e-5)


def _forgotten_optimizer(rank, mode, folder):
    """With as many values under the new mask, state that stayed behind would silently be misaligned."""
    job, alone = Job(mode), Job({})
    for one, optimizer in ((job, None), (alone, alone.optimizer)):
        st.sparsify(one.model, st.pruning.random(one.model, 0.5))
        one.train([1])
        other = st.pruning.random(st.distributed.materialize(blank_model()), 0.5, seed=1)
        st.sparsify(one.model, other, optimizer=optimizer)
        one.train([2])
    assert_same_model(job.whole(folder / "model"), alone.whole(None), ROUNDING)


def _misuse(rank, mode):
    job = Job(mode, PRUNERS["global"])
    name = "model.layers.1.mlp.up_proj.weight"
    with pytest.raises(st.MaskError, match=f"'{name}' has a different mask on rank 1"):
        st.sparsify(job.model, {name: torch.eye(17, 12).roll(rank, 0)})
    with pytest.raises(st.MaskError, match="transpose it"):
        st.sparsify(job.model, {name: torch.eye(12, 17)})
    with pytest.raises(st.MaskError, match="needs an explicit mask"):
        st.sparsify(job.model)
    job.train([1, 2])
    job.model.set_requires_gradient_sync(False)
    job.backward(3)
    with pytest.raises(RuntimeError, match="still accumulating"):
        job.pruner.step(job.optimizer)
    job.model.set_requires_gradient_sync(True)
    job.backward(3)
    if rank == 1:
        local_part(job.model.get_parameter(name))[0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"'{name}' holds NaN"):
        job.pruner.step(job.optimizer)
    assert job.pruner.steps == 2 and job.pruner.metrics()["sparsity"] == 0

    layer = st.distributed.fully_shard(nn.Linear(4, 4))
    optimizer = torch.optim.Adafactor(layer.parameters())
    optimizer.state[layer.weight]["row_var"] = torch.ones(4, 1)
    with pytest.raises(st.MaskError, match="cannot follow a new mask"):
        st.sparsify(layer, {"weight": torch.eye(4)}, optimizer=optimizer)
    with pytest.raises(st.MaskError, match="Shard the model with sparsetensor"):
        st.sparsify(stock_fully_shard(nn.Linear(4, 4)), {"weight": torch.eye(4)})
    with pytest.raises(ValueError, match="use score='magnitude'"):
        EarlyBird(st.distributed.fully_shard(nn.BatchNorm1d(4)), 0.5, score="batchnorm")


def _part_of_a_sharded_model(rank, mode, folder):
    """The root holds the inner model's embedding, and its head is tied to that."""
    job, alone = (Job(one, lambda model: PRUNERS["gradual"](model.model)) for one in (mode, {}))
    assert job.train(range(1, 7)) == alone.train(range(1, 7))
    st.save(job.model.model, folder / "inner")
    loaded = st.load(st.distributed.materialize(blank_model()).model, folder / "inner")
    assert_same_model(dict(loaded.named_parameters()), dict(alone.model.model.named_parameters()), ROUNDING)


def _beside_stock_fsdp(rank, folder):
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 3))
    expected = copy.deepcopy(st.sparsify(model, {"1.weight": torch.eye(3, 5)}))
    stock_fully_shard(model[0])
    st.save(st.distributed.fully_shard(model), folder / "mixed")
    assert_same_state(st.load(nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 3)), folder / "mixed"), expected)
    with pytest.raises(st.MaskError, match="Shard the model with sparsetensor"):
        st.load(model, folder / "mixed")


def _layouts(rank):
    """Under FSDP2, packed experts are a vector, and a table of sinusoids is in pieces."""
    angles = torch.arange(1.0, 9)[:, None] * torch.rand(4)
    table = nn.Embedding.from_pretrained(torch.cat([angles.sin(), angles.cos()], dim=1))
    experts = nn.Module()
    experts.up, experts.is_transposed = nn.Parameter(torch.randn(2, 4, 8)), False
    model = st.sparsify(
        nn.ModuleDict({"table": table, "experts": experts}), {"experts.up": torch.ones(2, 4, 8)}
    )
    expected = st.pruning.n_of_m(model)
    mask = st.pruning.n_of_m(st.distributed.fully_shard(nn.Sequential(OrderedDict(model.items()))))
    assert list(mask) == ["experts.up"] and torch.equal(
        mask["experts.up"].full_tensor(), expected["experts.up"]
    )


def _fsdp_cases(rank, mode, folder):
    _pruner_first(rank, mode, folder)
    _part_of_a_sharded_model(rank, mode, folder)
    _beside_stock_fsdp(rank, folder)
    _layouts(rank)
    _ties_in_16_bits(rank)
    _fsdp_options(rank, mode, folder)
    _forgotten_optimizer(rank, mode, folder)
    _misuse(rank, mode)


@pytest.mark.equivalence
def test_the_options_and_the_misuses_of_fsdp(tmp_path):
    run_in({"fsdp": 2}, _fsdp_cases, tmp_path)


def _truncated_growth(rank, mode, folder):
    """At 90%, RigL stores only each backward pass's largest gradients, so the sum of several is not exact."""

    def make_pruner(model):
        return RigL(model, 0.9, end=99, every=1, budget="uniform", include="layers")

    options = {"hidden_size": 48, "intermediate_size": 96}
    job, alone = Job(mode, make_pruner, **options), Job({}, make_pruner, **options)
    before = masks(alone.whole(None))
    job.train([1]), alone.train([1])
    ours, theirs = masks(job.whole(folder / "model")), masks(alone.whole(None))
    grown = [
        torch.cat([(torch.tensor(m[n]) > torch.tensor(before[n])).flatten() for n in m])
        for m in (ours, theirs)
    ]
    overlap = (grown[0] & grown[1]).sum() / grown[1].sum()
    # Random tokens make the parts' gradients independent, which is the worst case. Chance would give 0.03.
    assert overlap == 1 if mode.keys() <= {"fsdp", "tp"} else overlap >= 0.6, overlap
    job.close()


@pytest.mark.parametrize(
    "mode",
    [
        {"fsdp": 2},
        {"pp": 2},
        pytest.param({"fsdp": 2, "tp": 2}, marks=slow),
        pytest.param({"ddp": 2}, marks=slow),
        pytest.param({"dp": 2, "pp": 2}, marks=slow),
    ],
    ids=label,
)
def test_rigl_grows_the_same_weights_from_one_pass_and_mostly_the_same_from_several(mode, tmp_path):
    run_in(mode, _truncated_growth, tmp_path)


def _start(rank, mode, folder):
    """Save each method's run in the middle of its schedule and after it, and the result of going on."""
    for method, make_pruner in PRUNERS.items():
        job = Job(mode, make_pruner)
        for steps in (range(1, 4), range(4, 7)):
            job.train(steps)
            job.save(folder / f"{method} {steps[-1]}")
        job.train([7])
        st.save(job.model, folder / f"{method} end")
        job.close()


def _resume(rank, mode, folder, tolerance):
    for method, make_pruner in PRUNERS.items():
        for stop in (3, 6) if method == "early bird" else (3,):
            job = Job(mode, make_pruner)
            job.load(folder / f"{method} {stop}")
            assert job.pruner.steps == stop
            job.train(range(stop + 1, 8))
            unbroken = st.load(st.distributed.materialize(blank_model()), folder / f"{method} end")
            assert_same_model(job.whole(folder / "model"), dict(unbroken.named_parameters()), tolerance)
            job.close()


def _start_and_resume(rank, mode, folder):
    _start(rank, mode, folder)
    _resume(rank, mode, folder, 0)


@pytest.mark.parametrize(
    ("mode", "other"),
    [
        ({"pp": 2}, {"pp": 1}),
        pytest.param({"fsdp": 2}, {"fsdp": 3}, marks=slow),
        pytest.param({"tp": 2}, None, marks=slow),
        pytest.param({"fsdp": 2, "tp": 2}, None, marks=slow),
        pytest.param({"pp": 2, "tp": 2}, {"dp": 2, "pp": 2}, marks=slow),
    ],
    ids=label,
)
def test_a_run_resumes_exactly_and_on_other_ranks(mode, other, tmp_path):
    run_in(mode, _start_and_resume, tmp_path)
    if other:
        run_in(other, _resume, tmp_path, ROUNDING)


def _fail_in_an_update(rank, mode, folder, how):
    """Rank 1 fails at its second weight. Only the other rank's own error can end that rank."""
    job = Job(mode, PRUNERS["gradual"])
    job.train(range(1, 4))
    job.save(folder / "gradual 3")
    job.train(range(4, 8))
    st.save(job.model, folder / "gradual end")
    job.close()
    job = Job(mode, PRUNERS["gradual"])
    job.load(folder / "gradual 3")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    kind, calls = Weight if "pp" in mode else ShardedWeight, []
    change_mask = kind.change_mask

    def failing(*args):
        if rank == 1 and calls:
            (folder / "failed at").write_text(str(time.time()))
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise MemoryError
        calls.append(change_mask(*args))

    kind.change_mask = failing
    try:
        job.train([4])
    finally:
        (folder / f"rank {rank} ended at").write_text(str(time.time()))
    (folder / "went on").touch()


def _restart(rank, mode, folder):
    job = Job(mode, PRUNERS["gradual"])
    job.load(folder / "gradual 3")
    job.train(range(4, 8))
    unbroken = st.load(st.distributed.materialize(blank_model()), folder / "gradual end")
    assert_same_model(job.whole(folder / "model"), dict(unbroken.named_parameters()), 0)
    job.close()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["raises", "killed"])
@pytest.mark.parametrize("mode", [{"fsdp": 2}, {"tp": 2}, {"pp": 2}], ids=label)
def test_a_rank_that_fails_in_an_update_ends_the_job_and_the_restart_is_exact(mode, how, tmp_path):
    with pytest.raises(
        (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException)
    ):
        run_ranks(_fail_in_an_update, mode, tmp_path, how)
    seconds = float((tmp_path / "rank 0 ended at").read_text()) - float((tmp_path / "failed at").read_text())
    assert seconds < 30 and not (tmp_path / "went on").exists()
    run_in(mode, _restart, tmp_path)
