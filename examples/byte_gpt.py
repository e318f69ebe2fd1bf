"""A plain PyTorch GPT over bytes, and its text. Nothing here knows about sparsetensor."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    """A pre-norm transformer block: causal self-attention, then an MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Positions(nn.Embedding):
    """Adds a learned embedding of each position to its input."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(torch.arange(x.shape[1], device=x.device))


def next_byte_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class GPT(nn.Module):
    """A decoder-only transformer over bytes. The defaults are GPT-29M, the model of the benchmarks."""

    def __init__(self, blocks: int = 4, width: int = 768, heads: int = 12, context: int = 128) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), Positions(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(blocks)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Return the loss, in nats per byte, of predicting each row of `text` from its own beginning."""
        x = self.positions(self.tokens(text[:, :-1]))
        return next_byte_loss(self.head(self.norm(self.blocks(x))), text[:, 1:])

    def layers(self) -> dict[str, nn.Module]:
        """Return the layers from bytes to logits, in order, under the names that they have here."""
        blocks = [f"blocks.{number}" for number in range(len(self.blocks))]
        return {name: self.get_submodule(name) for name in ("tokens", "positions", *blocks, "norm", "head")}


def read_text(path: Path | None = None) -> torch.Tensor:
    """Return the bytes of a file, or of the Python language reference that ships with the interpreter."""
    data = "\n".join(dict.fromkeys(topics.values())).encode() if path is None else path.read_bytes()
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def sample(text: torch.Tensor, rows: int, context: int, generator: torch.Generator) -> torch.Tensor:
    """Return `rows` random pieces of the text, each of `context` inputs and one more target."""
    starts = torch.randint(len(text) - context, (rows, 1), generator=generator)
    return text[starts + torch.arange(context + 1)].long()
