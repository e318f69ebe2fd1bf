"""A pretrained vision transformer on Fashion-MNIST, pruned by `st.prune` and by magnitude."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForImageClassification, PreTrainedModel

import sparsetensor as st

from ..datasets import FASHION_MNIST, LabelledImages, fashion_mnist
from ..run import Run, command_line
from ..table import Table, formatted

MODEL, SIDE = "facebook/dinov2-small", 112
SPARSITIES = {"50%": 0.5, "70%": 0.7, "2:4": "2:4"}
METHODS = {"magnitude": {"method": "magnitude", "tune": 0}, "`st.prune`'s defaults": {}}
TRAINING_IMAGES, CALIBRATION_IMAGES, TEST_IMAGES = 4000, 256, 2000


def pixels_of(images: torch.Tensor) -> torch.Tensor:
    return F.interpolate(images.view(-1, 1, 28, 28), SIDE, mode="bilinear").expand(-1, 3, -1, -1)


@torch.no_grad()
def logits_of(model: PreTrainedModel, images: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        return torch.cat([model(pixels_of(batch)).logits.float() for batch in images.split(32)])


@torch.no_grad()
def fitted_classifier(training: LabelledImages) -> PreTrainedModel:
    """Return the pretrained model, with a head that ridge regression has fitted to its features."""
    model = AutoModelForImageClassification.from_pretrained(MODEL, num_labels=10)
    head, model.classifier = model.classifier, torch.nn.Identity()
    features = logits_of(model, training.images[:TRAINING_IMAGES]).double()
    mean, targets = features.mean(0), F.one_hot(training.labels[:TRAINING_IMAGES]).double()
    gram = (features - mean).T @ (features - mean)
    gram.diagonal().add_(0.1 * gram.diagonal().mean())
    weight = torch.linalg.solve(gram, (features - mean).T @ targets).T
    head.weight.copy_(weight)
    head.bias.copy_(targets.mean(0) - weight @ mean)
    model.classifier = head
    return model


def main() -> None:
    parser = command_line("benchmarks.masks.classifier", __doc__)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="default: %(default)s")
    args = parser.parse_args()
    training, test = fashion_mnist(args.data, "train"), fashion_mnist(args.data, "t10k")
    run, dense = Run("masks_classifier", parser, args), fitted_classifier(training)
    batches = [pixels_of(training.images[-CALIBRATION_IMAGES:])]

    def accuracy(model: PreTrainedModel) -> float:
        right = logits_of(model, test.images[:TEST_IMAGES]).argmax(1) == test.labels[:TEST_IMAGES]
        return 100 * right.float().mean().item()

    heading = "DINOv2-small, accuracy"
    table = Table("accuracy", heading)
    table.rows.append({heading: "dense", **dict.fromkeys(SPARSITIES, formatted("{:.1f}", accuracy(dense)))})
    for method in METHODS:
        cells = {
            label: formatted(
                "{:.1f}", accuracy(st.prune(copy.deepcopy(dense), sparsity, batches, **METHODS[method]))
            )
            for label, sparsity in SPARSITIES.items()
        }
        table.rows.append({heading: method, **cells})
    run.add("masks.classifier", [table])


if __name__ == "__main__":
    main()
