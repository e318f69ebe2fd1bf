"""Messages that are hard to carry, and a comparison of their bits."""

import torch

import sparsetensor as st
from sparsetensor.pipeline.p2p import trees

ALL_DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.bool),
    *(torch.complex64, torch.complex128),
]


def random_bits(shape, dtype, zeros=0.0):
    """Return a tensor of random bytes, which include NaNs of every payload. A fraction is zeros."""
    raw = torch.randint(2 if dtype == torch.bool else 256, (*shape, dtype.itemsize), dtype=torch.uint8)
    raw[torch.rand(shape) < zeros] = 0
    return raw.view(dtype).squeeze(-1)


def awkward_message():
    special = torch.tensor([0.0, -0.0, torch.nan, -torch.inf, 1e-45])
    sparse = st.SparseTensor.from_dense(torch.randn(40, 30), torch.rand(40, 30) < 0.2)
    return {
        "dtypes": [random_bits((8193,), dtype, zeros) for dtype in ALL_DTYPES for zeros in (0, 0.9)],
        "special": (special, torch.cat([special, torch.zeros(9000)]), torch.full((9000,), -0.0)),
        "small": (torch.empty(0, 3), torch.tensor(2.5), torch.tensor(True), torch.randn(7).half()),
        "strided": [
            torch.randn(5, 7).t(),
            torch.randn(9, 9)[1::2, ::3],
            torch.randn(3).expand(4, 3),
            torch.randn(2, 3, 40, 50).relu().contiguous(memory_format=torch.channels_last),
            torch.randn(4, dtype=torch.complex64).conj(),
            torch.randn(1, 1)[:, 0],
        ],
        "sparse": [sparse, sparse.t(), sparse[3:9], sparse + 1, sparse.bfloat16(), sparse * 0],
        "extremes": [
            st.SparseTensor.from_dense(torch.randn(50, 9), torch.rand(50, 9) < d) for d in (0, 0.01, 1)
        ],
        7: [None, True, -(2**70), -0.0, float("nan"), "Größe \0 \ud800", (), {}],
    }


def _bytes(tensor):
    dense = tensor.to_dense().cpu().resolve_conj()
    return torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1)).view(torch.uint8)


def assert_same_bits(actual, expected):
    (tree, tensors), (expected_tree, expected_tensors) = trees.flatten(actual), trees.flatten(expected)
    assert tree == expected_tree
    for ours, theirs in zip(tensors, expected_tensors, strict=True):
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
        assert not ours.numel() or torch.equal(_bytes(ours), _bytes(theirs))
        assert not isinstance(ours, st.SparseTensor) or torch.equal(ours.mask(), theirs.mask())
