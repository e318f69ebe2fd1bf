"""`save` and `load`."""

import copy
import os
import signal
import stat
import subprocess
import sys
import textwrap

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as s
from torch import nn
from torch.nn.utils import prune
from torch.profiler import profile

import sparsetensor as st
from examples.byte_gpt import GPT
from tests import architectures
from tests.processes import ROOT
from tests.reference import (
    DEVICE,
    DTYPES,
    assert_equal,
    assert_same_state,
    masks_of,
    random_mask,
    train_both,
    twins,
)
from tests.tensor.rules.test_op_chains import densities, seeds, shapes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


TARGETS = {
    "dense": lambda model: model,
    "sparse": lambda model: st.sparsify(model, random_mask(model, 0.7)),
    "meta": lambda model: model,
}


@pytest.mark.equivalence
@pytest.mark.parametrize("name", architectures.NAMES)
@pytest.mark.parametrize("target", TARGETS)
def test_any_model_is_filled_and_trains_on(name, target, path):
    model, make_inputs = architectures.build(name)
    model, reference = twins(model)
    st.save(model, path)
    with torch.device("meta" if target == "meta" else DEVICE):
        other = architectures.build(name, device=torch.get_default_device())[0]
    other = TARGETS[target](other)
    identities = [id(p) for _, p in other.named_parameters(remove_duplicate=False)]
    assert st.load(other, path, device=DEVICE) is other
    assert [id(p) for _, p in other.named_parameters(remove_duplicate=False)] == identities
    assert_same_state(other, model)
    train_both(other, reference, make_inputs, steps=2)


@given(shapes, densities | s.just(0.02), s.sampled_from(DTYPES), seeds)
def test_every_bit_comes_back(path, shape, density, dtype, seed):
    torch.manual_seed(seed)
    values = torch.tensor([0.0, -0.0, torch.nan, torch.inf, 1.5, -3e-5])[torch.randint(6, shape)].to(dtype)
    weight = st.SparseTensor.from_dense(values, torch.rand(shape) < density)
    model, other = nn.ParameterDict({"w": weight}), nn.ParameterDict({"w": torch.ones_like(values)})
    st.save(model, path)
    st.load(other, path)
    assert masks_of(other) == masks_of(model)
    assert torch.equal(other.w.values().view(torch.uint8), model.w.values().view(torch.uint8))


def convnet():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))


def test_the_model_keeps_its_dtype_and_memory_format_and_gets_buffers(path):
    model, _ = twins(convnet().to(memory_format=torch.channels_last))
    model(torch.randn(2, 3, 5, 5))
    st.save(model, path)
    with torch.device("meta"):
        empty = convnet()
    assert_same_state(st.load(empty, path), model)
    assert empty[0].weight.is_contiguous()
    other = st.load(convnet().to(torch.float64, memory_format=torch.channels_last), path)
    assert other[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert_same_state(other, model.double())


def test_wrappers_on_either_side_do_not_matter(path):
    model, _ = twins(convnet())
    st.save(nn.DataParallel(copy.deepcopy(model)), path)
    assert_same_state(st.load(convnet(), path), model)
    st.load(torch.compile(other := convnet()), path)
    assert_same_state(other, model)


def test_a_dense_entry_rewinds_a_packed_parameter_under_its_mask(path):
    st.save(start := nn.Linear(8, 8), path)
    model, _ = twins(nn.Linear(8, 8))
    keep = model.weight.mask()
    with pytest.warns(st.SparsityWarning, match="rewinding"):
        st.load(model, path)
    assert_equal(model.weight, start.weight * keep)


def test_ties_are_stored_once_and_follow_the_model(path):
    model, _ = twins(architectures.build("tied")[0])
    st.save(model, path)
    assert not [name for name in safetensors.torch.load_file(path) if name.startswith("head")]
    untied = architectures.build("tied")[0]
    untied.head.weight = nn.Parameter(untied.head.weight.detach().clone())
    st.load(untied, path).head.weight.data.mul_(2)
    assert_equal(untied.head.weight, untied.embed.weight * 2)
    st.save(untied, path)
    with pytest.raises(ValueError, match="tied in the model, but the file has different values"):
        st.load(model, path)


@pytest.mark.parametrize(("density", "mask"), [(0.04, "weight:bitmask"), (0.03, "weight:indices")])
def test_the_smaller_form_of_the_mask_is_stored(density, mask, path):
    layer = nn.Linear(100, 100, bias=False)
    st.save(st.sparsify(layer, st.pruning.magnitude(layer, 1 - density)), path)
    assert set(safetensors.torch.load_file(path)) == {"weight", mask}
    with pytest.raises(RuntimeError, match="size mismatch"):  # Never freshly initialised weights.
        safetensors.torch.load_model(nn.Linear(100, 100, bias=False), path, strict=False)


def test_gpt_29m_takes_at_most_14_percent_and_loads_without_a_dense_weight(path, tmp_path):
    model = GPT()
    safetensors.torch.save_model(model, tmp_path / "dense")
    st.save(st.sparsify(model, random_mask(model, 0.1)), path)
    assert path.stat().st_size <= 0.14 * (tmp_path / "dense").stat().st_size
    with torch.device("meta"):
        empty = GPT()
    with profile(profile_memory=True) as allocations:
        st.load(empty, path)
    assert 0 < max(event.self_cpu_memory_usage for event in allocations.events()) < 3072 * 768 * 4 / 2
    assert_same_state(empty, model)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 3)), "the model lacks '1.weight'.*strict=False"),
        (lambda: convnet().append(nn.Linear(2, 2)), "the file lacks '2.weight', '2.bias'"),
        (
            lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(4)),
            r"'1.weight' has shape \(4,\), but \(8,\)",
        ),
    ],
)
def test_a_model_that_does_not_fit_is_left_as_it_was(build, message, path):
    st.save(twins(convnet())[0], path)
    model = build()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        st.load(model, path)
    assert_same_state(model, before)


