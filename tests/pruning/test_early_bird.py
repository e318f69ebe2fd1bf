"""`EarlyBird`: when it gives a mask, which mask, and its stored history."""

import copy

import pytest
import torch
from torch import nn

import sparsetensor as st
from sparsetensor.pruning import EarlyBird
from tests.processes import ROOT
from tests.reference import adamw, assert_close, masks_of, step, through_a_file

FIXTURE = ROOT / "tests" / "fixtures" / "early_bird_v1.pt"


def drift(layer, number):
    """Move the weights by half as much at each step, as a run does that settles."""
    layer.weight.data += (
        torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(number)) * 0.5**number
    )


def test_the_mask_comes_once_it_is_close_to_each_of_the_last_four_also_after_a_resume():
    layer, masks = nn.Linear(50, 41), []
    bird = EarlyBird(layer, 0.8)
    for number in range(30):
        drift(layer, number)
        masks.append(st.pruning.magnitude(layer, 0.8)["weight"])
        expected = [int((masks[-1] & ~old).sum()) / 410 for old in masks[-5:-1]]
        ticket = bird.step()
        assert bird.distances[-1] == expected and len(bird.distances) == number + 1
        assert (ticket is not None) == (number >= 4 and max(expected) < 0.1)
        if ticket:
            break
        stored, bird = through_a_file(bird.state_dict()), EarlyBird(layer, 0.8)
        bird.load_state_dict(stored)
    assert 4 < number < 29 and torch.equal(ticket["weight"], masks[-1])
    assert bird.state_dict()["history"]["masks"]["weight"].nbytes == 257 * 4


def test_averaged_scores_settle_while_the_weights_jitter_also_after_a_resume():
    layer = nn.Linear(50, 40)
    centre, average = layer.weight.detach().clone(), None
    plain, bird = EarlyBird(layer, 0.8), EarlyBird(layer, 0.8, average=0.8)
    for _ in range(40):
        layer.weight.data = centre + 0.01 * torch.randn_like(centre)
        size = layer.weight.detach().abs()
        average = size if average is None else 0.8 * average + 0.2 * size
        assert plain.step() is None
        if ticket := bird.step():
            break
        stored, bird = through_a_file(bird.state_dict()), EarlyBird(layer, 0.8, average=0.8)
        bird.load_state_dict(stored)
    assert torch.equal(ticket["weight"], average > average.flatten().kthvalue(1600).values)
    with pytest.raises(ValueError, match="its average is 0"):
        plain.load_state_dict(stored)
    with pytest.raises(ValueError, match="averages are damaged"):
        bird.load_state_dict(
            stored | {"history": stored["history"] | {"averages": {"weight": torch.ones(3)}}}
        )
    with pytest.raises(ValueError, match="must be below 1"):
        EarlyBird(layer, 0.8, average=1)


def test_a_stored_history_of_version_2_brings_its_averages():
    layer = nn.Linear(2, 2)
    layer.weight.data = 1 - torch.eye(2)
    bird = EarlyBird(layer, 0.5, window=1, average=0.8)
    bird.load_state_dict(torch.load(FIXTURE.with_name("early_bird_v2.pt")))
    assert bird.step()["weight"].tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(("distance", "accepted"), [("all", True), ("kept", False)])
def test_only_the_original_distance_accepts_unrelated_masks_at_95_percent(distance, accepted):
    layer = nn.Linear(100, 100)
    bird = EarlyBird(layer, 0.95, distance=distance)
    for _ in range(5):
        layer.reset_parameters()
        ticket = bird.step()
    assert (ticket is not None) == accepted


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Residual()

    def forward(self, x):
        return self.block(x) if x.sum() != 0 else x


class Residual(nn.Module):
    """The stem feeds a norm and the shortcut, so its filters must stay."""

    def __init__(self):
        super().__init__()
        self.stem, self.first = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.conv, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        x = self.stem(x)
        return x + self.second(self.conv(self.first(x).relu()))


def test_batchnorm_scales_prune_whole_channels():
    model = Untraceable().double()
    norms = model.block.first, model.block.second
    for norm in norms:
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    bird = EarlyBird(model, 0.5, score="batchnorm", window=1)
    assert bird.step() is None
    mask, slimmed = bird.step(), copy.deepcopy(model)
    threshold = torch.cat([norm.weight for norm in norms]).abs().median()
    for norm in (slimmed.block.first, slimmed.block.second):
        keep = norm.weight.abs() > threshold
        norm.weight.data *= keep
        norm.bias.data *= keep
    assert torch.equal(mask["block.conv.weight"].flatten(1).all(1), keep) and "block.stem.weight" not in mask
    x = torch.randn(3, 2, 5, 5, dtype=torch.float64)
    assert_close(st.sparsify(model, mask)(x), slimmed(x))
    model(x).square().sum().backward()
    assert model.block.second.weight.grad.nnz == keep.sum()


def test_a_stored_history_of_version_1_loads_into_its_own_model_only():
    layer = nn.Linear(2, 2)
    layer.weight.data = torch.eye(2)
    bird = EarlyBird(layer, 0.5, window=2)
    bird.load_state_dict(torch.load(FIXTURE))
    assert bird.step() is None and bird.distances == [[], [1.0], [1.0, 0.0]]
    with pytest.raises(ValueError, match="these layers, score and sparsity"):
        EarlyBird(layer, 0.75).load_state_dict(torch.load(FIXTURE))


@pytest.mark.parametrize(
    "options", [{"window": 0}, {"tolerance": 10}, {"score": "batchnorm"}, {"score": "l1"}, {"distance": 0.1}]
)
def test_a_wrong_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EarlyBird(nn.Linear(2, 2), 0.5, **options)


@pytest.mark.parametrize("score", ["magnitude", "batchnorm"])
def test_as_a_pruner_it_applies_the_ticket_that_watching_finds(score):
    model = Residual().double()
    watched, inputs = copy.deepcopy(model), torch.randn(9, 3, 2, 5, 5, dtype=torch.float64)
    options = {"score": score, "window": 2, "tolerance": 0.9, "budget": "uniform"}
    pruner, bird = EarlyBird(model, 0.5, every=2, start=3, **options), EarlyBird(watched, 0.5, **options)
    ours, theirs = adamw(model.parameters()), adamw(watched.parameters())
    for number, batch in enumerate(inputs, start=1):
        step(model, ours, batch), step(watched, theirs, batch)
        assert pruner.step(ours) == (number == 7)
        if number in (3, 5, 7) and (ticket := bird.step()):
            st.sparsify(watched, ticket, optimizer=theirs)
    assert masks_of(model) == masks_of(watched) and pruner.distances == bird.distances
    assert pruner.metrics()["sparsity"] == 0.5 and "history" not in pruner.state_dict()
    for one, other in zip(model.parameters(), watched.parameters()):
        torch.testing.assert_close(one.to_dense(), other.to_dense())
    with pytest.raises(TypeError, match="only watches"):
        bird.step(theirs)


def test_a_sparser_checkpoint_is_not_mistaken_for_a_ticket():
    layer = nn.Linear(20, 20)
    bird = EarlyBird(layer, 0.9, every=1, window=1, tolerance=0.5)
    st.sparsify(layer, st.pruning.magnitude(layer, 0.5))
    bird.load_state_dict(bird.state_dict())
    assert [bird.step(adamw(layer.parameters())) for _ in range(2)] == [
        False,
        True,
    ] and layer.weight.nnz == 40
