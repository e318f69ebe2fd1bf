"""`load_state_dict` brings a checkpoint's mask, however the module got its parameter. No other copy does."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import sparsetensor as st
from sparsetensor.compat.torch_private import remove_load_hooks
from sparsetensor.tensor.checkpoint_loads import after_load, before_load
from tests.reference import assert_close, assert_same_state, masks_of, through_a_file

WIDE, NARROW = torch.ones(4, 4).triu(), torch.eye(4)


def packed(mask):
    return st.sparsify(nn.Linear(4, 4), {"weight": mask})


def by_hand(mask):
    layer = nn.Linear(4, 4)
    layer.weight = nn.Parameter(st.SparseTensor.from_dense(layer.weight.detach(), mask))
    return layer


def by_assigning(mask):
    layer = nn.Linear(4, 4)
    layer.load_state_dict(packed(mask).state_dict(), assign=True)
    return layer


def by_safe_load(mask):
    with torch.serialization.safe_globals([nn.Linear]):
        return through_a_file(packed(mask), weights_only=True)


def parametrized(mask):
    return parametrize.register_parametrization(packed(mask), "weight", nn.Identity())


def with_two_names(mask):
    layer = packed(mask)
    layer.again = layer.weight
    return layer


WAYS = {
    "sparsify": packed,
    "by hand": by_hand,
    "assign": by_assigning,
    "deepcopy": lambda mask: copy.deepcopy(packed(mask)),
    "pickle": lambda mask: pickle.loads(pickle.dumps(packed(mask))),
    "weights_only": by_safe_load,
    "cast": lambda mask: packed(mask).double(),
    "frozen": lambda mask: packed(mask).requires_grad_(False),
    "parametrized": parametrized,
    "two names": with_two_names,
    "nested": lambda mask: nn.Sequential(nn.Sequential(packed(mask))),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("ours", "theirs"), [(WIDE, NARROW), (NARROW, WIDE)])
def test_a_load_brings_its_mask(way, ours, theirs):
    model, other = WAYS[way](ours), WAYS[way](theirs)
    model.load_state_dict(other.state_dict())
    assert_same_state(model, other)


def test_an_entry_that_a_later_hook_replaces_is_still_a_load():
    model, other = packed(WIDE), packed(NARROW)
    model.register_load_state_dict_pre_hook(
        lambda _, state, *rest: state.update(weight=state.pop("old").clone())
    )
    model.load_state_dict({"old": other.weight, "bias": other.bias})
    assert_same_state(model, other)


@pytest.mark.parametrize("before", ["nothing", "a load", "a load without it", "a load that raised"])
def test_any_other_copy_keeps_the_mask(before):
    model, other = packed(WIDE), packed(NARROW)
    if before == "a load that raised":
        model.register_load_state_dict_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.load_state_dict(other.state_dict())
    elif before != "nothing":
        model.load_state_dict(model.state_dict() if before == "a load" else {}, strict=False)
    with torch.no_grad():
        model.weight.copy_(other.weight)
    assert torch.equal(model.weight.mask(), WIDE.bool()) and torch.equal(model.weight, other.weight)


def test_no_checkpoint_is_kept_alive():
    model, bias = packed(WIDE), torch.ones(4)
    reference = weakref.ref(bias)
    model.load_state_dict({"bias": bias}, strict=False)
    del bias
    assert reference() is None


def test_hooks_do_not_pile_up_and_densify_leaves_none():
    model = packed(WIDE)
    size = len(pickle.dumps(model))
    assert len(pickle.dumps(st.sparsify(model, {"weight": WIDE}))) == size
    assert b"sparsetensor" not in pickle.dumps(st.densify(model))


def test_a_model_that_was_pickled_without_hooks_warns_of_a_loss_and_can_be_given_them():
    model, other = packed(NARROW), packed(WIDE)
    remove_load_hooks(model, before_load, after_load)
    model = pickle.loads(pickle.dumps(model))
    with pytest.warns(st.SparsityWarning, match="they were dropped"):
        copy.copy(model).load_state_dict(other.state_dict())
    st.sparsify(model).load_state_dict(wide := packed(WIDE).state_dict())
    assert masks_of(model) == {"weight": wide["weight"].mask().tolist()}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("script", [torch.jit.script, lambda layer: torch.jit.trace(layer, torch.ones(4))])
def test_a_torchscript_module_says_that_it_kept_its_mask_and_can_be_given_the_hooks(script):
    with torch.no_grad():
        narrow, wide, model = script(packed(NARROW)), script(packed(WIDE)), script(packed(WIDE))
    with pytest.warns(st.SparsityWarning, match="dropped"):
        narrow.load_state_dict(packed(WIDE).state_dict())
    wide.load_state_dict(packed(NARROW).state_dict())
    with pytest.warns(st.SparsityWarning, match=r"regrow.*sparsify\(model\)"):
        wide(torch.ones(4)).sum().backward()
    other = packed(NARROW)
    st.sparsify(model).load_state_dict(other.state_dict())
    assert_same_state(model, other)
    assert_close(model(torch.ones(4)), other(torch.ones(4)))
