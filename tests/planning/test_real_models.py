"""`sparsetensor plan --model FOLDER`, against what the model then really holds and computes."""

import argparse
import dataclasses
import shlex

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import sparsetensor as st
from sparsetensor.cli import main, plan
from sparsetensor.integrations.huggingface import save_pretrained
from sparsetensor.planning import costs
from sparsetensor.planning.jobs import Layout
from sparsetensor.planning.launching import launch_lines
from tests.integrations.stages import model_of
from tests.optim.test_on_values import eight_bit_adamw
from tests.processes import run_ranks

WIDE = {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 512}
SIZES = {
    "tied llama": WIDE | {"intermediate_size": 512, "head_dim": 32},
    "mixtral": WIDE | {"intermediate_size": 192, "head_dim": 32},
    "gpt2": WIDE | {"n_positions": 32},
}
IDS = torch.arange(3, 35).view(1, 32)


def pruned(family):
    """Each of the blocks' matrices has a density of its own."""
    model = model_of(family, **SIZES[family]).float()
    inside = [(n, p) for n, p in model.named_parameters() if p.dim() > 1 and (".0." in n or ".1." in n)]
    return st.sparsify(model, {name: torch.rand(p.shape) < 0.2 + 0.5 * torch.rand(()) for name, p in inside})


def job_and_cluster(folder, flags):
    plan.add_arguments(parser := argparse.ArgumentParser())
    return plan._job_and_cluster(parser.parse_args(["--model", str(folder), "--context=32", *flags.split()]))


@pytest.mark.parametrize("family", SIZES)
def test_the_state_is_what_summary_counts(family, tmp_path):
    save_pretrained(model := pruned(family), tmp_path)
    eight_bit = eight_bit_adamw("bitsandbytes.optim")
    for flags, dtype, make in (
        ("", torch.float32, torch.optim.AdamW),
        ("--bf16", torch.bfloat16, lambda parameters: st.optim.OnValues(parameters, torch.optim.AdamW)),
        ("--bf16 --eight-bit", torch.bfloat16, lambda parameters: st.optim.OnValues(parameters, eight_bit)),
    ):
        optimizer = make(model.to(dtype).parameters())
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        job, cluster = job_and_cluster(tmp_path, f"--gpus 1 {flags}")
        held = st.summary(model, optimizer)
        assert job.model.parameters == held.numel
        assert costs.predict(job, cluster, Layout(1, 1)).state == pytest.approx(held.packed_bytes, rel=0.03)


@pytest.mark.parametrize("family", SIZES)
def test_a_config_alone_gives_the_operations_and_what_prune_would_take(family, tmp_path):
    model = model_of(family, **SIZES[family], attn_implementation="eager").float()
    model.config.save_pretrained(tmp_path)
    job, cluster = job_and_cluster(tmp_path, "--gpus 1 --batch 1 --no-checkpoint --sparsity 0.75")
    with FlopCounterMode(display=False) as counter:
        model(IDS, labels=IDS).loss.backward()
    assert costs.predict(job, cluster, Layout(1, 1)).dense_flops == pytest.approx(
        counter.get_total_flops(), 1e-3
    )
    kept = sum(weight.size * (weight.density or 1) for weight in job.model.weights)
    assert kept == st.summary(st.prune(model, 0.75, [IDS], method="magnitude", tune=0, progress=False)).nnz


def test_the_command_takes_a_folder_and_names_what_is_wrong(tmp_path, capsys):
    save_pretrained(pruned("gpt2"), folder := tmp_path / "it's 7B")
    assert main(["plan", "--model", str(folder), "--gpus", "2", "--transport", "mpi", "--top", "1"]) == 0
    printed = capsys.readouterr().out
    assert "90% sparse" not in printed and "assumed" not in printed and "choice 2" not in printed
    assert "mpiexec -n 2 python train.py" in printed and f"pipeline({str(folder)!r}, stages=" in printed
    for flags, message in {
        "--layers 2": "has a config",
        "--tensor-parallel 2": "no tensor-parallel plan",
    }.items():
        assert main(["plan", "--model", str(folder), "--gpus", "2", *shlex.split(flags)]) == 1
        assert message in capsys.readouterr().err
    assert main(["plan", "--model", str(tmp_path), "--gpus", "2"]) == 1
    assert "config.json" in capsys.readouterr().err
    model_of("gpt2").config.save_pretrained(tmp_path)
    assert main(["plan", "--model", str(tmp_path), "--gpus", "2"]) == 0
    assert "its sparsity is assumed" in capsys.readouterr().out


def test_the_overhead_of_sharding_counts_once_for_each_weight_and_microbatch(tmp_path):
    (model := model_of("qwen3")).config.save_pretrained(tmp_path)
    job, cluster = job_and_cluster(tmp_path, "--gpus 2 --batch 4 --shard-overhead 1ms")
    for layout, calls in {Layout(1, 1, shards=2): 4 * len(list(model.parameters())), Layout(1, 2): 0}.items():
        without = costs.predict(job, dataclasses.replace(cluster, shard_overhead=0), layout)
        assert costs.predict(job, cluster, layout).step - without.step == pytest.approx(calls * 1e-3)


def the_printed_lines_run(rank, folder):
    save_pretrained(pruned("tied llama"), folder)
    dist.barrier()
    job, cluster = job_and_cluster(folder, "--gpus 2 --batch 2")
    for layout in (Layout(2, 1), Layout(1, 2), Layout(1, 1, shards=2), Layout(1, 2, fsdp=True)):
        predicted = costs.predict(job, cluster, layout)
        _, *script = launch_lines(job, cluster, predicted, str(folder))
        names = {"st": st, "torch": torch}
        exec("\n".join(script).replace("'cuda'", "'cpu'"), names)
        model, rows = names["model" if layout.fsdp else "pipe"], IDS.repeat(2, 1)
        model(rows, labels=rows).loss.backward() if layout.fsdp else model.step(rows, rows)
        names["optimizer"].step()
        held = torch.tensor(st.summary(model, names["optimizer"]).packed_bytes)
        dist.all_reduce(held, dist.ReduceOp.MAX)
        assert predicted.state == pytest.approx(held.item(), rel=0.03), layout


@pytest.mark.slow
def test_the_printed_lines_start_a_run_that_holds_the_predicted_state(tmp_path):
    run_ranks(the_printed_lines_run, tmp_path, select_gpu=False)
