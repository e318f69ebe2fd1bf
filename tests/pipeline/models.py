"""Small models as layers, and a pipeline's comparison with the reference in one process."""

import torch
import torch.nn.functional as F
from torch import nn

import sparsetensor as st
from tests.reference import DEVICE, assert_close, twins


def perceptron(dtype=torch.float64, width=12):
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1]).to(dtype)


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(19, 8, dtype=torch.float64)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        hidden = self.tokens(tokens)
        return hidden, tokens != 0, positions, hidden * 2


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.idle = (nn.Linear(8, 8, dtype=torch.float64) for _ in range(2))

    def forward(self, hidden, mask, positions, unused):
        assert (mask.dtype, positions.dtype, unused.dtype) == (torch.bool, torch.int64, torch.float64)
        hidden = hidden + self.linear(hidden.cumsum(1) / (positions[..., None] + 1)).tanh() * mask[..., None]
        return hidden, mask, positions, hidden.sin()


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 19, dtype=torch.float64)

    def forward(self, hidden, *_):
        return self.out(hidden).transpose(1, 2)


def language_model(tied=False):
    """Return a small language model whose layers pass tuples to each other."""
    model = nn.Sequential(Embed(), Mix(), Mix(), Head())
    if tied:
        model[3].out.weight = model[0].tokens.weight
    return model


def sentences(count, length):
    tokens, targets = torch.randint(19, (2, count, length))
    return tokens, targets.masked_fill(torch.rand(count, length) < 0.3, -100)


def rows(count, dtype=torch.float64, width=12):
    return torch.randn(2, count, width, dtype=dtype).unbind()


def whole(model, x):
    for layer in model:
        x = layer(*x) if isinstance(x, tuple) else layer(x)
    return x


class Twins:
    """A packed pipeline and, on every rank, the whole dense reference to compare it with."""

    def __init__(self, model, grid, loss_fn=F.mse_loss, **options):
        sparse, self.reference = twins(model)
        self.model, self.loss_fn = self.reference.model, loss_fn
        options = {"device": DEVICE.type, "timeout": 100, **grid, **options}
        self.pipe = st.pipeline.Pipeline(sparse, loss_fn, **options)

    def step(self, inputs, targets, ulps=256):
        expected = self.loss_fn(whole(self.model, inputs), targets)
        expected.backward()
        assert_close(self.pipe.step(inputs, targets).to(expected.dtype), expected, ulps)
        self.assert_matches(ulps)

    def zero_grad(self):
        self.pipe.zero_grad()
        self.model.zero_grad()

    def assert_matches(self, ulps=256):
        expected = dict(self.model.named_parameters(remove_duplicate=False))
        for name, ours in self.pipe.named_parameters():
            theirs = expected[name]
            assert (ours.grad is None) == (theirs.grad is None), name
            for actual, wanted in [(ours, theirs), (ours.grad, theirs.grad)][: 1 + (ours.grad is not None)]:
                assert_close(actual.cpu(), wanted, ulps)
                assert isinstance(actual, st.SparseTensor) == (theirs in self.reference.masks), name
                if theirs in self.reference.masks:
                    assert torch.equal(actual.mask().cpu(), self.reference.masks[theirs])

    def from_all_ranks(self, value):
        return self.pipe._grid.all_gather(value)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.pipe._grid.channel.__exit__(*error)
