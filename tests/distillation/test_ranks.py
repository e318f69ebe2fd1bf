"""`distill` on several ranks, and after a kill."""

import copy
import os
import signal

import pytest
import torch

import sparsetensor as st
from tests.processes import run_ranks

pytest.importorskip("transformers")

from sparsetensor.distillation import loop
from tests.distillation.models import assert_same_weights, batches_for, distill, pair

CASES = [("llama", None), ("mlp", 0.8), ("cnn", None)]


def run(kind, sparsity, dtype=torch.float64, **options):
    # The ranks get unequal shares of three examples, and one rank gets nothing of the last batch.
    batches = [*batches_for(kind, 14, 3), *batches_for(kind, 1, 1)]
    return distill(*pair(kind, dtype, 0 if sparsity else 0.5), batches, sparsity=sparsity, **options)


def _equals_one_process(rank, path):
    hooks, register = [], st.distributed.register_comm_hook
    st.distributed.register_comm_hook = lambda ddp: hooks.append(register(ddp))
    for case, alone in zip(CASES, torch.load(path, weights_only=False)):
        assert_same_weights(run(*case), alone, 1e-5)
    assert 0 < hooks[0].bytes_sent < 0.6 * hooks[0].bytes_dense
    student, teacher = pair("llama")
    for batches, words in [
        (batches_for("llama", seed=rank), "DistributedSampler"),
        (batches_for("llama", 9, 1), "2 ranks"),
    ]:
        with pytest.raises(ValueError, match=words):
            distill(student, teacher, batches)


def test_two_ranks_equal_one_process(tmp_path):
    torch.save([run(*case) for case in CASES], tmp_path / "alone.pt")
    run_ranks(_equals_one_process, tmp_path / "alone.pt")


def _signal_in_step(number, kind):
    step = loop.Distillation._step

    def signalling(self, *arguments):
        if self._at.step == number:
            loop.Distillation._step = step
            os.kill(os.getpid(), kind)
        step(self, *arguments)

    loop.Distillation._step = signalling


def _is_interrupted_and_then_killed(rank, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores the signal.
    if rank == 1:
        _signal_in_step(3, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run("mlp", 0.8, torch.bfloat16, checkpoint=path)
    if rank == 0:
        _signal_in_step(10, signal.SIGKILL)
    run("mlp", 0.8, torch.bfloat16, checkpoint=path)


def _continues_exactly(rank, path):
    assert 8 < torch.load(path)["position"]["step"] <= 10
    resumed = run("mlp", 0.8, torch.bfloat16, checkpoint=path)
    assert_same_weights(resumed, run("mlp", 0.8, torch.bfloat16))
    torch.distributed.all_gather_object(copies := [None, None], copy.deepcopy(resumed).cpu())
    assert_same_weights(*copies)


def test_a_killed_run_resumes_exactly(tmp_path):
    with pytest.raises(
        (torch.multiprocessing.ProcessExitedException, torch.multiprocessing.ProcessRaisedException)
    ):
        run_ranks(_is_interrupted_and_then_killed, tmp_path / "run.pt")
    run_ranks(_continues_exactly, tmp_path / "run.pt")
