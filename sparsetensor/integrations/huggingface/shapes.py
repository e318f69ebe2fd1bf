"""Describing a transformers model for the planner, from its config and its packed files' headers."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from ...files import folders
from ...planning.shapes import Part, Transformer, Weight
from .loading import saved_class, without_weights
from .stage_split import block_names
from .tensor_parallel import SUMS_GRADIENTS, heads_to_divide, styles_of

# Takes a parameter's name and whether `prune` would select it. Returns its density, or None if it is dense.
_Densities = Callable[[str, bool], float | None]
_EXPERTS_PER_TOKEN_KEYS = ("num_experts_per_tok", "moe_topk", "top_k_experts", "moe_k")


def describe_for_planner(name_or_folder: str, sparsity: float) -> Transformer:
    """Describe a model without reading its weights.

    A packed folder supplies its real densities. For any other model, the matrices that `prune` would select
    are assumed to have `sparsity`.
    """
    if Path(name_or_folder).is_dir() and folders.is_packed(Path(name_or_folder)):
        with without_weights(name_or_folder) as (model, loader):
            return _describe(model, lambda name, _: loader.stored_density(name))
    config = AutoConfig.from_pretrained(name_or_folder, trust_remote_code=False)
    with torch.device("meta"):
        model = (
            saved_class(config)(config) if config.architectures else AutoModelForCausalLM.from_config(config)
        )
    return _describe(model, lambda _, is_pruned: 1 - sparsity if is_pruned else None)


def _describe(model: PreTrainedModel, densities: _Densities) -> Transformer:
    config = model.config.get_text_config()
    blocks = block_names(model)
    styles, heads = {}, 1
    with suppress(ValueError):  # Without a supported plan, the model gets no tensor parallelism.
        heads = heads_to_divide(model, styles := styles_of(model))
    experts_per_token = next(
        (count for key in _EXPERTS_PER_TOKEN_KEYS if (count := getattr(config, key, None))), None
    )
    first_names = {parameter: name for name, parameter in model.named_parameters()}

    def weight(module_name: str, module: nn.Module, parameter: nn.Parameter) -> Weight:
        uses = float(parameter.dim() > 1 and not isinstance(module, nn.Embedding))
        if experts_per_token and "experts" in module_name.split(".")[-1]:
            uses = experts_per_token / len(parameter) if parameter.dim() == 3 else 0
        is_router = bool(experts_per_token) and module_name.endswith(("gate", "router"))
        is_pruned = uses > 0 and not is_router and module_name.startswith(f"{stack}.")
        style = styles.get(module_name, SUMS_GRADIENTS)
        is_sharded = style != SUMS_GRADIENTS and (parameter.dim() > 1 or style.startswith("colwise"))
        return Weight(tuple(parameter.shape), densities(first_names[parameter], is_pruned), uses, is_sharded)

    def part(modules: Mapping[str, nn.Module], attention_width: int = 0) -> Part:
        weights = (weight(name, m, p) for name, m in modules.items() for p in m.parameters(recurse=False))
        sums = _collective_sizes((styles[name], module) for name, module in modules.items() if name in styles)
        return Part(tuple(weights), attention_width, heads > 1, *sums)

    stack = blocks[0].rpartition(".")[0]
    modules = list(model.named_modules())
    inside = [number for number, (name, _) in enumerate(modules) if name.startswith(f"{stack}.")]
    query_heads = getattr(config, "num_attention_heads", 0)
    attention_width = query_heads and query_heads * (
        getattr(config, "head_dim", None) or config.hidden_size // query_heads
    )
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    head_name = next((name for name, module in modules if module is head), "")
    return Transformer(
        front=part(dict(modules[: inside[0]])),
        blocks=[
            part(dict(model.get_submodule(name).named_modules(prefix=name)), attention_width)
            for name in blocks
        ],
        tail=part(dict(modules[inside[-1] + 1 :])),
        tied=weight(head_name, head, head.weight)
        if head is not None and head.weight is table.weight
        else None,
        width=config.hidden_size,
        outputs=0 if head is None else len(head.weight),
        heads=heads,
        stack=stack,
    )


def _collective_sizes(layers: Iterable[tuple[str, nn.Module]]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the elements per token of each collective that these styles run, in forward and in backward."""
    forward: list[float] = []
    backward: list[float] = []
    for style, layer in layers:
        if isinstance(layer, nn.Embedding):
            forward.append(layer.embedding_dim)
        elif isinstance(layer, nn.Linear) and style.startswith("colwise"):
            forward += [layer.out_features / 2] * (style != "colwise")
            backward.append(layer.in_features)
        elif isinstance(layer, nn.Linear) and style.startswith("rowwise"):
            forward.append(layer.out_features)
            backward += [layer.in_features / 2] * (style != "rowwise")
    return tuple(forward), tuple(backward)
