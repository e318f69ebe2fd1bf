"""A small model with every kind of tensor, and ways to change it and to compare it."""

import torch
from torch import nn

import sparsetensor as st
from sparsetensor.backends.interface import bits
from tests.reference import DEVICE


def build(dtype=torch.float32, device=DEVICE):
    """Return a model with a tie, buffers of several dtypes, an empty tensor and a transposed weight."""
    model = nn.ModuleDict({"embed": nn.Embedding(30, 8), "head": nn.Linear(8, 30), "norm": nn.BatchNorm1d(4)})
    model["head"].weight = model["embed"].weight
    model["other"] = nn.Linear(20, 12)
    model["other"].weight = nn.Parameter(torch.randn(20, 12).t())
    model.register_buffer("flags", torch.rand(9) < 0.5)
    model.register_buffer("nothing", torch.zeros(0, 3))
    return model.to(device, dtype)


def nudge(model, fraction=0.05):
    """Change some entries of each parameter."""
    with torch.no_grad():
        for parameter in model.parameters():
            chosen = torch.rand(parameter.shape, device=parameter.device) < fraction
            if isinstance(parameter, st.SparseTensor):
                chosen &= parameter.mask()
            parameter.copy_(torch.where(chosen, parameter.to_dense() + 0.25, parameter.to_dense()))


def snapshot(model, dtype=None):
    """Return each tensor's dtype, bits and mask, after rounding its floats to `dtype`."""
    state = {}
    for name, tensor in model.state_dict().items():
        mask = tensor.mask() if isinstance(tensor, st.SparseTensor) else torch.ones(tensor.shape, dtype=bool)
        dense = tensor.to_dense().to(dtype if dtype and tensor.is_floating_point() else tensor.dtype)
        state[name] = dense.dtype, bits(dense).tolist(), mask.tolist()
    return state


def names_in(folder):
    return sorted(path.name.removesuffix(".safetensors").lstrip("0") for path in folder.iterdir())
