"""Classifying a model's parameters (linear, convolution, experts, ...), and finding their input dimensions.

The pruning methods use this to choose the default weights to prune, and to view each weight as matrices.
"""

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..model import sharded
from ..model.weight import Weight

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Words in transformers' and timm's names for parameters that are added or used as scales, and are not matrix
# operands. A word must be a whole part of the name, between underscores.
_NOT_A_MATRIX = re.compile(
    r"(^|_)(bias(es)?|A_log|gain|gamma|scale|tokens?\d*|pos|positions?|positional|rpb|latents?|freqs|table"
    r"|level_embed|time_embeddings|ape|rel)(_|$)"
)
_PROJECTION = re.compile(r"proj|weight|kernel")


class Kind(enum.Enum):
    """The role of a parameter in its layer."""

    LINEAR = enum.auto()
    CONVOLUTION = enum.auto()
    # The matrices of a mixture's experts, stacked along dimension 0.
    EXPERTS = enum.auto()
    EMBEDDING = enum.auto()
    # Any other matrix, whose inputs are not watched: an RNN's, a transposed convolution's, or a user's own.
    OTHER_MATRIX = enum.auto()
    # A gain, a bias, an added table, or part of an adapter. It is pruned only if `include` names it.
    NO_MATRIX = enum.auto()


