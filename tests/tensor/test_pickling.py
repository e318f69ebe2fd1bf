import copy
import io
from pathlib import Path

import pytest
import torch

import sparsetensor as st
from sparsetensor.tensor import pickling
from tests.reference import assert_equal, pair


def dumped(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


def test_a_file_is_packed_and_stores_a_shared_pattern_once():
    tensor, dense = pair((300, 300), 0.1, torch.float32)
    size = len(dumped([tensor, tensor * 2, tensor.t()]).getvalue())
    assert 3 * 4 * tensor.nnz < size < 3 * 4 * tensor.nnz + 4000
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


def test_map_location():
    tensor, _ = pair((4, 5))
    assert torch.load(dumped(tensor), map_location="meta").is_meta
    assert_equal(torch.load(dumped(tensor), map_location="cpu"), tensor.cpu())


def test_a_file_of_format_1_opens():
    stored = torch.load(Path(__file__).parent.parent / "fixtures" / "torch_save_v1.pt")
    assert stored["parameter"].tolist() == [[1, 0, 0], [0, 5, 6]]
    assert isinstance(stored["parameter"], torch.nn.Parameter) and stored["parameter"].nnz == 3
    assert stored["column"].tolist() == [0, 6]
    assert stored["moment"].tolist() == [[2, 1, 1], [1, 6, 7]] and stored["moment"].dtype == torch.bfloat16
    assert stored["full"].tolist() == [1, 1]


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def forged(version=1, numel=6, indices=(0, 4), slots=3, size=(2, 3), offset=0, attributes=None):
    digest = st.SparseTensor.from_dense(torch.ones(6), [1, 0, 0, 0, 1, 0])._packed.pattern.digest.hex()
    pattern = Call(pickling.rebuild_pattern, version, numel, torch.tensor(indices), digest)
    storage = Call(pickling.rebuild_storage, version, pattern, torch.ones(slots), None)
    fields = storage, size, (3, 1), offset, torch.float32, False, False, attributes or {}
    return dumped(Call(pickling.rebuild_tensor, version, *fields))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 2}, "upgrade sparsetensor"),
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


def test_the_legacy_format_is_refused_on_load():
    with pytest.raises(ValueError, match="legacy format"):
        torch.load(dumped(pair((30, 30))[0], _use_new_zipfile_serialization=False))
