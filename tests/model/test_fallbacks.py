"""`fallbacks`: which ops are counted, and the table."""

import torch
from torch import nn

import sparsetensor as st
from tests import architectures
from tests.reference import adamw, pair, step, twins


def test_ops_are_counted_with_their_bytes_and_parameter():
    layer = st.sparsify(nn.Linear(10, 20), {"weight": torch.rand(20, 10) < 0.3})
    st.fallbacks(reset=True)
    for _ in range(3):
        layer.weight.cumsum(0)
    layer.weight[:5].norm()
    torch._foreach_mul([pair((4,))[0], pair((4,))[0]], [pair((4,))[1], pair((4,))[1]])
    layer.weight.to_dense()
    report = st.fallbacks()
    assert [tuple(row) for row in report.rows] == [
        ("aten.cumsum.default", 3, 2400, "weight"),
        ("aten.linalg_vector_norm.default", 1, 200, "weight"),
        ("aten._foreach_mul.List", 1, 64, None),
    ]
    assert str(report).splitlines()[2].split() == ["aten.cumsum.default", "weight", "3", "2.4", "kB"]
    assert st.fallbacks(reset=True) == report
    assert str(st.fallbacks()) == "no op has taken the dense fallback"


def test_an_ordinary_step_takes_none():
    model, make_inputs = architectures.build("tied")
    model, _ = twins(model)
    st.fallbacks(reset=True)
    step(model, adamw(model.parameters()), make_inputs(), lambda ps: nn.utils.clip_grad_norm_(ps, 0.1))
    assert st.fallbacks().rows == ()