class WeightLayout(NamedTuple):
    """A parameter's kind, and the layer that it belongs to.

    Attributes:
        input_dim: the dimension of its input features.
        groups: how many matrices it holds, each with inputs of its own. They are experts, the groups of a
            convolution, or the queries, keys and values of `nn.MultiheadAttention`.
    """

    kind: Kind
    layer: nn.Module
    input_dim: int = 1
    groups: int = 1

    @property
    def has_inputs(self) -> bool:
        """Whether calibration can see what the parameter multiplies."""
        return self.kind in (Kind.LINEAR, Kind.CONVOLUTION, Kind.EXPERTS)

    def matrices(self, weight: torch.Tensor) -> torch.Tensor:
        """Return a tensor of the parameter's shape as (groups, outputs, inputs).

        A convolution's inputs are a patch, with its channels last.
        """
        moved = weight.movedim(self.input_dim, -1)
        if self.kind is Kind.EXPERTS:
            return moved
        return moved.flatten(1).unflatten(0, (self.groups, len(moved) // self.groups))

    def from_matrices(self, matrices: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Undo `matrices`, for a parameter of this shape."""
        moved = (*shape[: self.input_dim], *shape[self.input_dim + 1 :], shape[self.input_dim])
        return matrices.reshape(moved).movedim(-1, self.input_dim)


def layouts_of(model: nn.Module) -> dict[int, WeightLayout]:
    """Return the layout of each parameter of two or more dimensions, by the parameter's id.

    A tied parameter has the layout of a layer that multiplies by it, if there is one.
    """
    layouts: dict[int, WeightLayout] = {}
    weights = sharded.weights_by_id(model)
    for path, layer in model.named_modules():
        if isinstance(layer, parametrize.ParametrizationList):
            continue
        for name, parameter in _parameters_of(layer):
            if nn.parameter.is_lazy(parameter) or parameter.dim() < 2:
                continue
            if id(parameter) not in layouts or not layouts[id(parameter)].has_inputs:
                layouts[id(parameter)] = _layout(path, layer, name, weights[id(parameter)], weights)
    for parameter in _adapters(model):
        if id(parameter) in layouts:
            layouts[id(parameter)] = layouts[id(parameter)]._replace(kind=Kind.NO_MATRIX)
    return layouts


def is_computed(layout: WeightLayout) -> bool:
    """Return whether the layer computes its weight from other parameters, as under `weight_norm`."""
    layer = layout.layer
    return parametrize.is_parametrized(layer) or any(hasattr(layer, f"weight_{end}") for end in ("v", "orig"))


def _parameters_of(layer: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the layer's own parameters. A source such as `weight_orig` gets the computed weight's name."""
    own = dict(layer.named_parameters(recurse=False))
    for name, parameter in own.items():
        stem, _, end = name.rpartition("_")
        if end == "g" and f"{stem}_v" in own:
            yield "gain", parameter
        else:
            yield stem if end == "orig" or (end == "v" and f"{stem}_g" in own) else name, parameter
    for name, originals in getattr(layer, "parametrizations", {}).items():
        parameters = list(originals.parameters(recurse=False))
        for parameter in parameters:
            yield "gain" if len(parameters) > 1 and _is_vector(parameter) else name, parameter


def _layout(path: str, layer: nn.Module, name: str, weight: Weight, by_id: dict[int, Weight]) -> WeightLayout:
    parameter = weight.stand_in()  # A sharded parameter may not have the weight's shape.
    if name == "weight":
        if isinstance(layer, nn.Linear) and parameter.dim() == 2:
            return WeightLayout(Kind.LINEAR, layer)
        if isinstance(layer, CONVOLUTIONS):
            return WeightLayout(Kind.CONVOLUTION, layer, groups=layer.groups)
        if isinstance(layer, _TRANSPOSED_CONVOLUTIONS):
            return WeightLayout(Kind.OTHER_MATRIX, layer, input_dim=0)
        if any(base.__name__ == "Conv1D" for base in type(layer).__mro__):  # Hugging Face's linear layer.
            return WeightLayout(Kind.LINEAR, layer, input_dim=0)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            return WeightLayout(Kind.NO_MATRIX if _holds_sinusoids(weight) else Kind.EMBEDDING, layer)
    if isinstance(layer, nn.MultiheadAttention) and name.endswith("weight"):
        return WeightLayout(Kind.LINEAR, layer, groups=3 if name == "in_proj_weight" else 1)
    is_listed = isinstance(layer, nn.ParameterList | nn.ParameterDict | nn.RNNBase | nn.RNNCellBase)
    is_added = "bias" in name or (_NOT_A_MATRIX.search(name) and not _PROJECTION.search(name))
    is_norm = name == "weight" and type(layer).__name__.endswith("Norm")
    if is_added or is_norm or (_is_vector(parameter) and not is_listed):
        return WeightLayout(Kind.NO_MATRIX, layer)
    if parameter.dim() == 3 and "expert" in f"{path} {type(layer).__name__}".lower():
        input_dim = 1 if _has_inputs_first(layer, parameter, by_id) else 2
        return WeightLayout(Kind.EXPERTS, layer, input_dim, groups=len(parameter))
    return WeightLayout(Kind.OTHER_MATRIX, layer)


def _is_vector(parameter: torch.Tensor) -> bool:
    return sum(size != 1 for size in parameter.shape) < 2


def _has_inputs_first(experts: nn.Module, weight: torch.Tensor, by_id: dict[int, Weight]) -> bool:
    """Return whether fused experts are stored as (experts, inputs, outputs), which suits `torch.bmm`."""
    if isinstance(stated := getattr(experts, "is_transposed", None), bool):  # transformers' own flag
        return stated
    shapes = {name: by_id[id(parameter)].shape for name, parameter in experts.named_parameters(recurse=False)}
    if "down_proj" in shapes:
        return "gate_up_proj" in shapes and shapes["gate_up_proj"][2] == 2 * shapes["down_proj"][1]
    return weight.shape[2] not in (getattr(experts, name, None) for name in ("in_features", "input_size"))


@torch.no_grad()
def _holds_sinusoids(table: Weight) -> bool:
    """Return whether a table is a fixed one of sines and cosines, whose squares average 1/2 in each row."""
    like = table.stand_in()
    if table.is_packed or type(like) is not nn.Parameter or like.is_meta or min(like.shape) < 4:
        return False
    rows = table.gathered()[-3:].float()
    return bool(rows.abs().max() <= 1 and (rows.square().mean(1) - 0.5).abs().max() < 0.004)


def _adapters(model: nn.Module) -> Iterator[torch.Tensor]:
    """Yield the parameters of adapters: those that PEFT's layers list, prompts, and any with LoRA's names."""
    for layer in model.modules():
        for name in getattr(layer, "adapter_layer_names", ()):
            if isinstance(adapter := getattr(layer, name, None), nn.Module):
                yield from adapter.parameters()
    for name, parameter in model.named_parameters():
        if re.search(r"(^|\.)(lora_[A-Za-z]|prompt_encoder\.default)", name):
            yield parameter
