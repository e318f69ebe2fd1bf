"""A pipeline's files load on another grid, and in one process."""

import pytest
import torch
import torch.nn.functional as F

import sparsetensor as st
from sparsetensor.pipeline import Pipeline
from tests.pipeline.models import language_model, perceptron, rows, sentences
from tests.processes import ROOT, run_over, run_ranks
from tests.reference import adamw, assert_close, assert_state_packed, masks_of, random_mask, twins

FIXTURE = ROOT / "tests" / "fixtures" / "pipeline_optimizer_v1.safetensors"


def started(seed, **grid):
    """Return a new pipeline and its optimizer. Each seed has its own weights and masks."""
    torch.manual_seed(seed)
    model = language_model(tied=True)
    pipe = Pipeline(st.sparsify(model, random_mask(model)), F.cross_entropy, **grid)
    return pipe, adamw(pipe.parameters())


def train(pipe, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        optimizer.zero_grad()
        pipe.step(*sentences(8, 3))
        optimizer.step()


def hop(rank, transport, folder):
    for turn, stages in enumerate((4, 2)):
        pipe, optimizer = started(turn, transport=transport, stages=stages)
        if turn:
            with pytest.raises((OSError, RuntimeError), match="absent"):
                st.load(pipe, folder / "absent.safetensors")
            with pytest.raises((OSError, RuntimeError), match="absent"):
                st.save(pipe, folder / "absent" / "weights.safetensors")
            st.load(pipe, folder / "weights.safetensors")
            pipe.load_optimizer(optimizer, folder / "optimizer.safetensors")
        train(pipe, optimizer, range(2 * turn, 2 * turn + 2))
        optimizer.param_groups[0]["lr"] /= 2
        st.save(pipe, folder / "weights.safetensors")
        pipe.save_optimizer(optimizer, folder / "optimizer.safetensors")
        pipe.close()


@pytest.mark.equivalence
@pytest.mark.parametrize("transport", ["torch", "mpi"])
def test_a_run_moves_from_four_stages_to_two_to_one_process(transport, tmp_path):
    run_over(transport, hop, transport, tmp_path, world=4, select_gpu=False)
    unbroken, optimizer = started(0)
    for first in (0, 2, 4):
        train(unbroken, optimizer, range(first, first + 2))
        optimizer.param_groups[0]["lr"] /= 2
    resumed, optimizer = started(9)
    st.load(resumed, tmp_path / "weights.safetensors")
    resumed.load_optimizer(optimizer, tmp_path / "optimizer.safetensors")
    assert assert_state_packed(optimizer) == 3
    plain = st.load(language_model(tied=True), tmp_path / "weights.safetensors")
    assert masks_of(plain) == masks_of(unbroken) and plain[3].out.weight is plain[0].tokens.weight
    train(resumed, optimizer, range(4, 6))
    assert not torch.equal(resumed.get_parameter("1.linear.weight"), plain[1].linear.weight)
    for ours, theirs in zip(resumed.parameters(), unbroken.parameters(), strict=True):
        assert_close(ours, theirs, 256)


def one_layer():
    layer = st.sparsify(torch.nn.Linear(2, 2), {"weight": torch.eye(2)})
    pipe = Pipeline([layer], F.mse_loss)
    return pipe, torch.optim.SGD(pipe.parameters(), 0.5, momentum=0.9)


def test_a_stored_optimizer_of_version_1_loads():
    pipe, optimizer = one_layer()
    pipe.load_optimizer(optimizer, FIXTURE)
    momenta = [optimizer.state[p]["momentum_buffer"].tolist() for p in pipe.parameters()]
    assert momenta == [[[1, 0], [0, 4]], [5, 6]] and optimizer.param_groups[0]["lr"] == 0.25
    assert assert_state_packed(optimizer) == 1


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    pipe, optimizer = one_layer()
    st.save(pipe, tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match="save_optimizer did not write it"):
        pipe.load_optimizer(optimizer, tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match="state of 'SGD', not of 'AdamW'"):
        pipe.load_optimizer(adamw(pipe.parameters()), FIXTURE)
    wider = Pipeline([torch.nn.Linear(3, 2)], F.mse_loss)
    optimizer = torch.optim.SGD(wider.parameters(), 0.5)
    with pytest.raises(ValueError, match=r"'0.weight' has shape \(2, 2\)"):
        wider.load_optimizer(optimizer, FIXTURE)
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.5


def a_given_model_is_refused_until_it_is_loaded(rank, folder):
    model, (inputs, targets) = twins(perceptron())[0], rows(8)
    pipe = st.pipeline.Pipeline(model, F.mse_loss, device="cpu")
    assert_close(pipe.predict(inputs), model(inputs))
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
    for _ in range(2):
        pipe.step(inputs, targets)
        optimizer.step()
        for use in (lambda: model(inputs), model.state_dict, lambda: st.save(model, folder / "half")):
            with pytest.raises(ValueError, match="went into a pipeline"):
                use()
        st.save(pipe, folder / "whole.safetensors")
        assert_close(st.load(model, folder / "whole.safetensors")(inputs), pipe.predict(inputs))
    pipe.close()


def test_a_model_whose_layers_went_into_a_pipeline_is_not_used_half_trained(tmp_path):
    run_ranks(a_given_model_is_refused_until_it_is_loaded, tmp_path, select_gpu=False)
