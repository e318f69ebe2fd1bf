"""A transformer as the planner sees it: the shape, the density and the use of each weight."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# The number of layers and the width of each size of GPT-3.
GPT3_SIZES = {
    "125M": (12, 768),
    "350M": (24, 1024),
    "760M": (24, 1536),
    "1.3B": (24, 2048),
    "2.7B": (32, 2560),
    "6.7B": (32, 4096),
    "13B": (40, 5120),
    "175B": (96, 12288),
}


class Weight(NamedTuple):
    """One parameter.

    Attributes:
        shape: its dense shape.
        density: the fraction of its entries that is kept, or None if it is not packed.
        uses: the fraction of its entries by which each token is multiplied: 1 for a linear layer, less for a
            stack of experts, and 0 for an embedding or a norm.
        is_sharded: whether tensor parallelism shards it.
    """

    shape: tuple[int, ...]
    density: float | None
    uses: float
    is_sharded: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def share(self, shards: int) -> float:
        """Return the fraction of the weight that each of `shards` tensor-parallel ranks holds."""
        return 1 / shards if self.is_sharded else 1


class Part(NamedTuple):
    """A transformer block, or all the layers before the blocks, or all the layers after them.

    Attributes:
        weights: its parameters.
        attention_width: the number of query heads times their size, or 0 without attention.
        is_attention_sharded: whether tensor parallelism shards the attention heads.
        forward_sums, backward_sums: the size of each tensor-parallel all-reduce in the pass, in numbers per
            token. An all-gather counts as half its size.
    """

    weights: tuple[Weight, ...]
    attention_width: int = 0
    is_attention_sharded: bool = False
    forward_sums: tuple[float, ...] = ()
    backward_sums: tuple[float, ...] = ()


class Transformer(NamedTuple):
    """A whole model.

    Attributes:
        front, blocks, tail: the layers before the blocks, the blocks, and the layers after them.
        tied: the head's weight, if it is tied to the embedding. Both `front` and `tail` then list it.
        width: the hidden size.
        outputs: the number of logits per token.
        heads: the number of tensor-parallel ranks must divide this. It is 0 if any number of ranks works, and
            1 if the model has no tensor-parallel plan.
        stack: the name of the module that lists the blocks, if it is known.
    """

    front: Part
    blocks: Sequence[Part]
    tail: Part
    tied: Weight | None
    width: int
    outputs: int
    heads: int
    stack: str = ""

    @property
    def weights(self) -> list[Weight]:
        """Each parameter, once."""
        weights = [weight for part in (self.front, *self.blocks, self.tail) for weight in part.weights]
        if self.tied is not None:
            weights.remove(self.tied)
        return weights

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def is_packed(self) -> bool:
        return any(weight.density is not None for weight in self.weights)

    def dense(self) -> "Transformer":
        """Return the same model with no weight packed."""

        def unpacked(part: Part) -> Part:
            return part._replace(weights=tuple(weight._replace(density=None) for weight in part.weights))

        return self._replace(
            front=unpacked(self.front),
            blocks=list(map(unpacked, self.blocks)),
            tail=unpacked(self.tail),
            tied=self.tied and self.tied._replace(density=None),
        )


def gpt(layers: int, width: int, vocabulary: int, context: int, sparsity: float) -> Transformer:
    """Return a GPT with a tied head and the same sparsity in every matrix. Biases and norms are omitted."""
    density = 1 - sparsity
    shapes = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
    matrices = tuple(Weight(shape, density, uses=1, is_sharded=True) for shape in shapes)
    block = Part(matrices, width, True, forward_sums=(width, width), backward_sums=(width, width))
    head = Weight((vocabulary, width), density, uses=1, is_sharded=True)
    positions = Weight((context, width), density, uses=0, is_sharded=False)
    front = Part((head._replace(uses=0), positions), forward_sums=(width,))
    tail = Part((head,), forward_sums=(vocabulary / 2,), backward_sums=(width,))
    return Transformer(front, [block] * layers, tail, head, width, vocabulary, heads=max(1, width // 128))
