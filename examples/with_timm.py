"""timm: train a pruned model with its optimizer factory and EMA, to tell the direction of stripes.

    python examples/with_timm.py

The lines that use sparsetensor are marked with arrows.
"""

import timm
import torch
import torch.nn.functional as F
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3

import sparsetensor as st


def stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return noisy striped images, and labels that are 1 where the stripes are vertical."""
    is_vertical = torch.rand(count, 1, 1, 1) < 0.5
    horizontal = torch.randn(count, 3, 32, 1).expand(-1, -1, -1, 32)
    images = torch.where(is_vertical, horizontal.mT, horizontal) + torch.randn(count, 3, 32, 32)
    return images, is_vertical.flatten().long()


model = timm.create_model("resnet10t", num_classes=2)
model = st.sparsify(model, st.pruning.magnitude(model, 0.9, budget="uniform"))  # <--
ema = ModelEmaV3(model, decay=0.5)  # It is made after sparsify, so it is packed too.
optimizer = create_optimizer_v2(model, "adamw", lr=3e-3, weight_decay=0.05)

for _ in range(40):
    images, labels = stripes(16)
    optimizer.zero_grad()
    F.cross_entropy(model(images), labels).backward()
    optimizer.step()
    ema.update(model)

images, labels = stripes(200)
print(st.summary(ema.module))  # <--
print(f"accuracy of the EMA: {(ema.module(images).argmax(1) == labels).float().mean():.0%}")
