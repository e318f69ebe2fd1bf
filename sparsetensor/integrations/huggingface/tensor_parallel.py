"""`parallelize`: applying a model's `tp_plan` with tensor-parallel styles that keep weights packed."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module
from transformers import PreTrainedModel

from ...base import text
from ...distributed.hook_state import gradient_pattern
from ...distributed.lockstep import keep_in_lockstep
from ...distributed.tensor_parallel import ColwiseParallel, RowwiseParallel, check_layer, replicate
from ...model import sharded
from ...model.agreement import check_same_patterns

# sparsetensor's style for each style name that a `tp_plan` can use.
_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise": RowwiseParallel,
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    "embedding_rowwise": partial(RowwiseParallel, input_layouts=Replicate()),
}
# A module with this style is replicated. Each rank runs it on different heads, so its gradients are summed.
SUMS_GRADIENTS = "replicated_with_grad_allreduce"


def parallelize(model: PreTrainedModel, mesh: DeviceMesh) -> PreTrainedModel:
    """Shard a model in place by its own `tp_plan`, and return it. Call it on every rank of the mesh.

    Packed weights stay packed. Every parameter becomes a DTensor, so make the optimizer afterwards. The model
    takes and returns plain tensors, which must be the same on all these ranks. At each call, all ranks copy
    the first rank's random number generator state, so that they sample the same tokens and the same dropout.

    Args:
        model: a packed or dense transformers model. All ranks receive the first rank's weights.
        mesh: a DeviceMesh of one dimension, such as `mesh["tp"]`.

    Raises:
        ValueError: the model has no plan, its plan has a style that is not supported, or its attention heads
            do not divide among the ranks. The model is then left unchanged.
        MaskError: on every rank, if the ranks' masks differ.

    Example:
        >>> mesh = init_device_mesh("cuda", (8,))  # doctest: +SKIP
        >>> model = parallelize(from_pretrained("packed-folder"), mesh)  # doctest: +SKIP
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"parallelize takes a transformers model, not a {type(model).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, such as init_device_mesh('cuda', (2,)), not {mesh!r}")
    styles = checked_styles(model, mesh)
    check_same_masks(model, mesh)
    apply_styles(model, "", styles, mesh, source=0)
    # PEFT calls the model's `forward`, which runs no hook of the model itself.
    keep_in_lockstep({model, model.base_model}, mesh)
    return model


def styles_of(model: PreTrainedModel) -> dict[str, str]:
    """Return the style name for each module in the plan. Raise ValueError if the plan is unsupported."""
    kind, plan = type(model).__name__, model.tp_plan or {}
    if not (model.base_model.tp_plan and plan):
        raise ValueError(
            f"{kind} has no tensor-parallel plan: give parallelize_module one, with the styles of "
            "sparsetensor.distributed"
        )
    modules = dict(model.named_modules())
    styles = {name: plan[key] for name in modules if (key := _with_wildcards(name)) in plan}
    unsupported = [
        f"{_with_wildcards(name)}: {plan[_with_wildcards(name)]}"
        for name in (*modules, *dict(model.named_parameters()))
        if _with_wildcards(name) in plan and not _is_supported(modules.get(name), plan[_with_wildcards(name)])
    ]
    if unsupported:
        raise ValueError(
            f"{kind}'s tensor-parallel plan has {text.some_names(list(dict.fromkeys(unsupported)))}, and "
            f"only Linear and Embedding layers can be sharded, as {', '.join(_STYLES)}"
        )
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in modules.items()}
    if names.get(head) in styles and isinstance(table, nn.Embedding):
        styles.setdefault(names[table], "embedding_rowwise")
    elif head is not None and names.get(table) in styles and head.weight is table.weight:
        styles[names[head]] = "colwise_gather_output"
    return styles


def _with_wildcards(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _is_supported(module: nn.Module | None, style: str) -> bool:
    if style == SUMS_GRADIENTS:
        return module is not None
    return style in _STYLES and isinstance(module, nn.Linear | nn.Embedding)


def heads_to_divide(model: PreTrainedModel, styles: Mapping[str, str]) -> int:
    """Return the number of heads that must divide evenly among the ranks, or 0 if there is no such limit."""
    config = model.config.get_text_config()
    if not any(style == "colwise" and re.search("attn|attention", name) for name, style in styles.items()):
        return 0
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads  # type: ignore[no-any-return]


def checked_styles(model: PreTrainedModel, mesh: DeviceMesh) -> dict[str, str]:
    """Return `styles_of(model)`, after checking that the styles can be applied on this mesh."""
    sharded.refuse_if_sharded(model, "parallelize it once, and before fully_shard")
    styles = styles_of(model)
    for name, style in styles.items():
        if style != SUMS_GRADIENTS:
            check_layer(model.get_submodule(name), mesh)
    if (heads := heads_to_divide(model, styles)) % mesh.size():
        sizes = [size for size in range(1, heads + 1) if heads % size == 0]
        raise ValueError(
            f"the model's {heads} key-value heads do not divide among {mesh.size()} ranks: use one of {sizes}"
        )
    return styles


def check_same_masks(model: nn.Module, mesh: DeviceMesh) -> None:
    """Raise MaskError on every rank of the mesh unless all have the same masks."""
    parameters = list(model.parameters())
    check_same_patterns(parameters, list(map(gradient_pattern, parameters)), mesh.get_group())


def apply_styles(
    root: nn.Module, prefix: str, styles: Mapping[str, str], mesh: DeviceMesh, source: int | None
) -> None:
    """Shard `root`, whose name in the model is `prefix`. Modules without a style are replicated."""
    for name, module in list(root.named_modules(prefix=prefix)):
        if styles.get(name) in _STYLES:
            parallelize_module(module, mesh, _STYLES[styles[name]](), src_data_rank=source)
        elif list(module.parameters(recurse=False)):
            replicate(module, mesh, source, sums_gradients=styles.get(name) == SUMS_GRADIENTS)
