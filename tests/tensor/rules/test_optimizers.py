"""Every dense optimizer in `torch.optim`, in every form that it has."""

import copy
import inspect
import math
from functools import partial

import pytest
import torch
from torch import nn, optim

import sparsetensor as st
from tests import architectures
from tests.reference import (
    DEVICE,
    assert_close,
    assert_matches,
    assert_packed_like,
    step,
    through_a_file,
    train_both,
    twins,
)

OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if inspect.isclass(kind) and issubclass(kind, optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
}
OPTIONS = {
    "SGD": [{"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, {"momentum": 0.5, "dampening": 0.1}],
    "Adam": [{"amsgrad": True, "weight_decay": 0.1}, {"maximize": True}, {"eps": 0}],
    "AdamW": [{"amsgrad": True}, {"lr": torch.tensor(0.01)}],
    "RMSprop": [{"centered": True, "momentum": 0.9}],
    "Adagrad": [{"initial_accumulator_value": 0.5, "lr_decay": 0.1}],
    "NAdam": [{"weight_decay": 0.1, "decoupled_weight_decay": True}],
    "ASGD": [{"t0": 1}],
}
CLIPS = {
    "norm": partial(nn.utils.clip_grad_norm_, max_norm=0.05),
    "inf": partial(nn.utils.clip_grad_norm_, max_norm=0.01, norm_type=math.inf, foreach=False),
    "value": partial(nn.utils.clip_grad_value_, clip_value=0.01),
}


def forms(name):
    accepted = inspect.signature(OPTIMIZERS[name]).parameters
    yield {"foreach": False} if "foreach" in accepted else {}
    yield from ({form: True} for form in ("foreach", "fused") if form in accepted and form_works(name, form))


def form_works(name, form):
    """Some optimizers take `fused` only to say that they have no such form."""
    parameter = nn.Parameter(torch.ones(2, 2, device=DEVICE))
    parameter.grad = torch.ones_like(parameter)
    try:
        OPTIMIZERS[name]([parameter], **{form: True}).step()
    except (RuntimeError, NotImplementedError):
        return False
    return True


def cases(names):
    return [
        pytest.param(name, options | form, id=f"{name}-{options | form}")
        for name in names
        for options in [{}, *OPTIONS.get(name, [])]
        for form in forms(name)
        if not (form.get("foreach") and "lr" in options)
    ]


def maker(name, options):
    matrices_only = name == "Muon"
    return lambda ps: OPTIMIZERS[name]([p for p in ps if p.dim() == 2 or not matrices_only], **options)


@pytest.mark.equivalence
@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize(("name", "options"), cases(sorted(OPTIMIZERS.keys() - {"LBFGS"})))
def test_matches_with_clipping(name, options, clip):
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    ours, theirs = train_both(model, reference, make_inputs, maker(name, options), 7, CLIPS[clip])
    for parameter, twin in zip(model.parameters(), reference.model.parameters()):
        for key, value in ours.state[parameter].items():
            if isinstance(value, torch.Tensor):
                assert_close(value, theirs.state[twin][key], ulps=256)
                if isinstance(parameter, st.SparseTensor) and value.shape == parameter.shape:
                    assert_packed_like(value, parameter)


@pytest.mark.equivalence
@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_matches(line_search):
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    inputs = make_inputs()
    make = partial(optim.LBFGS, lr=0.5, max_iter=4, line_search_fn=line_search)
    for m, optimizer in ((model, make(model.parameters())), (reference.model, reference.optimizer(make))):

        def closure(m=m):
            m.zero_grad()
            loss = (m(inputs) - 0.5).square().mean()
            loss.backward()
            CLIPS["norm"](m.parameters(), max_norm=0.5)
            return loss

        optimizer.step(closure)
    assert_matches(model, reference, ulps=4096)


@pytest.mark.parametrize(("name", "options"), cases(["SGD", "Adam", "AdamW"]))
def test_clipping_and_steps_run_no_dense_op(name, options, dense_copies):
    model, make_inputs = architectures.build("conv")
    model, _ = twins(model)
    optimizer = maker(name, options)(model.parameters())
    for _ in range(3):
        model(make_inputs()).sum().backward()
        assert dense_copies
        dense_copies.clear()
        for clip in CLIPS.values():
            clip(model.parameters())
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        assert not dense_copies


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_the_clip_norm_is_plain_and_equal(order, foreach):
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    inputs, norms = make_inputs(), []
    for m in (model, reference.model):
        m(inputs).sum().backward()
        norms.append(nn.utils.clip_grad_norm_(m.parameters(), 0.1, order, foreach=foreach))
    assert type(norms[0]) is torch.Tensor
    assert_close(*norms)


@pytest.mark.equivalence
@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_an_overflow(fused):
    model, make_inputs = architectures.build("linear", dtype=torch.float32)
    model, reference = twins(model)
    make = partial(optim.Adam, eps=1e-3, fused=fused)
    runs = [(model, make(model.parameters())), (reference.model, reference.optimizer(make))]
    scalers = [torch.amp.GradScaler(DEVICE.type, init_scale=4.0) for _ in runs]
    for factor in (1, math.inf, 1):
        inputs = make_inputs()
        for (m, optimizer), scaler in zip(runs, scalers):
            optimizer.zero_grad()
            scaler.scale(m(inputs).sum() * factor).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(m.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert [scaler.get_scale() for scaler in scalers] == [2.0, 2.0]
    assert_matches(model, reference)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_a_step_invalidates_graphs_that_saved_the_weight(options):
    model, make_inputs = architectures.build("linear")
    model, _ = twins(model)
    optimizer = optim.Adam(model.parameters(), **options)
    step(model, optimizer, make_inputs())
    stale = model(make_inputs()).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_resumed_run_equals_an_unbroken_one_and_stays_packed(dense_copies):
    model, make_inputs = architectures.build("tied")
    model, _ = twins(model)
    resumed = copy.deepcopy(model)
    optimizer, resumed_optimizer = optim.AdamW(model.parameters()), optim.AdamW(resumed.parameters())
    step(model, optimizer, make_inputs())
    for owner, heir in zip((model, optimizer), (resumed, resumed_optimizer)):
        heir.load_state_dict(through_a_file(owner.state_dict()))
    inputs = make_inputs()
    step(model, optimizer, inputs)
    step(resumed, resumed_optimizer, inputs, clip=lambda _: dense_copies.clear())
    assert not dense_copies
    assert all(torch.equal(p, q) for p, q in zip(model.parameters(), resumed.parameters()))


@pytest.mark.equivalence
@pytest.mark.parametrize("foreach", [False, True])
def test_an_averaged_model_matches_and_stays_packed(foreach):
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    options = {"multi_avg_fn": optim.swa_utils.get_ema_multi_avg_fn(0.9)} if foreach else {}
    ours, theirs = (
        optim.swa_utils.AveragedModel(m, **options).requires_grad_(False) for m in (model, reference.model)
    )
    for _ in range(3):
        train_both(model, reference, make_inputs, steps=1)
        ours.update_parameters(model)
        theirs.update_parameters(reference.model)
    assert_packed_like(ours.module[0].weight, model[0].weight)
    assert_close(ours.module[0].weight, theirs.module[0].weight)
