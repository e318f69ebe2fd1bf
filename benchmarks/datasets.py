"""Real data, from Debian's packages."""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import nn

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class LabelledImages(NamedTuple):
    """Flattened images with a mean of 0 and a variance of 1, and the class of each."""

    images: torch.Tensor
    labels: torch.Tensor

    def accuracy(self, model: nn.Module) -> float:
        """Return the percentage of the images that the model classifies correctly."""
        return 100 * (model(self.images).argmax(1) == self.labels).float().mean().item()


def fashion_mnist(folder: Path, part: Literal["train", "t10k"]) -> LabelledImages:
    """Read the training or test part of Xiao, Rasul and Vollgraf's data set, or exit if it is missing."""
    paths = [folder / f"{part}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
    if not all(path.exists() for path in paths):
        sys.exit(f"{folder} lacks the data: install dataset-fashion-mnist, or give its folder as --data")
    images, labels = (
        torch.frombuffer(bytearray(gzip.decompress(p.read_bytes())), dtype=torch.uint8) for p in paths
    )
    return LabelledImages((images[16:].view(-1, 784) / 255 - 0.286) / 0.353, labels[8:].long())


def king_james_bible() -> torch.Tensor:
    """Return the text's bytes, with one verse on each line, or exit if it is not installed."""
    if not shutil.which("bible"):
        sys.exit("this needs Debian's packages bible-kjv and bible-kjv-text, or a file of your own as --text")
    lines = subprocess.run(
        ["bible", "-f", "gen1:1-rev22:21"], capture_output=True, check=True
    ).stdout.splitlines()
    verses = (line.partition(b" ") for line in lines)
    return torch.frombuffer(bytearray(b"\n".join(verse for _, _, verse in verses)), dtype=torch.uint8)
