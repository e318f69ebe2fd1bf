"""`summary`: its counts and its table."""

import torch
from torch import nn

import sparsetensor as st


def test_the_table():
    model = st.sparsify(
        nn.Sequential(nn.Linear(100, 50)), {"0.weight": torch.arange(5000).view(50, 100) < 500}
    )
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(100)).sum().backward()
    optimizer.step()
    summary = st.summary(model, optimizer)
    tables = summary.rows[0].packed_bytes - 3 * 501 * 4 - 5000 // 8
    assert 0 <= tables < 1000 and summary.dense_bytes == 3 * 5050 * 4
    assert (summary.numel, summary.nnz) == (5050, 550)
    lines = str(summary).splitlines()
    assert lines[0].split() == ["parameter", "shape", "kept", "density", "packed", "dense"]
    assert lines[2].split()[:6] == ["0.weight", "50", "x", "100", "500", "10.0%"]
    assert lines[3].split() == ["0.bias", "50", "50", "100.0%", "600", "B", "600", "B"]
    assert lines[-1].endswith("(dense: 12.00), counting weights, gradients, optimizer state")
    assert len({len(line) for line in lines[:-1]}) == 1


def test_a_tied_weight_counts_once_and_a_name_stays_on_its_line():
    model = nn.ModuleDict({"a\n\x1b[2J": nn.Linear(4, 4, bias=False), "b": nn.Linear(4, 4, bias=False)})
    model["b"].weight = model["a\n\x1b[2J"].weight
    summary = st.summary(model)
    assert summary.packed_bytes == summary.dense_bytes == 64
    assert r"'a\n\x1b[2J.weight'" in str(summary)


def test_a_model_without_parameters():
    assert st.summary(nn.ReLU()).packed_bytes == 0
    assert "total" in str(st.summary(nn.ReLU()))
