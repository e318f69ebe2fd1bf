"""The packed format: a stored file, files written from the documentation alone, and damaged ones."""

import copy
import json
import resource
import sys
import zlib

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as s
from torch import nn

import sparsetensor as st
from sparsetensor.cli import main
from tests.damage import damages
from tests.processes import ROOT, run_ranks
from tests.reference import assert_same_state, masks_of

FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint_v1.safetensors"


def blank():
    model = nn.ModuleDict({"embed": nn.Embedding(3, 5), "head": nn.Linear(5, 3), "norm": nn.BatchNorm1d(2)})
    model["head"].weight = model["embed"].weight
    model["wide"] = nn.Linear(50, 2, bias=False, dtype=torch.bfloat16)
    return model


def stored_in_fixture():
    model = blank()
    for tensor in model.state_dict().values():
        tensor.copy_(torch.arange(1, tensor.numel() + 1).view(tensor.shape))
    return st.sparsify(
        model, {"embed": model["embed"].weight % 3 == 0, "wide": model["wide"].weight % 40 == 0}
    )


def test_a_file_of_format_1_opens():
    assert_same_state(st.load(blank(), FIXTURE), stored_in_fixture())


def write_by_hand(path, mask, values=(1.0, 2.0), shape=(2, 3), **changes):
    """Write a packed file as docs/reference/formats.md defines it, with `changes` to its description."""
    values = torch.as_tensor(values)
    suffix = ":bitmask" if mask.dtype == torch.uint8 else ":indices"
    crc32 = zlib.crc32(values.numpy().tobytes() + mask.numpy().tobytes())
    tensors = {"weight": {"crc32": f"{crc32:08x}", "dense_shape": shape}}
    description = json.dumps({"version": 1, "tensors": tensors, "ties": {}} | changes)
    safetensors.torch.save_file(
        {"weight": values, f"weight{suffix}": mask}, path, {"sparsetensor": description}
    )
    return path


def indices(*positions):
    return torch.tensor(positions, dtype=torch.int32)


def bitmask(*octets):
    return torch.tensor(octets, dtype=torch.uint8)


@pytest.mark.parametrize("mask", [indices(1, 5), bitmask(0b100010)])
def test_a_file_written_as_documented_opens(mask, tmp_path):
    layer = st.load(nn.Linear(3, 2, bias=False), write_by_hand(tmp_path / "file", mask))
    assert layer.weight.tolist() == [[0, 1, 0], [0, 0, 2]] and layer.weight.nnz == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": indices(1, 6)}, "out of range or order"),
        ({"mask": indices(-1, 5)}, "out of range or order"),
        ({"mask": indices(5, 1)}, "out of range or order"),
        ({"mask": indices(1, 1)}, "out of range or order"),
        ({"mask": indices(0, 1, 2, 3, 4, 4), "values": [1.0] * 6}, "out of range or order"),
        ({"mask": bitmask(0b1000010)}, "does not fit its values"),
        ({"mask": bitmask(0b111)}, "does not fit its values"),
        ({"mask": bitmask(3, 0)}, "does not fit its declared shape"),
        ({"mask": bitmask(3), "shape": [2**20, 2**20]}, "does not fit its declared shape"),
        ({"mask": indices(1, 2, 3)}, "does not fit its declared shape"),
        ({"mask": indices(1, 2).float()}, "does not fit its declared shape"),
        ({"mask": indices(1, 2).long(), "shape": [2**20, 2**20]}, "has shape"),
        ({"shape": [2**40, 2**40]}, "shape of 'weight' is invalid"),
        ({"shape": [-2, -3]}, "shape of 'weight' is invalid"),
        ({"shape": "2x3"}, "shape of 'weight' is invalid"),
        ({"values": [1, 2]}, "not a vector of floats"),
        ({"version": 2}, "has format 2, and this release reads 1: upgrade"),
        ({"version": "1"}, "no format version"),
        ({"tensors": {}}, "tensors that its description lacks"),
        ({"tensors": {"weight": {"crc32": "0", "dense_shape": [2, 3]}}}, "checksum"),
        ({"tensors": None}, "incomplete"),
        ({"ties": {"bias": ["weight"]}}, "tie is broken"),
    ],
)
def test_a_wrong_file_is_refused_with_the_model_untouched(fields, message, tmp_path):
    layer = nn.Linear(3, 2, bias=False)
    before = copy.deepcopy(layer)
    with pytest.raises(ValueError, match=message):
        st.load(layer, write_by_hand(tmp_path / "file", **{"mask": indices(1, 5)} | fields))
    assert_same_state(layer, before)


def test_foreign_files_are_refused(tmp_path):
    (tmp_path / "text").write_text("These are not weights.")
    (tmp_path / "empty").touch()
    for name, message in (("text", r"neither torch\.save nor safetensors wrote it"), ("empty", "is empty")):
        with pytest.raises(ValueError, match=message):
            st.load(blank(), tmp_path / name)
    with pytest.raises(ValueError, match="the folder holds none of"):
        st.load(blank(), tmp_path)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        st.load("file", blank())


@pytest.mark.parametrize("command", ["inspect", "unpack"])
def test_a_size_that_the_file_cannot_back_is_refused_without_a_model(command, tmp_path, capsys):
    path = write_by_hand(tmp_path / "file", indices(1, 2).long(), shape=[2**16, 2**16])
    target = [str(tmp_path / "out.safetensors")] if command == "unpack" else []
    assert main([command, str(path), *target]) == 1
    assert "higher --size-limit" in capsys.readouterr().err and list(tmp_path.iterdir()) == [path]


def try_damaged_files(rank, folder, examples):
    """Read damaged files in a process of its own, where a crash shows and large allocations fail."""
    path, expected, outcomes = folder / "damaged.safetensors", stored_in_fixture(), set()
    unpack = ["unpack", str(path), str(folder / "dense.safetensors"), "--force"]
    st.save(expected, path)
    st.load(blank(), path), main(unpack)
    if sys.platform == "linux":
        with open("/proc/self/statm") as sizes:
            limit = int(sizes.read().split()[0]) * resource.getpagesize() + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(s.lists(damages, min_size=1, max_size=2))
    def check(some):
        data, model = FIXTURE.read_bytes(), blank()
        for damage in some:
            data = damage(data or b" ")
        path.write_bytes(data)
        before = copy.deepcopy(model)
        try:
            st.load(model, path)
        except ValueError as error:
            outcomes.add(str(error).split(": ")[-1][:12])
            assert_same_state(model, before)
        else:
            assert_same_state(model, expected)
        assert main(unpack) in (0, 1)
        try:
            st.sparsify(model := blank(), path)
        except st.MaskError:
            return
        assert masks_of(model) == masks_of(expected)

    check()
    assert len(outcomes) > 5  # The damage reached many different checks.


def test_a_damaged_file_is_refused_or_reads_as_it_was(tmp_path):
    run_ranks(try_damaged_files, tmp_path, settings().max_examples * 5, world=1)
