"""Masks that the user passes, from memory and from files."""

import copy
import pickle
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as s
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

import sparsetensor as st
from tests import architectures
from tests.damage import damages
from tests.reference import masks_of, train_both, twins


class Net(nn.Module):
    """A small model with buffers that are called masks and prune nothing."""

    def __init__(self):
        super().__init__()
        self.fc, self.attn = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.attn.register_buffer("mask", torch.ones(4, 4).tril())
        self.attn.register_buffer("causal_mask", torch.ones(4, 4).tril())
        self.norm = nn.BatchNorm1d(4)


KEEP = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 1]]).bool()


def pruned():
    model = Net()
    prune.custom_from_mask(model.fc, "weight", KEEP)
    return model


def assert_takes(mask, model=None, name="fc.weight"):
    """Assert that `mask` makes `sparsify` pack the named weight, and no other, under KEEP."""
    model = Net() if model is None else model
    expected = model.get_parameter(name).detach() * KEEP
    assert masks_of(st.sparsify(model, mask)) == {name: KEEP.tolist()}
    assert torch.equal(model.get_parameter(name), expected)


FORMS = {
    "by module": lambda: {"fc": KEEP},
    "numpy": lambda: {"fc.weight": KEEP.numpy(), "fc.bias": None},
    "numpy floats, column-major": lambda: {"fc": np.asfortranarray(KEEP.numpy().astype(np.float32))},
    "numpy integers": lambda: {"fc": KEEP.numpy().astype(np.int64)},
    "nested": lambda: {"fc": {"weight": KEEP.float(), "bias": None}, "attn": {"weight": None, "bias": None}},
    "prune's state dict": lambda: pruned().state_dict(),
    "prune's buffers": lambda: dict(pruned().named_buffers()),
    "a parametrization's": lambda: {"fc.parametrizations.weight.0.mask": KEEP},
    "a packed state dict": lambda: st.sparsify(Net(), {"fc": KEEP}).state_dict(),
    "packed ones": lambda: {"fc": st.SparseTensor.from_dense(torch.ones(4, 4), KEEP)},
    "a sparsifier's": lambda: {"state": defaultdict(dict, {"fc.weight": {"mask": KEEP}}), "groups": []},
    "torch.sparse": lambda: {"fc": KEEP.float().to_sparse()},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_from_memory_and_from_a_torch_file(form, tmp_path):
    assert_takes(FORMS[form]())
    torch.save(FORMS[form](), tmp_path / "mask.pt")
    assert_takes(tmp_path / "mask.pt")


def save_npz(mask, path):
    with open(path, "wb") as file:
        np.savez_compressed(file, **{key: value.numpy() for key, value in mask.items()})


WRITERS = {
    "mask.pth": torch.save,
    "MASK.PT": lambda mask, path: torch.save(mask, path, _use_new_zipfile_serialization=False),
    "last.ckpt": lambda mask, path: torch.save({"epoch": 3, "state_dict": mask}, path),
    "run.pt": lambda mask, path: torch.save({"model": mask, "optimizer": {"state": {0: {}}}}, path),
    "mask.Npz": save_npz,
    "größe 1.SafeTensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("contents", [lambda: {"fc.weight": KEEP}, lambda: dict(pruned().state_dict())])
def test_each_kind_of_file(name, contents, tmp_path):
    WRITERS[name](contents(), tmp_path / name)
    assert_takes(str(tmp_path / name))


@pytest.mark.parametrize(("name", "given"), [("a.pt", "a.pt"), ("model.packed.safetensors", "")])
def test_a_packed_checkpoint_gives_its_masks_under_any_name(name, given, tmp_path):
    st.save(st.sparsify(Net(), {"fc": KEEP}), tmp_path / name)
    assert_takes(tmp_path / given)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_file_runs_no_code(tmp_path):
    payload = Payload(tmp_path / "ran")
    torch.save({"fc": payload}, tmp_path / "a.pt")
    torch.save({"fc": np.array([payload])}, tmp_path / "b.pt")
    torch.save({"fc": np.array([1, None])}, tmp_path / "c.pt")
    np.savez(tmp_path / "d.npz", fc=np.array([payload]))
    (tmp_path / "e.pt").write_bytes(pickle.dumps({"fc": payload}))
    for path in sorted(tmp_path.iterdir()):
        with pytest.raises(st.MaskError, match=f"cannot read .*{path.name}"):
            st.sparsify(Net(), path)
    assert not (tmp_path / "ran").exists()


def test_files_that_hold_no_masks(tmp_path):
    torch.save([KEEP], tmp_path / "list.pt")
    torch.save(Net().state_dict(), tmp_path / "weights.pt")
    (tmp_path / "folder.pt").mkdir()
    for name, message in [
        ("list.pt", "holds a list"),
        ("weights.pt", "only 0 .prune. and 1"),
        ("folder.pt", "the folder has no"),
        ("mask.json", "ends in .pt"),
    ]:
        with pytest.raises(st.MaskError, match=message):
            st.sparsify(Net(), tmp_path / name)
    with pytest.raises(FileNotFoundError, match="no such file"):
        st.sparsify(Net(), tmp_path / "absent.npz")


@given(s.sampled_from(sorted(WRITERS)), damages)
def test_a_damaged_file_gives_masks_or_a_mask_error(tmp_path, name, damage):
    path, model = tmp_path / name, Net()
    WRITERS[name]({"fc.weight": KEEP.float()}, path)
    path.write_bytes(damage(path.read_bytes()))
    before = copy.deepcopy(model)
    try:
        st.sparsify(model, path)
    except (st.MaskError, st.SparsityWarning):
        assert not masks_of(model) and torch.equal(model.fc.weight, before.fc.weight)


@pytest.mark.parametrize(
    "key",
    [
        "module.fc.weight",
        "module._orig_mod.fc",
        "_orig_mod.module.fc._checkpoint_wrapped_module.weight",
        "module.base_model.model.fc.base_layer.weight",
        "_fsdp_wrapped_module.fc.weight_mask",
    ],
)
def test_wrapper_names_in_a_key(key):
    assert_takes({key: KEEP})


def test_wrapper_names_in_the_model():
    model = Net()
    model.fc = checkpoint_wrapper(model.fc)
    name = "_orig_mod.fc._checkpoint_wrapped_module.weight"
    assert_takes({"module.fc.weight": KEEP}, torch.compile(model), name)


def test_an_exact_name_wins_and_an_ambiguous_one_raises():
    def build():
        return nn.ModuleDict({"fc": nn.Linear(4, 4), "module": nn.ModuleDict({"fc": nn.Linear(4, 4)})})

    assert_takes({"module.fc": KEEP}, build(), "module.fc.weight")
    assert_takes({"fc.weight": KEEP}, build(), "fc.weight")
    with pytest.raises(st.MaskError, match=r"could mean 'fc\.weight' or 'module\.fc\.weight'"):
        st.sparsify(build(), {"_orig_mod.fc.weight": KEEP})


def test_an_attention_buffer_is_no_pruning_mask():
    model = Net()
    with pytest.raises(st.MaskError, match=r"'attn\.mask' is a buffer"):
        st.sparsify(model, dict(model.named_buffers()))


@pytest.mark.parametrize("already_packed", [False, True])
def test_an_inverted_mask_on_a_zeroed_model_suggests_its_inverse(already_packed):
    model = Net()
    model.fc.weight.data *= KEEP
    model = st.sparsify(model) if already_packed else model
    before = model.fc.weight.to_dense().clone()
    with pytest.raises(st.MaskError, match=r"'fc\.weight' keeps only zeros.*~mask"):
        st.sparsify(model, {"attn": KEEP, "fc": ~KEEP})
    assert torch.equal(model.fc.weight, before) and type(model.attn.weight) is nn.Parameter


def test_an_all_zero_matrix_takes_any_mask():
    model = Net()
    nn.init.zeros_(model.fc.weight)
    assert_takes({"fc": KEEP}, model)


@pytest.mark.equivalence
@pytest.mark.parametrize("name", ["embed.weight", "head.weight"])
def test_a_tied_weight_takes_its_mask_under_either_name(name):
    model, make_inputs = architectures.build("tied")
    train_both(*twins(model, {name: torch.rand(11, 6) < 0.5}), make_inputs)


@pytest.mark.parametrize(
    "form", [torch.Tensor.int, torch.Tensor.half, torch.Tensor.numpy, torch.Tensor.tolist]
)
def test_masks_of_zeros_and_ones(form):
    mask = torch.rand(3, 4) < 0.5
    assert torch.equal(st.sparsify(nn.Linear(4, 3), {"weight": form(mask)}).weight.mask(), mask)


def test_a_later_change_to_the_mask_tensor_has_no_effect():
    mask = np.eye(3, dtype=bool)[::-1]
    layer = st.sparsify(nn.Linear(3, 3), {"weight": mask})
    mask[:] = True
    assert layer.weight.indices().tolist() == [2, 4, 6]


ONES = torch.ones(11, 6)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"embed.wieght": ONES}, "no parameter 'embed.wieght': did you mean 'embed.weight'"),
        ({3: ONES}, "keys must be parameter names"),
        ({"embed.weight": ONES.T}, r"'embed.weight' has shape \(6, 11\), not \(11, 6\): transpose"),
        ({"embed.weight": ONES[:1]}, r"shape \(1, 6\)"),
        ({"embed.weight": ONES * 0.5}, r"'embed.weight' holds 0.5"),
        ({"embed.weight": ONES * torch.nan}, "holds nan"),
        ({"embed.weight": -ONES.long()}, "holds -1"),
        ({"embed": ONES, "embed.weight": ONES.tril()}, "'embed' and 'embed.weight' are one tied"),
        ({"embed": {"weight": ONES}, "embed.weight": ONES.tril()}, "two entries for 'embed.weight'"),
        ({"embed": {"wait": ONES}}, "no parameter 'embed.wait': did you mean 'embed.weight'"),
        ({"module.embed.wieght": ONES}, "did you mean 'embed.weight'"),
        ({"embed.weight": "all"}, "is a str"),
        ({"embed.weight": ONES.to("meta")}, "meta device"),
        ({"embed.weight": ONES, "head.weight": ONES.tril()}, "'embed.weight' and 'head.weight' are one tied"),
    ],
)
def test_a_wrong_mask_raises_before_anything_changes(bad, message):
    model, _ = architectures.build("tied")
    before = [p.clone() for p in model.parameters()]
    with pytest.raises(st.MaskError, match=message):
        st.sparsify(model, {"mix.weight": torch.eye(6), **bad})
    assert all(type(p) is nn.Parameter and torch.equal(p, q) for p, q in zip(model.parameters(), before))
