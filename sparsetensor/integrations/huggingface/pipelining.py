"""`pipeline`: making a Pipeline of a model, or of a folder from which each rank reads only its own part."""

import copy
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...model import sharded
from ...pipeline import Pipeline, partition
from ...pipeline.meshes import check_mesh
from ...pipeline.p2p import exits
from . import conversions
from .loading import without_weights
from .stage_split import CannotCut, StageSplit, find_stage_split
from .stages import Blueprint, PretrainedPipeline
from .weight_loader import Reader

_PIPELINE_OPTIONS = inspect.signature(Pipeline).parameters.keys() - {"layers", "loss_fn", "ties"}


def pipeline(model_or_folder: PreTrainedModel | str | os.PathLike[str], **options: Any) -> Pipeline:
    """Cut a model between its blocks, and return this rank's stage. Call it on every rank.

    `step(inputs, labels)` takes the token ids, or a dict of the model's arguments, and gives the model's own
    loss. `predict` gives its logits. `save_pretrained(pipe, folder)` writes the whole model.

    Args:
        model_or_folder: a model of transformers, or a name or folder that `from_pretrained` reads. A rank
            then reads only its own stage's tensors, and the pipeline starts in eval mode.
        **options: those of `Pipeline`, such as `stages`, `microbatches` and `device`. `split` and `costs`
            count blocks. If `mesh` has a dimension "tp", the model's own plan shards each stage over it. For
            a name or folder, also those of `from_pretrained`, such as `dtype` and `model_class`.

    Raises:
        ValueError: the model cannot be cut rightly. The message says what would have to cross a cut.

    Example:
        >>> pipe = pipeline("packed-folder", stages=2, microbatches=8).train()  # doctest: +SKIP
        >>> loss = pipe.step(input_ids, labels)  # doctest: +SKIP
    """
    exits.register_exit_handler()  # A folder may be missing on one machine, before any channel can say so.
    loading = {name: options.pop(name) for name in list(options) if name not in _PIPELINE_OPTIONS}
    take: Callable[[str], nn.Module]
    with ExitStack() as stack:
        if isinstance(model_or_folder, str | os.PathLike):
            if loading.get("device_map") is not None:
                raise ValueError("a stage lies on one device: pass device='cuda', not device_map")
            model, reader = stack.enter_context(without_weights(model_or_folder, **loading))
            skeleton, take = model, _FromFiles(model, reader).module
        else:
            model = _checked_model(model_or_folder, loading)
            skeleton, take = _skeleton_of(model), model.get_submodule
        parts = find_stage_split(model, skeleton)
        take = _with_shards(model, take, options.get("mesh"), source=None if skeleton is model else 0)
        factories = {name: partial(take, name) for name in (*parts.front, *parts.blocks, *parts.tail)}
        stored = conversions.to_store(model, model.state_dict(keep_vars=True))
        inside = tuple(f"{name}." for name in factories)
        shared = {name: tensor for name, tensor in stored.items() if not name.startswith(inside)}
        options |= _cuts(model, parts, options.pop("split", None), options.pop("costs", None))
        blueprint = Blueprint(skeleton, parts, list(stored), shared)
        del stored  # Sharding is to free the whole weights.
        return PretrainedPipeline(model, blueprint, factories, ties=_ties(model), **options)


def _checked_model(model: object, loading: dict[str, Any]) -> PreTrainedModel:
    if not isinstance(model, PreTrainedModel):
        advice = ". For adapters, pass its get_base_model()" if hasattr(model, "get_base_model") else ""
        raise TypeError(
            f"pipeline takes a model of transformers or its folder, not a {type(model).__name__}{advice}"
        )
    if loading:
        raise TypeError(f"{min(loading)} is no option of a Pipeline, and the model is loaded already")
    sharded.refuse_if_sharded(model, "give pipeline the mesh, and it shards each stage itself")
    return model


def _skeleton_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return a twin of the model on the meta device, with all that its folder would say."""
    with torch.device("meta"):
        skeleton = type(model)(model.config).to(model.dtype)
    if model.can_generate():
        skeleton.generation_config = model.generation_config
    skeleton._weight_conversions = conversions.transforms_of(model)
    return skeleton  # type: ignore[no-any-return]


def _names_by_parameter(model: nn.Module) -> dict[torch.Tensor, list[str]]:
    names: dict[torch.Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def _ties(model: nn.Module) -> list[list[str]]:
    return [names for names in _names_by_parameter(model).values() if len(names) > 1]


class _FromFiles:
    """Makes real modules of those of a model that was loaded without its weights."""

    def __init__(self, skeleton: PreTrainedModel, reader: Reader) -> None:
        self._skeleton, self._reader, self._names = skeleton, reader, _names_by_parameter(skeleton)
        self._tied: dict[int, torch.Tensor] = {}

    def module(self, name: str) -> nn.Module:
        original = self._skeleton.get_submodule(name)
        wanted = {key: p for p in original.parameters() if id(p) not in self._tied for key in self._names[p]}
        # `deepcopy` takes from this whatever it has an entry for.
        given: dict[int, Any] = {id(m.config): m.config for m in original.modules() if hasattr(m, "config")}
        for key, parameter in self._reader.read_postponed(wanted).items():
            given[id(wanted[key])] = parameter.requires_grad_(wanted[key].requires_grad)
            if len(self._names[wanted[key]]) > 1:
                self._tied[id(wanted[key])] = parameter
        return copy.deepcopy(original, given | self._tied)


def _with_shards(
    model: PreTrainedModel, take: Callable[[str], nn.Module], mesh: Any, source: int | None
) -> Callable[[str], nn.Module]:
    """Return a function like `take` that also shards each module, if the mesh asks for tensor parallelism."""
    if mesh is None:
        return take
    check_mesh(mesh)
    if "tp" not in mesh.mesh_dim_names or mesh["tp"].size() == 1:
        return take
    from .tensor_parallel import apply_styles, checked_styles

    styles = checked_styles(model, mesh["tp"])

    def take_sharded(name: str) -> nn.Module:
        apply_styles(module := take(name), name, styles, mesh["tp"], source)
        return module

    return take_sharded


def _cuts(
    model: PreTrainedModel,
    parts: StageSplit,
    split: Sequence[int | str] | None,
    costs: Sequence[float] | None,
) -> dict[str, object]:
    """Return `Pipeline`'s split or costs for all modules, from those for the blocks."""
    blocks = parts.blocks
    if split is not None:
        starts = [
            blocks[start] if type(start) is int and 0 < start < len(blocks) else start for start in split
        ]
        if not all(start in blocks[1:] for start in starts):
            raise CannotCut(
                model, f"split must name blocks, or number them from 1 to {len(blocks) - 1}, not {split!r}"
            )
        return {"split": starts, "costs": costs}
    if costs is None:
        groups = [[name] for name in blocks]
        groups[0] += parts.front
        groups[-1] += parts.tail
        costs = [
            sum(partition.cost_of(model.get_submodule(n), on_cpu=False) for n in names) for names in groups
        ]
    if len(costs) != len(blocks) or not all(cost > 0 for cost in costs):
        raise ValueError(f"costs must be {len(blocks)} positive numbers, one for each block")
    # What costs nothing stays with its neighbour.
    return {"costs": [*[0] * len(parts.front), *costs, *[0] * len(parts.tail)]}
