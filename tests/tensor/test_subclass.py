"""The tensor's own methods, and the ways out of it."""

import numpy as np
import pytest
import torch

import sparsetensor as st
from sparsetensor.compat.torch_private import can_assign_data, make_dual, weight_norm
from sparsetensor.tensor.tables import OVERRIDES
from tests.reference import DEVICE, assert_equal, pair


@pytest.fixture
def small():
    return st.SparseTensor.from_dense(torch.arange(1.0, 7).view(2, 3), [[1, 0, 0], [0, 1, 1]])


def test_the_accessors(small):
    assert small.to_dense().tolist() == small.tolist() == [[1, 0, 0], [0, 5, 6]]
    assert (small.values().tolist(), small.indices().tolist(), small.nnz) == ([1, 5, 6], [0, 4, 5], 3)
    assert small.indices().dtype == torch.int32
    assert small.mask().tolist() == [[True, False, False], [False, True, True]]
    assert (small.t().values().tolist(), small.t().indices().tolist()) == ([1, 5, 6], [0, 3, 5])
    assert (small[1].indices().tolist(), small[1].nnz) == ([1, 2], 2)
    assert repr(small) == "SparseTensor([[1., 0., 0.],\n              [0., 5., 6.]], nnz=3)"
    assert f"{small[1, 1]:.2f}" == "5.00"


def test_what_the_accessors_return_is_the_callers_own(small):
    for result in (small.indices(), small.values(), small.to_dense(), small.mask()):
        result.fill_(100)
    assert small.tolist() == [[1, 0, 0], [0, 5, 6]]


def test_the_conversions_are_differentiable():
    dense, mask = torch.randn(3, 4, dtype=torch.float64, requires_grad=True), torch.rand(3, 4) < 0.5
    for read in (st.SparseTensor.to_dense, st.SparseTensor.values, lambda t: t.t().to_dense().add_(1)):

        def function(x, read=read):
            return read(st.SparseTensor.from_dense(x, mask))

        assert torch.autograd.gradcheck(function, dense) and torch.autograd.gradgradcheck(function, dense)


def test_equal_masks_share_one_pattern():
    mask = torch.rand(5, 5) < 0.5
    a, b = (st.SparseTensor.from_dense(torch.randn(5, 5), mask.clone()) for _ in range(2))
    assert a._packed.pattern is b._packed.pattern is (a * b + 1)._packed.pattern


def test_a_tensor_stays_packed_until_its_pruned_positions_differ(small):
    view = small[0]
    small.masked_fill_(small == 0, 9)
    assert (small.nnz, small.background()) == (3, 9)
    small[0, 1] = -0.0
    assert small.nnz == 6
    assert view.tolist() == [1, 0, 9] and view[1].signbit()


def test_bad_arguments_are_explained(small):
    with pytest.raises(st.MaskError, match=r"torch\.int64"):
        st.SparseTensor.from_dense(torch.arange(3), torch.ones(3))
    with pytest.raises(st.MaskError, match=r"shape \(3,\), not \(2, 3\)"):
        st.SparseTensor.from_dense(small, torch.ones(3))
    with pytest.raises(TypeError, match="from_dense"):
        st.SparseTensor(torch.ones(3))
    with pytest.raises(RuntimeError, match="out of bounds"):
        small.as_strided((7,), (1,))


@pytest.mark.parametrize(
    "attempt",
    [
        lambda t: t.resize_(100),
        lambda t: t.set_(torch.ones(3)),
        lambda t: torch.ones(3).set_(t),
        lambda t: t.apply_(abs),
        lambda t: torch.from_dlpack(t),
        lambda t: torch.add(torch.ones(9), 1, out=t),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_what_needs_dense_memory_names_the_way_out(small, attempt):
    with pytest.raises((RuntimeError, BufferError), match="to_dense"):
        attempt(small)
    assert small.tolist() == [[1, 0, 0], [0, 5, 6]]


def test_numpy_gets_a_read_only_copy(small):
    assert np.asarray(small).tolist() == small.tolist()
    with pytest.raises(ValueError, match="read-only"):
        small.numpy()[0, 0] = 3


def test_views_work_across_inference_mode():
    ours, theirs = pair((4, 6))
    with torch.inference_mode():
        view, made = ours.t()[1:], ours * 2
        assert_equal(ours.reshape(8, 3).contiguous(), theirs.reshape(8, 3))
    assert not view.is_inference() and made.t().is_inference()
    assert_equal(made.t()[1:], view * 2)


def test_complex_views_read_exactly():
    ours, theirs = pair((4, 2))
    ours, theirs = torch.view_as_complex(ours), torch.view_as_complex(theirs)
    assert_equal(ours.conj() * ours.imag, theirs.conj() * theirs.imag)


def test_another_subclass_keeps_its_torch_function():
    class Tagged(torch.Tensor):
        pass

    ours, theirs = pair((3, 3))
    other = torch.ones(3, 3, dtype=torch.float64, device=DEVICE).as_subclass(Tagged)
    assert type(ours @ other) is type(other @ ours) is Tagged
    assert_equal((ours @ other).as_subclass(torch.Tensor), theirs @ torch.ones_like(theirs))


def test_a_large_dense_copy_is_right_and_aligned():
    ours, theirs = pair((3000, 3000), 0.05, torch.float32, "cpu")
    dense = ours.to_dense()
    assert torch.equal(dense, theirs) and dense.data_ptr() % 64 == 0


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_kernel_that_looks_at_requires_grad_sees_it():
    ours, theirs = (torch.nn.Parameter(t) for t in pair((4, 3), device="cpu"))
    for weight in (ours, theirs):
        torch.sparse.mm(torch.eye(4, dtype=torch.float64).to_sparse_csr(), weight, "amax").sum().backward()
    assert_equal(ours.grad, theirs.grad * ours.mask())


def test_batch_norm_updates_packed_running_statistics():
    x, (ours, theirs) = torch.randn(5, 8, dtype=torch.float64, device=DEVICE), pair((8,))
    for mean in (ours, theirs):
        torch.nn.functional.batch_norm(x, mean, torch.ones_like(theirs), training=True)
    assert_equal(ours, theirs)


def test_the_tables_hold_only_what_pytorch_dispatches():
    """A method of SparseTensor has its own body, and no torch function names an event."""
    dispatched = {
        function for group in torch.overrides.get_overridable_functions().values() for function in group
    }
    # PyTorch hands these to `__torch_function__` too, but does not list them.
    unlisted = {torch.autograd.backward, torch.autograd.grad, can_assign_data, torch.Tensor.new_empty}
    unlisted |= {weight_norm, make_dual}
    others = [function for function in OVERRIDES if function not in dispatched | unlisted]
    assert [function for function in others if function.__name__ != "__set__"] == []
    assert not any(member in OVERRIDES for member in vars(st.SparseTensor).values() if callable(member))
