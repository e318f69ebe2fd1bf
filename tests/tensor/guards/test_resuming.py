"""Resuming from dense weights, from dense or packed optimizer state, and from a distributed checkpoint."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import sparsetensor as st
from tests import architectures
from tests.processes import run_ranks
from tests.reference import (
    adamw,
    assert_equal,
    assert_packed_like,
    assert_state_packed,
    masks_of,
    step,
    through_a_file,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


class Run:
    """Masks of one seed are nested, as magnitude pruning's are."""

    def __init__(self, density, seed=0, make_optimizer=adamw, device=architectures.DEVICE):
        torch.manual_seed(seed)
        self.model, self.make_inputs = architectures.build("tied", width=30, device=device)
        if density is not None:
            weights = [(name, p) for name, p in self.model.named_parameters() if p.dim() > 1]
            st.sparsify(self.model, {name: torch.rand(p.shape) < density for name, p in weights})
        self.optimizer = make_optimizer(self.model.parameters())

    def train(self):
        torch.manual_seed(9)
        for _ in range(2):
            step(
                self.model,
                self.optimizer,
                self.make_inputs(),
                lambda ps: torch.nn.utils.clip_grad_norm_(ps, 0.01),
            )
        return self

    def dense_weights(self):
        return {name: value.to_dense().clone() for name, value in self.model.state_dict().items()}

    def optimizer_file(self):
        return through_a_file(self.optimizer.state_dict())

    def assert_goes_on_as(self, other):
        self.train(), other.train()
        assert masks_of(self.model) == masks_of(other.model)
        for ours, theirs in zip(self.model.parameters(), other.model.parameters()):
            assert_equal(ours, theirs)
        assert_state_packed(self.optimizer)


@pytest.mark.parametrize("density", [0.1, 0.5, 1])
def test_dense_weights_get_the_runs_masks_back_from_the_optimizer(density):
    first, second = Run(0.1).train(), Run(density).train()
    second.model.load_state_dict(first.dense_weights())
    second.model.to(architectures.DEVICE)
    second.optimizer.load_state_dict(first.optimizer_file())
    second.assert_goes_on_as(first)


def test_weights_that_the_models_mask_has_cut_stop_the_resume():
    first, second = Run(0.1).train(), Run(0.5, seed=1).train()
    with pytest.warns(st.SparsityWarning, match="dropped"):
        second.model.load_state_dict(first.dense_weights())
    masks, state = masks_of(second.model), second.optimizer.state
    with pytest.raises(st.MaskError, match=r"another mask for parameter 'embed\.weight'.*sparsify\(model\)"):
        second.optimizer.load_state_dict(first.optimizer_file())
    assert masks_of(second.model) == masks and second.optimizer.state is state

    third = Run(None)
    third.model.load_state_dict(first.dense_weights())
    st.sparsify(third.model)
    third.optimizer.load_state_dict(first.optimizer_file())
    third.assert_goes_on_as(first)


def test_without_optimizer_state_regrowth_is_announced_once_or_prevented():
    first, second, third = (Run(d, make_optimizer=torch.optim.SGD) for d in (0.1, 0.5, 0.5))
    for run in (second, third):
        run.model.load_state_dict(first.dense_weights())
        run.optimizer.load_state_dict(first.optimizer_file())
    with warnings.catch_warnings(record=True, action="default") as caught:
        second.train()
    assert ["regrow" in str(warning.message) for warning in caught] == [True]
    st.sparsify(third.model)
    third.assert_goes_on_as(first)


def test_packed_state_for_a_dense_model_is_refused():
    first, second = Run(0.1).train(), Run(None)
    with pytest.raises(st.MaskError, match=r"model is dense.*regrow.*densify"):
        second.optimizer.load_state_dict(first.optimizer_file())
    assert not second.optimizer.state


