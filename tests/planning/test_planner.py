"""The planner, against closed forms and against what a real model holds and computes."""

import dataclasses
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as s
from torch.utils.flop_counter import FlopCounterMode

import sparsetensor as st
from examples.byte_gpt import GPT
from sparsetensor.cli import main
from sparsetensor.pipeline.schedule import Pass
from sparsetensor.planning import costs, search, shapes
from sparsetensor.planning.jobs import Cluster, Job, Layout, Precision, Transport
from sparsetensor.planning.simulation import makespan, simulate

SPARSE = Job(
    shapes.gpt(32, 2560, 50257, 2048, 0.9), 2048, batch=512, microbatch=1, checkpoint=True, activation_bytes=2
)
JOB = dataclasses.replace(SPARSE, model=SPARSE.model.dense())
CLUSTER = Cluster(
    gpus=384,
    gpus_per_node=6,
    memory=16e9,
    flops=50e12,
    sparse_speed=0.9,
    link=2e9,
    node_link=50e9,
    host_link=25e9,
    latency=0,
)
PASSES = {Pass.FORWARD: 1.0, Pass.BACKWARD: 2.0}


@given(s.integers(1, 4), s.integers(1, 20))
def test_equal_stages_have_the_textbook_bubble(stages, count):
    assert makespan([PASSES] * stages, [0] * (stages - 1), 0, count) == 3 * (count + stages - 1)
    assert makespan([PASSES] * stages, [0.5] * (stages - 1), 0.25, 1) == 3 * stages + 1.5 * (stages - 1)


def test_a_slow_link_sets_the_pace():
    assert makespan([PASSES] * 2, [100], 0, 10) == 3 + 3 + 11 * 100


@pytest.mark.parametrize(("gpus_per_node", "link"), [(2, CLUSTER.node_link), (1, CLUSTER.link)])
@pytest.mark.parametrize(
    ("transport", "messages", "copies"),
    [(Transport.NCCL, 4, 0), (Transport.MPI, 2, 2), (Transport.CUDA_AWARE_MPI, 2, 0)],
)
def test_a_hop_costs_its_way_and_the_messages_that_arrange_it(
    gpus_per_node, link, transport, messages, copies
):
    cluster = dataclasses.replace(
        CLUSTER, gpus=2, gpus_per_node=gpus_per_node, latency=1e-3, transport=transport
    )
    hop = messages * cluster.latency + 2048 * 2560 * 2 * (1 / link + copies / cluster.host_link)
    assert costs.predict(dataclasses.replace(JOB, batch=1), cluster, Layout(2, 1)).p2p == pytest.approx(
        2 * hop
    )


def test_tensor_parallelism_divides_the_work_and_adds_its_sums():
    job, cluster = dataclasses.replace(JOB, batch=1, checkpoint=False), dataclasses.replace(CLUSTER, gpus=2)
    alone, shared = (
        costs.predict(job, cluster, Layout(1, 1)),
        costs.predict(job, cluster, Layout(1, 1, shards=2)),
    )
    assert shared.compute == pytest.approx(alone.compute / 2) and shared.state == pytest.approx(
        alone.state / 2, 0.01
    )
    # Each block sums twice in each pass, the embedding and the head once each, and the logits are gathered.
    numbers = (32 * 4 + 2) * 2560 + 50257 / 2
    assert shared.collectives == pytest.approx(numbers * 2048 * 2 / cluster.node_link)


def test_fsdp_shares_out_all_but_the_masks_and_gathers_for_each_microbatch():
    cluster = dataclasses.replace(CLUSTER, gpus=4, node_link=1e6)
    whole, shared = (costs.predict(SPARSE, cluster, Layout(1, 4, fsdp=fsdp)) for fsdp in (False, True))
    kept, masks = 0.1 * SPARSE.model.parameters, 0.126 * SPARSE.model.parameters
    assert [whole.state, shared.state] == pytest.approx([16 * kept + masks, 4 * kept + masks], rel=1e-3)
    assert shared.collectives == pytest.approx(128 * 3 * 3 / 4 * 4 * kept / 1e6, rel=1e-2)


