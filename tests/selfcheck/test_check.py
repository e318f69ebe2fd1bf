"""What `sparsetensor check` prints and returns, alone and under a launcher."""

import importlib.util
import json
from unittest import mock

import pytest
import torch

from sparsetensor.backends import selection, torch_backend
from sparsetensor.backends.selection import BackendName
from sparsetensor.cli import main
from sparsetensor.selfcheck import kernels, procedure, stopwatch, timings
from sparsetensor.selfcheck.report import Fallback
from tests.processes import launch
from tests.reference import DEVICE
from tests.selfcheck.faults import check, rows_with

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def refuse(*args, **kwargs):
    raise RuntimeError("no kernel image\n  for this device")


def test_the_json_has_its_fields(monkeypatch):
    monkeypatch.setattr(timings, "sizes_for", lambda target: timings.TINY)
    status, report = check("--backend", "torch", "--only", "count", "timings")
    (rank,) = report["ranks"]
    assert (status, report["version"], report["passed"]) == (0, 1, True), report
    assert (rank["backend"], rank["versions"]["torch"], rank["fallback"]) == (
        "torch",
        torch.__version__,
        None,
    )
    assert torch.device(rank["device"]).type == DEVICE.type and rank["device_name"] and not rank["note"]
    assert {one["status"] for one in rank["results"]} == {"ok"}
    assert [one["name"] for one in report["timings"] if one["seconds"]] == ["scatter", "product", "step"]


def test_timings_alone_are_not_called_a_pass(monkeypatch, capsys):
    monkeypatch.setattr(timings, "sizes_for", lambda target: timings.TINY)
    assert main(["check", "--backend", "torch", "--only", "timings"]) == 0
    assert capsys.readouterr().out.endswith("No number was checked.\n")


@pytest.mark.slow
def test_a_kernel_that_raises_is_a_failed_row_and_the_fallback_is_checked(monkeypatch, capsys):
    monkeypatch.setattr(pytest.importorskip("sparsetensor.backends.cpu"), "mark", refuse)
    assert main(["check", "--device", "cpu", "--only", "mark", "count"]) == 1
    printed = capsys.readouterr()
    rows = {line.split()[0]: line.split()[1:] for line in printed.out.splitlines() if line}
    assert rows["mark"] == ["FAILED"] * 4 and rows["count"] == ["ok"] * 4 and not printed.err
    assert "mark, float16: RuntimeError: no kernel image for this device\n" in printed.out
    assert "The 'torch' backend passes here" in printed.out and printed.out.endswith("FAILED: mark.\n")


def test_a_backend_that_fails_is_not_offered(monkeypatch, capsys):
    monkeypatch.setattr(torch_backend, "scatter", refuse)
    with mock.patch.object(procedure, "own_cases", lambda: list(kernels.cases())[:1]):
        assert not procedure._passes(torch.device("cpu"), BackendName.TORCH)
    monkeypatch.setattr(pytest.importorskip("sparsetensor.backends.cpu"), "count", refuse)
    monkeypatch.setattr(procedure, "check_fallback", lambda device: Fallback(BackendName.TORCH, passed=False))
    assert main(["check", "--device", "cpu", "--only", "count"]) == 1
    assert "there is none to fall back to" in capsys.readouterr().out


@needs_triton
@pytest.mark.filterwarnings("ignore:Triton cannot launch")
def test_a_device_on_which_triton_cannot_launch_says_so(monkeypatch, capsys):
    monkeypatch.setattr("sparsetensor.backends.triton_backend.probe", refuse)
    monkeypatch.setitem(selection._DEFAULTS, "cpu", BackendName.TRITON)
    monkeypatch.setattr(selection, "_choose", selection._choose.__wrapped__)
    assert main(["check", "--device", "cpu", "--only", "count"]) == 0
    printed = capsys.readouterr().out
    assert "backend 'torch'\nThis device has fallen back" in printed and "no kernel image" in printed


def test_a_timing_that_raises_does_not_fail_the_check(monkeypatch, capsys):
    monkeypatch.setattr(timings, "sizes_for", lambda target: timings.TINY)
    monkeypatch.setattr(stopwatch, "compare", refuse)
    assert main(["check", "--backend", "torch", "--only", "timings"]) == 0
    assert capsys.readouterr().out.count("not timed. RuntimeError") == 3


@needs_triton
@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU compiles the kernels")
def test_interpreted_timings_say_so(capsys):
    assert main(["check", "--backend", "triton", "--only", "timings"]) == 0
    assert "these timings say nothing about a GPU" in capsys.readouterr().out


def test_timed_weights_outgrow_the_cache_and_share_no_mask():
    sizes = timings.TINY._replace(cold_bytes=40_000)
    weights = timings.Weights(sizes, 0.9, torch.bfloat16, DEVICE)
    codes = {weight._packed.pattern.code.data_ptr() for weight in weights.packed}
    assert len(codes) * weights.packed_bytes >= 40_000 and len(weights.dense) == 3


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("in_graphs", [False, True])
def test_the_stopwatch_runs_every_call_in_every_round_on_a_gpu(in_graphs):
    counter = torch.zeros((), device="cuda")
    samples = stopwatch.compare(
        {"add": [lambda: counter.add_(1)] * 16}, DEVICE, rounds=3, in_graphs=in_graphs
    )
    assert len(samples["add"]) == 3 and counter.item() == 16 * (5 if in_graphs else 4)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--device", "gpu"], "--device must be one such as"),
        (["--device", "cuda:99"], "but PyTorch sees"),
        (["--device", "meta"], "but PyTorch sees 0"),
        (["--only", "scater"], "--only takes scatter, gather"),
        (["--only", "hook"], "Under torchrun or mpiexec"),
    ],
)
def test_wrong_options_are_explained(options, error, capsys):
    assert main(["check", *options]) == 1
    assert error in capsys.readouterr().err


@pytest.mark.slow
def test_the_hook_and_a_channel_are_checked_under_torchrun():
    done = launch("torch", 2, "-m", "sparsetensor", "check", "--json", "--only", "hook", "channel")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert [len(rank["results"]) for rank in report["ranks"]] == [3, 3]
    assert rows_with("ok", report) == {"hook", "channel"} and not rows_with("skipped", report)


@pytest.mark.slow
def test_under_mpiexec_both_pass_and_a_failure_on_one_rank_ends_all():
    done = launch("mpi", 2, "-m", "tests.selfcheck.passing_then_failing", timeout=300)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stdout + done.stderr
    first, second = done.stdout.split("Passed.\n")
    assert "4 of 4" in first and "2 of 2" in first
    assert "Rank 1: hook, float32: RuntimeError: a planted error" in second
    assert "Skipped channel" in second and "FAILED: hook." in second
