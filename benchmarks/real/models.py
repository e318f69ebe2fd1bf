"""The published models, their inputs, and the masks under which they are measured."""

import copy
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

import sparsetensor as st

from ..table import Row, ratio
from ..timing import DEVICE, Timing

LENGTH = 128
_AUTO_CLASSES = {
    "language": "AutoModelForCausalLM",
    "text": "AutoModelForSequenceClassification",
    "images": "AutoModelForImageClassification",
}


class Published(NamedTuple):
    """A model on the Hugging Face Hub, and whether it generates language or classifies text or images."""

    hub_name: str
    task: Literal["language", "text", "images"]

    def load(self, dtype: torch.dtype) -> nn.Module:
        import transformers

        auto_class = getattr(transformers, _AUTO_CLASSES[self.task])
        return auto_class.from_pretrained(self.hub_name, dtype=dtype).to(DEVICE)

    def batch(self, model: nn.Module, rows: int, *, labelled: bool) -> dict[str, Any]:
        """Return the model's arguments for `rows` random images, or sequences of LENGTH random tokens."""
        if self.task == "images":
            side = model.config.image_size
            batch = {"pixel_values": torch.randn(rows, 3, side, side, dtype=model.dtype, device=DEVICE)}
        else:
            batch = {"input_ids": torch.randint(model.config.vocab_size, (rows, LENGTH), device=DEVICE)}
        if self.task == "language":
            return batch | {"labels": batch["input_ids"], "use_cache": False}
        return batch | {"labels": torch.randint(2, (rows,), device=DEVICE)} if labelled else batch


SMOLLM2 = "SmolLM2-135M"
MODELS = {
    SMOLLM2: Published("HuggingFaceTB/SmolLM2-135M-Instruct", "language"),
    "SmolLM2-360M": Published("HuggingFaceTB/SmolLM2-360M-Instruct", "language"),
    "GPT-2": Published("openai-community/gpt2", "language"),
    "BERT-base": Published("google-bert/bert-base-uncased", "text"),
    "ViT-base": Published("google/vit-base-patch16-224", "images"),
}


class Pruning(NamedTuple):
    """Each matrix of the blocks loses this fraction of its weights: the smallest, or random ones."""

    sparsity: float
    at_random: bool = False
    # A language model's embedding is also its head.
    with_embedding: bool = False


# By the headings of their columns.
PRUNINGS = {
    "50%": Pruning(0.5),
    "80%": Pruning(0.8),
    "90%": Pruning(0.9),
    "90%, random mask": Pruning(0.9, at_random=True),
    "90%, embedding too": Pruning(0.9, with_embedding=True),
}


def blocks(model: nn.Module) -> nn.ModuleList:
    """Return a transformer's list of blocks."""
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def packed(dense: nn.Module, pruning: Pruning) -> nn.Module:
    """Return a pruned and packed copy of a model."""
    model = copy.deepcopy(dense)
    for part in [blocks(model), *([model.get_input_embeddings()] if pruning.with_embedding else [])]:
        mask = st.pruning.magnitude(part, pruning.sparsity, budget="uniform")
        if pruning.at_random:
            mask = {
                name: torch.rand(one.shape, device=DEVICE) >= pruning.sparsity for name, one in mask.items()
            }
        st.sparsify(part, mask)
    return model


def speed_ups(dense: Timing, timings: Mapping[str, Timing]) -> Row:
    """Return the cells for those timings that are named in PRUNINGS."""
    return {name: ratio(dense.over(timing)) for name, timing in timings.items() if name in PRUNINGS}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
