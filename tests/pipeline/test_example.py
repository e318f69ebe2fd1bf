"""The pipeline example trains alike under torchrun and mpiexec."""

import json

import pytest

import sparsetensor as st
from examples.byte_gpt import GPT
from tests.processes import launch


@pytest.mark.slow
def test_both_launchers_train_the_gpt_alike(tmp_path):
    losses = []
    for transport, ranks in (("torch", 2), ("mpi", 4)):
        trace, weights = tmp_path / f"{transport}.json", tmp_path / f"{transport}.safetensors"
        options = ("--steps", "8", "--timeline", trace, "--save", weights)
        done = launch(transport, ranks, "examples/train_pipeline.py", *options)
        assert done.returncode == 0, done.stderr
        losses.append(float(done.stdout.split()[-1]))
        names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
        assert names.count("forward") == names.count("backward") == 4 * ranks
        assert isinstance(st.load(GPT(4, 192, 6, 64), weights).head.weight, st.SparseTensor)
    assert losses[0] == pytest.approx(losses[1], abs=2e-4) and losses[0] < 4  # Chance is 5.5.
