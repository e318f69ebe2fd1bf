"""The layers that `st.prune` leaves dense by default."""

import pytest
import torch
from torch import nn

from .models import tiny
from .test_prune import mlp, packed, prune, rows


def convolution(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.SiLU())


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = convolution(8, 8), convolution(8, 8)

    def forward(self, x):
        return x + self.second(self.first(x))


class Detect(nn.Module):
    """A detector's head. Its constant decoder takes the mean of a distribution over bins, for two sides."""

    def __init__(self, bins):
        super().__init__()
        self.boxes, self.classes = (nn.Sequential(convolution(8, 8), nn.Conv2d(8, n, 1)) for n in (32, 5))
        self.decoder = nn.Conv2d(16, 1, 1, bias=False).requires_grad_(False)
        self.decoder.weight.copy_(bins.view(1, 16, 1, 1))

    def forward(self, x):
        result = x.new_zeros(len(x), 7, 16)
        result[:, :2] = self.decoder(self.boxes(x).view(len(x), 16, 2, 16).softmax(1))[:, 0]
        result[:, 2:] = self.classes(x).flatten(2).sigmoid()
        return result


@pytest.mark.parametrize(("step", "is_frozen"), [(1, False), (1, True), (0.3, False)])
def test_a_detectors_outputs_and_decoder_stay_dense(step, is_frozen):
    model = nn.Sequential(Bottleneck(), Bottleneck(), Detect(torch.arange(16.0) * step))
    prune(model.requires_grad_(False) if is_frozen else model, 0.5, [torch.randn(4, 8, 4, 4)], tune=0)
    backbone = {f"{block}.{layer}.0.weight" for block in "01" for layer in ("first", "second")}
    assert set(packed(model)) == backbone | {"2.boxes.0.0.weight", "2.classes.0.0.weight"}


def test_a_backbone_is_pruned_to_its_end_and_where_it_is_frozen():
    model = nn.Sequential(Bottleneck().requires_grad_(False), Bottleneck(), Bottleneck())
    assert len(packed(prune(model, 0.5, [torch.randn(4, 8, 4, 4)], tune=0))) == 6


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.body, self.spread = nn.Linear(16, 4), nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        x = self.body(x)
        return {"mean": self.mean(x), "spread": self.spread(input=x).exp()}


def test_each_output_layer_stays_dense_unless_it_is_included():
    assert set(packed(prune(TwoHeads().double(), 0.5, [rows()], tune=0))) == {"body.weight"}
    assert set(packed(prune(TwoHeads().double(), 0.5, [rows()], tune=0, include="mean"))) == {"mean.weight"}
    nested = nn.Sequential(mlp((16, 24, 16)), mlp((16, 24, 4)))
    assert set(packed(prune(nested, 0.5, [rows()], tune=0))) == {"0.0.weight", "0.2.weight", "1.0.weight"}


def test_routers_stay_dense_without_a_sibling_called_experts():
    weights = packed(prune(tiny("jetmoe").float(), 0.5, [torch.randint(1, 60, (4, 24))], tune=0))
    assert len(weights) == 10 and not [name for name in weights if "router" in name]


@pytest.mark.parametrize("options", [{}, {"include": "layers.0"}])
def test_a_dense_vocabulary_head_is_not_run(options):
    llama = tiny("llama")
    own = nn.Sequential(
        nn.Embedding(64, 16), mlp((16, 24, 16)), mlp((16, 24, 16)), nn.Linear(16, 64)
    ).double()
    for model, head in [(llama, llama.lm_head)] + [(own, own[3])] * (not options):
        head.forward = None
        assert packed(prune(model, 0.5, [torch.randint(1, 60, (4, 8))], tune=1, **options))
