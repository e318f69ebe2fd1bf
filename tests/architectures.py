"""Small models for the equivalence tests. Each builder returns a model and a maker of its inputs."""

import torch
from torch import nn

from tests.reference import DEVICE


class Tied(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.mix = nn.Embedding(11, width), nn.Linear(width, width)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens)).tanh()).tanh()


class Attention(nn.Module):
    """Self-attention, then cross-attention, which splits the packed projection into views."""

    def __init__(self, width):
        super().__init__()
        self.own = nn.MultiheadAttention(2 * width, 2, batch_first=True, bias=False)
        self.cross = nn.MultiheadAttention(2 * width, 2, batch_first=True, bias=False)

    def forward(self, x):
        y = x + self.own(x, x, x, need_weights=False)[0]
        return self.cross(y, x[:, :3], x[:, :3])[0]


class Recurrent(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.rnn = kind(width, 5, num_layers=2, batch_first=True)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x)[0]


class Experts(nn.Module):
    """Raw products with 3-D and input-major weights."""

    def __init__(self, width):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(3, width, width) / width)
        self.input_major, self.bias = (
            nn.Parameter(torch.randn(width, 4) / width),
            nn.Parameter(torch.randn(4)),
        )

    def forward(self, x):
        x = x @ self.experts[1] + torch.einsum("bi,eio->bo", x, self.experts) + (self.experts[2] @ x.T).T
        return torch.addmm(self.bias, x.tanh(), self.input_major)


def _conv(width):
    layers = (
        nn.Conv2d(width, 4, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(4, 4, 1),
        nn.ConvTranspose2d(4, 2, 2, groups=2),
    )
    return nn.Sequential(*layers)


_BUILDERS = {
    "linear": lambda w: (nn.Sequential(nn.Linear(w, 7), nn.Tanh(), nn.Linear(7, 3, bias=False)), (2, 4, w)),
    "conv": lambda w: (_conv(w), (2, w, 5, 5)),
    "embedding": lambda w: (nn.Sequential(nn.Embedding(11, w, padding_idx=2), nn.Linear(w, 3)), None),
    "attention": lambda w: (Attention(w), (2, 5, 2 * w)),
    "tied": lambda w: (Tied(w), None),
    "lstm": lambda w: (Recurrent(nn.LSTM, w), (2, 4, w)),
    "gru": lambda w: (Recurrent(nn.GRU, w), (2, 4, w)),
    "experts": lambda w: (Experts(w), (5, w)),
}
NAMES = list(_BUILDERS)


def build(name, width=6, dtype=torch.float64, device=DEVICE):
    model, shape = _BUILDERS[name](width)

    def make_inputs():
        return (torch.randint(11, (3, 5)) if shape is None else torch.randn(shape).to(dtype)).to(device)

    return model.to(device, dtype), make_inputs