def test_the_search_offers_only_what_can_run_and_puts_the_fastest_first():
    cluster = dataclasses.replace(CLUSTER, gpus=12)
    layouts = search.possible_layouts(SPARSE, cluster)
    assert {layout.gpus for layout in layouts} == {12} and {layout.shards for layout in layouts} == {1, 2}
    steps = [plan.step for plan in search.best_plans(SPARSE, cluster, layouts)]
    assert steps == sorted(steps) and len(steps) == len(layouts)
    plain = search.possible_layouts(SPARSE, dataclasses.replace(cluster, transport=Transport.MPI))
    assert plain == [Layout(stages, 12 // stages) for stages in (1, 2, 3, 4, 6, 12)]


def test_sizes_are_a_real_models():
    job = Job(
        shapes.gpt(3, 256, 256, 64, 0).dense(),
        64,
        batch=2,
        microbatch=1,
        checkpoint=False,
        activation_bytes=4,
    )
    model = GPT(3, 256, 4, 64)
    model.head.weight = model.tokens.weight
    assert job.model.parameters == sum(p.numel() for p in model.parameters() if p.dim() == 2)
    with (
        FlopCounterMode(display=False) as counter,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        model(torch.zeros(2, 65, dtype=torch.int64)).backward()
    plan = costs.predict(job, dataclasses.replace(CLUSTER, gpus=1), Layout(1, 1))
    assert plan.dense_flops == counter.get_total_flops()
    assert plan.step == plan.compute == pytest.approx(plan.dense_flops / CLUSTER.flops)


@pytest.mark.parametrize("sparsity", [0.5, 0.9, 0.99])
def test_the_state_is_what_a_real_layer_holds(sparsity):
    layer = torch.nn.Linear(1024, 512, bias=False)
    st.sparsify(layer, st.pruning.magnitude(layer, sparsity))
    optimizer = torch.optim.Adam(layer.parameters())
    layer.weight.sum().backward()
    optimizer.step()
    held = st.summary(layer, optimizer)
    weight, precision = shapes.Weight((512, 1024), 1 - sparsity, uses=1, is_sharded=False), Precision()
    assert precision.state_bytes(weight) + precision.mask_bytes(weight) == pytest.approx(
        held.packed_bytes, rel=0.01
    )


def test_sparsity_saves_stages_and_collectives_but_no_activation_traffic():
    plain = [Layout(stages, 384 // stages) for stages in (1, 2, 3, 4, 6, 8)]
    fitting = [search.best_plans(job, CLUSTER, plain) for job in (JOB, SPARSE)]
    assert [min(plan.layout.stages for plan in plans) for plans in fitting] == [6, 1]
    equal = dataclasses.replace(CLUSTER, sparse_speed=1)
    dense, sparse = (costs.predict(job, equal, plain[-1]) for job in (JOB, SPARSE))
    assert dense.p2p == sparse.p2p > 0 and dense.bubble == sparse.bubble > 0
    assert 0 < sparse.collectives <= 0.1 * dense.collectives


def test_the_command_prints_and_draws(tmp_path, capsys):
    assert main(["plan", "--model", "13b", "--gpus", "2", "--plot", str(tmp_path / "plan.PNG")]) == 0
    printed = capsys.readouterr().out
    assert (
        re.search(r"dense +90% sparse +choice 2 +choice 3\n", printed)
        and "dense model does not fit" in printed
    )
    assert "torchrun --standalone --nproc-per-node 2 train.py" in printed
    assert (tmp_path / "plan.PNG").read_bytes().startswith(b"\x89PNG")


def planned(capsys, arguments, status=0):
    assert main(["plan", *arguments.split()]) == status
    return capsys.readouterr().out


def test_the_status_says_whether_the_sparse_model_fits(capsys):
    assert "90% sparse model does not fit" in planned(capsys, "--model 175B --gpus 1", status=1)
    assert "90% sparse model does not fit" in planned(capsys, "--model 175B --gpus 8 --stages 1", status=1)


def test_numbers_are_read_as_people_type_them(capsys):
    plain = (
        "--model 13B --gpus 1024 --sparsity 0.8 --vocabulary 32000 --context 4096 --batch 2048 --memory 40 "
        "--tflops 1200 --sparse-speed 0.5 --link 200 --node-link 2400 --latency 1500"
    )
    typed = (
        "--model 13e9 --gpus 1,024 --sparsity 80% --vocabulary 32k --context 4k --batch 2K --memory 40GB "
        "--tflops 1.2PFLOP/s --sparse-speed 50% --link 200Gbps --node-link 300GB/s --latency 1.5ms"
    )
    assert planned(capsys, typed) == planned(capsys, plain)


@pytest.mark.parametrize(
    ("flag", "bare", "unit", "read"),
    [
        ("--memory", "80e9", "GB", "80,000,000,000 GB"),
        ("--tflops", "4e8", "TFLOP/s", "400,000,000 TFLOP/s"),
        ("--link", "100e9", "Gbit/s", "100,000,000,000 Gbit/s"),
        ("--latency", "2e-5", "us", "2e-05 us"),
        ("--sparse-speed", "91", "x", "91 x"),
    ],
)
def test_an_unlikely_bare_number_keeps_its_meaning_and_is_questioned(flag, bare, unit, read, capsys):
    printed = []
    for word in (bare, bare + unit):
        assert main(["plan", "--model", "1.3B", "--gpus", "8", "--batch", "8", flag, word]) == 0
        printed.append(capsys.readouterr())
    questioned, plain = printed
    assert questioned.out == plain.out and f"read as {read}." in questioned.err and not plain.err


def test_a_model_has_the_size_that_is_asked_for(capsys):
    for size, printed in {"7e9": "7B", "7b": "7B", "70B": "70B", "500M": "500M"}.items():
        assert planned(capsys, f"--model {size} --gpus 8 --batch 8").startswith(f"{printed} parameters")
    for name, (layers, width) in shapes.GPT3_SIZES.items():
        shaped = planned(capsys, f"--layers {layers} --width {width} --gpus 8 --batch 8")
        assert planned(capsys, f"--model {name} --gpus 8 --batch 8") == shaped


def test_a_huge_batch_is_predicted_and_questioned(capsys):
    printed = planned(capsys, "--model 13B --gpus 8 --batch 900000000 --stages 4")
    assert re.search(r"microbatches +450000000 +450000000", printed) and "sequences, not tokens" in printed


@pytest.mark.parametrize(
    ("last", "transfer", "latency"), [(1, 0, 0), (1.3, 0.2, 0.1), (1, 5, 0), (1, 0.1, 9)]
)
def test_a_long_batch_is_extrapolated_closely(last, transfer, latency):
    passes = [PASSES] * 7 + [{kind: last * seconds for kind, seconds in PASSES.items()}]
    arguments = passes, [transfer] * 7, latency, 1003
    assert makespan(*arguments) == pytest.approx(simulate(*arguments), rel=0.002)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--layers 4", "--model, or --layers and --width"),
        ("--model 1.3B --sparsity 90", "0.9 for 90%"),
        ("--model 7", "7B is seven billion"),
        ("--model 1.3B --link nan", "a positive number"),
        ("--model 1.3B --stages 3", "one of [1, 2, 4, 8]"),
        ("--model 1.3B --tensor-parallel 3", "one of [1, 2, 4, 8]"),
        ("--model 1.3B --bf16 --fp32", "--bf16 weights"),
        ("--model 1,3B", "must be a whole number"),
        ("--model 1.3B --plot plan.txt", "must end in .png"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message, capsys):
    try:
        status = main(["plan", "--gpus", "8", *arguments.split()])
    except SystemExit as stop:
        status = stop.code
    assert status != 0 and message in capsys.readouterr().err