def test_dense_optimizer_state_is_packed_as_it_loads():
    first, second = Run(0.1).train(), Run(0.1)
    stored = first.optimizer_file()
    stored["state"] = {i: {k: v.to_dense() for k, v in state.items()} for i, state in stored["state"].items()}
    second.model.load_state_dict(first.dense_weights())
    for _ in range(2):
        second.optimizer.load_state_dict(copy.deepcopy(stored))
        assert_state_packed(second.optimizer)
    second.assert_goes_on_as(first)


@pytest.mark.parametrize("density", [0.1, 1])
def test_the_optimizer_may_load_before_packed_weights(density):
    first, second = Run(density).train(), Run(0.5, seed=1)
    second.optimizer.load_state_dict(first.optimizer_file())
    second.model.load_state_dict(first.model.state_dict())
    second.assert_goes_on_as(first)


def resume_through_dcp(first, second, folder, save=dcp.save):
    save(
        dict(zip(("model", "optimizer"), get_state_dict(first.model, first.optimizer))), checkpoint_id=folder
    )
    weights, state = get_state_dict(second.model, second.optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(second.model, second.optimizer, model_state_dict=weights, optim_state_dict=state)


def save_in_background(state, **options):
    """The live tensors change as soon as the call returns, as they do in training."""
    saving, weight = dcp.async_save(state, **options), state["model"]["mix.weight"]
    weight.neg_()
    saving.result()
    weight.neg_()


@pytest.mark.parametrize("save", [dcp.save, save_in_background])
@pytest.mark.parametrize("trained", [False, True])
def test_a_distributed_checkpoint_brings_its_masks(tmp_path, save, trained):
    first, second = Run(0.1).train(), Run(0.5, seed=1)
    resume_through_dcp(first, second.train() if trained else second, tmp_path, save)
    if trained:
        assert_packed_like(second.model.mix.weight.grad, second.model.mix.weight)
    second.assert_goes_on_as(first)


def test_a_distributed_checkpoint_is_packed_and_fills_a_dense_model(tmp_path):
    sparse, dense = torch.nn.Linear(500, 500), torch.nn.Linear(500, 500)
    st.sparsify(sparse, st.pruning.magnitude(sparse, 0.9))
    dcp.save(sparse.state_dict(), checkpoint_id=tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 0.22 * dense.weight.nbytes
    dcp.load(dense.state_dict(), checkpoint_id=tmp_path)
    assert_equal(dense.weight, sparse.weight)


def resume_on_two_ranks(rank, folder):
    first, second = Run(0.1, device="cpu").train(), Run(0.5, seed=1, device="cpu")
    resume_through_dcp(first, second, folder)
    second.assert_goes_on_as(first)


def test_a_distributed_checkpoint_on_two_ranks(tmp_path):
    run_ranks(resume_on_two_ranks, tmp_path)


def resume_sharded_state(rank):
    """A row of the compatibility table runs this on two ranks."""

    def sharded(parameters):
        return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=0.01, eps=1e-3)

    unsharded, first = Run(0.1).train(), Run(0.1, make_optimizer=sharded).train()
    for owner in range(2):
        first.optimizer.consolidate_state_dict(to=owner)
        if owner == rank:
            stored = first.optimizer_file()

    wider = Run(0.5, make_optimizer=sharded)
    masks = masks_of(wider.model)
    wider.model.load_state_dict(first.dense_weights())
    wider.optimizer.load_state_dict(copy.deepcopy(stored))
    assert masks_of(wider.model) == masks  # A rank knows only its own share of the run's masks.
    with pytest.warns(st.SparsityWarning, match="regrow"):
        wider.train()

    resumed = [Run(0.1, make_optimizer=sharded), Run(0.5, seed=1, make_optimizer=sharded)]
    unsharded.train()
    for run, weights in zip(resumed, [first.dense_weights(), first.model.state_dict()]):
        run.model.load_state_dict(weights)
        run.optimizer.load_state_dict(copy.deepcopy(stored))
        assert masks_of(run.train().model) == masks_of(unsharded.model)
        for ours, theirs in zip(run.model.parameters(), unsharded.model.parameters()):
            assert_equal(ours, theirs)
        assert_state_packed(run.optimizer.optim)
