import copy
import io
from pathlib import Path

import pytest
import torch

import sparsetensor as st
from sparsetensor.tensor import pickling
from sparsetensor.tensor.encodings import checksum
from tests.processes import run_python
from tests.reference import assert_equal, pair

FIXTURES = Path(__file__).parent.parent / "fixtures"


def dumped(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


@pytest.mark.parametrize("density", [0.02, 0.5])
def test_a_file_is_packed_and_stores_a_shared_pattern_once(density):
    tensor, dense = pair((300, 300), density, torch.float32)
    size = len(dumped([tensor, tensor * 2, tensor.t()]).getvalue())
    assert 0 < size - 2 * 4 * tensor.nnz - min(4 * tensor.nnz, 300 * 300 // 8) < 4000
    loaded = torch.load(dumped([tensor, tensor + 1]))
    assert loaded[0]._packed.pattern is loaded[1]._packed.pattern is tensor._packed.pattern
    assert_equal(loaded[1], dense + 1)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: torch.load(dumped(value))])
def test_views_stay_views_and_a_parameters_alias_becomes_an_ordinary_tensor(copied):
    tensor, dense = pair((4, 5))
    entry = torch.nn.Parameter(tensor).detach()
    whole, row = copied([entry, entry[2]])
    whole.add_(1)
    assert_equal(row, dense[2] + 1)
    assert_equal(entry, dense)


@pytest.mark.parametrize("density", [0.02, 0.5])
def test_map_location(density):
    tensor, _ = pair((40, 50), density)
    assert torch.load(dumped(tensor), map_location="meta").is_meta
    assert_equal(torch.load(dumped(tensor), map_location="cpu"), tensor.cpu())


def test_a_file_of_format_1_opens():
    stored = torch.load(FIXTURES / "torch_save_v1.pt")
    assert stored["parameter"].tolist() == [[1, 0, 0], [0, 5, 6]]
    assert isinstance(stored["parameter"], torch.nn.Parameter) and stored["parameter"].nnz == 3
    assert stored["column"].tolist() == [0, 6]
    assert stored["moment"].tolist() == [[2, 1, 1], [1, 6, 7]] and stored["moment"].dtype == torch.bfloat16
    assert stored["full"].tolist() == [1, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_mask_that_is_a_bitmask_in_memory_opens_and_keeps_its_digest(version):
    """Version 1 stored it as indices."""
    weight = torch.load(FIXTURES / f"torch_save_dense_mask_v{version}.pt")["weight"]
    keep = (torch.arange(4200) ** 2 % 7 < 2).view(60, 70)
    assert_equal(weight, (torch.arange(1, 4201).view(60, 70) * keep).half())
    assert isinstance(weight, torch.nn.Parameter) and weight._packed.pattern.is_bitmask
    assert weight._packed.pattern is st.SparseTensor.from_dense(keep.float(), keep)._packed.pattern
    digest = torch.load(FIXTURES / "torch_save_dense_mask_v1.pt")["weight_mask_digest"]
    assert weight._packed.pattern.digest_of_indices() == bytes(digest.tolist())


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def forged(version=1, numel=6, indices=(0, 4), slots=3, size=(2, 3), offset=0, attributes=None):
    digest = (
        st.SparseTensor.from_dense(torch.ones(6), [1, 0, 0, 0, 1, 0])
        ._packed.pattern.digest_of_indices()
        .hex()
    )
    pattern = Call(pickling.rebuild_pattern, version, numel, torch.tensor(indices), digest)
    storage = Call(pickling.rebuild_storage, version, pattern, torch.ones(slots), None)
    fields = storage, size, (3, 1), offset, torch.float32, False, False, attributes or {}
    return dumped(Call(pickling.rebuild_tensor, version, *fields))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 3}, "upgrade sparsetensor"),
        ({"indices": (0, 6)}, "out of range"),
        ({"indices": (-1, 4)}, "out of range"),
        ({"indices": (4, 4)}, "order"),
        ({"indices": (0.0, 4.0)}, "integers"),
        ({"indices": (0, 3)}, "checksum"),
        ({"numel": -1}, "count"),
        ({"slots": 2}, "values do not fit"),
        ({"size": (3, 3)}, "exceeds"),
        ({"offset": 1}, "exceeds"),
        ({"attributes": {"_packed": 1}}, "redefines"),
    ],
)
def test_a_damaged_file_is_refused(damage, message):
    assert torch.load(forged()).nnz == 2
    with pytest.raises(ValueError, match=message):
        torch.load(forged(**damage))


def forged_bitmask(numel=12, marks=(0b101, 0b1000), nnz=3, dtype=torch.uint8, signed=None):
    digest = checksum(abs(numel), [torch.tensor(signed or marks, dtype=dtype)]).hex()
    return dumped(Call(pickling.rebuild_pattern, 2, numel, torch.tensor(marks, dtype=dtype), nnz, digest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"marks": (0b110, 0b1000), "signed": (0b101, 0b1000)}, "checksum"),
        ({"marks": (0b101, 0b10000)}, "does not fit"),
        ({"marks": (0b111,)}, "does not fit"),
        ({"marks": (0b101, 0b1000, 0)}, "does not fit"),
        ({"nnz": 2}, "does not fit"),
        ({"nnz": None}, "count"),
        ({"numel": -12}, "count"),
        ({"dtype": torch.int32}, "bytes"),
    ],
)
def test_a_damaged_bitmask_is_refused(damage, message):
    assert torch.load(forged_bitmask()).kept_indices().tolist() == [0, 2, 11]
    with pytest.raises(ValueError, match=message):
        torch.load(forged_bitmask(**damage))


@pytest.mark.parametrize("density", [0.02, 0.5])
def test_the_legacy_format_is_refused_on_load(density, tmp_path):
    torch.save(pair((30, 30), density)[0], tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    # In this process, the memory that is not yet filled could still hold the mask that was saved.
    source = f"""
        import torch, sparsetensor
        try:
            torch.load({str(tmp_path / "old.pt")!r})
        except ValueError as error:
            print(error)
    """
    assert "legacy format" in run_python(source)