def test_without_strict_what_fits_is_loaded_but_something_must(path):
    model, _ = twins(convnet())
    st.save(model, path)
    assert_same_state(
        st.load(nn.Sequential(nn.Conv2d(3, 8, 3), nn.PReLU(8)), path, strict=False)[0], model[0]
    )
    with pytest.raises(ValueError, match="does not fit"):
        st.load(nn.Linear(2, 2), path, strict=False)


def test_models_that_cannot_be_saved_or_filled(path):
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {"step": 3}

    for model, error, message in [
        (nn.Linear(2, 2, device="meta"), ValueError, "'weight' is on the meta device"),
        (nn.LazyLinear(2), ValueError, "'weight' is lazy"),
        (Extra(2, 2), TypeError, "'_extra_state' in the model's state is a dict.*torch.save"),
        (nn.Linear(2, 2, dtype=torch.complex128), ValueError, "cannot hold 'weight'"),
        (prune.identity(nn.Linear(2, 2), "weight"), ValueError, r"still masking 'weight'.*sparsify"),
        ({}, TypeError, "nn.Module"),
    ]:
        with pytest.raises(error, match=message):
            st.save(model, path)
    assert not list(path.parent.iterdir())
    st.save(twins(nn.Linear(4, 4))[0], path)
    with pytest.raises(ValueError, match="lazy"):
        st.load(nn.LazyLinear(4), path)
    empty = nn.Linear(4, 4, device="meta")
    empty.register_buffer("rotary", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(ValueError, match=r"'rotary'.*init_empty_weights"):
        st.load(empty, path)
    held = nn.Linear(4, 4)
    view = held.weight.t()
    with pytest.raises(RuntimeError, match="still held"):
        st.load(held, path)
    assert view._base is held.weight and empty.weight.is_meta


def test_a_save_goes_through_a_link_and_keeps_permissions(path, tmp_path):
    path.touch(0o600)
    (link := tmp_path / "latest.safetensors").symlink_to(path)
    st.save(layer := nn.Linear(2, 2), link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert_same_state(st.load(nn.Linear(2, 2), path), layer)
    with pytest.raises(IsADirectoryError, match="name a file"):
        st.save(layer, tmp_path)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        st.save(layer, tmp_path / "absent" / "model.safetensors")


@pytest.mark.parametrize("killed", [True, False])
def test_a_save_that_is_killed_or_fails_midway_leaves_the_old_file(killed, path):
    """The kernel stops the process, or its write, when the file reaches 1 MB of 4."""
    st.save(twins(nn.Linear(4, 4))[0], path)
    old = path.read_bytes()
    source = f"""
        import resource, signal, sys, torch, sparsetensor as st
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        st.save(torch.nn.Linear(1000, 1000), sys.argv[1])
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), path], cwd=ROOT, capture_output=True
    )
    assert done.returncode == (-signal.SIGXFSZ if killed else 1), done.stderr
    assert path.read_bytes() == old
    drafts = [os.path.getsize(draft) for draft in path.parent.iterdir() if draft != path]
    assert drafts == ([10**6] if killed else [])
