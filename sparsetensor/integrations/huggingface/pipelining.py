"""`pipeline`: splitting a transformers model into pipeline stages.

Given a folder, the model is first loaded with placeholder parameters, and each rank then reads only the
tensors of its own modules. Given a config, the model is built on the meta device, and each rank then
initializes its own modules. `stage_split.py` finds where the model can be cut, and `stages.py` runs a stage.
"""

import copy
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ...model import sharded
from ...model.initializing import blank_tensors, default_initializer
from ...pipeline import Pipeline, partition
from ...pipeline.meshes import check_mesh
from ...pipeline.p2p import exits
from . import conversions
from .loading import without_weights
from .stage_split import CannotCut, StageSplit, find_stage_split
from .stages import ModelInfo, PretrainedPipeline
from .weight_loader import WeightLoader

_PIPELINE_OPTIONS = inspect.signature(Pipeline).parameters.keys() - {"layers", "loss_fn", "ties"}


def pipeline(
    model_or_folder: PreTrainedModel | PreTrainedConfig | str | os.PathLike[str], **options: Any
) -> Pipeline:
    """Cut a model between its blocks, and return this rank's stage. Call it on every rank.

    `step(inputs, labels)` takes the token ids, or a dict of the model's arguments, and returns the model's
    own loss. `predict` returns the logits. `save_pretrained(pipe, folder)` writes the whole model.

    Args:
        model_or_folder: a transformers model, a name or folder that `from_pretrained` reads, or the config of
            a causal language model. With a name or folder, each rank reads only its own stage's tensors, and
            the pipeline starts in eval mode. With a config, or a model on the meta device, each rank
            initializes only its own stage.
        **options: options of `Pipeline`, such as `stages`, `microbatches` and `device`. `split` and `costs`
            count blocks. If `mesh` has a dimension "tp", the model's `tp_plan` shards each stage over it. A
            name or folder also accepts the options of `from_pretrained`, such as `dtype` and `model_class`. A
            config accepts those of `from_config`.

    Raises:
        ValueError: the model cannot be split into stages correctly. The message says what would have to cross
            a cut.

    Example:
        >>> pipe = pipeline("packed-folder", stages=2, microbatches=8).train()  # doctest: +SKIP
        >>> loss = pipe.step(input_ids, labels)  # doctest: +SKIP
    """
    # Loading may fail on one machine, such as for a missing folder, before a channel exists to report it.
    exits.register_exit_handler()
    loading = {name: options.pop(name) for name in list(options) if name not in _PIPELINE_OPTIONS}
    get_module: Callable[[str], nn.Module]
    with ExitStack() as stack:
        if isinstance(model_or_folder, str | os.PathLike):
            if loading.get("device_map") is not None:
                raise ValueError("a stage runs on one device: pass device='cuda', not device_map")
            model, loader = stack.enter_context(without_weights(model_or_folder, **loading))
            skeleton, get_module = model, _FromFiles(model, loader).module
        else:
            model = _checked_model(model_or_folder, loading)
            if all(parameter.is_meta for parameter in model.parameters()):
                _initialize_modules_without_weights(model)
                skeleton, get_module = model, partial(_initialized_copy, model, options.get("device"))
            else:
                skeleton, get_module = _skeleton_of(model), model.get_submodule
        parts = find_stage_split(model, skeleton)
        get_module = _with_shards(
            model, get_module, options.get("mesh"), source=None if skeleton is model else 0
        )
        factories = {name: partial(get_module, name) for name in (*parts.front, *parts.blocks, *parts.tail)}
        stored = conversions.to_store(model, model.state_dict(keep_vars=True))
        inside = tuple(f"{name}." for name in factories)
        shared = {name: tensor for name, tensor in stored.items() if not name.startswith(inside)}
        options |= _partition_options(model, parts, options.pop("split", None), options.pop("costs", None))
        model_info = ModelInfo(skeleton, parts, list(stored), shared)
        del stored  # Drop these references, so that sharding can free the unsharded weights.
        return PretrainedPipeline(model, model_info, factories, ties=_ties(model), **options)


def _checked_model(model: object, loading: dict[str, Any]) -> PreTrainedModel:
    if isinstance(model, PreTrainedConfig):
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(copy.deepcopy(model), **loading)  # type: ignore[no-any-return,no-untyped-call]
    if not isinstance(model, PreTrainedModel):
        advice = ". For adapters, pass its get_base_model()" if hasattr(model, "get_base_model") else ""
        raise TypeError(
            f"pipeline takes a transformers model, its folder or its config, "
            f"not a {type(model).__name__}{advice}"
        )
    if loading:
        raise TypeError(f"{min(loading)} is not an option of a Pipeline, and the model is loaded already")
    sharded.refuse_if_sharded(model, "give pipeline the mesh, and it shards each stage itself")
    return model


def _skeleton_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy of the model on the meta device, with the configs and conversions needed to save it."""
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
    """Builds real modules for a model that was loaded without weights, by reading their tensors."""

    def __init__(self, skeleton: PreTrainedModel, loader: WeightLoader) -> None:
        self._skeleton, self._loader, self._names = skeleton, loader, _names_by_parameter(skeleton)
        self._tied: dict[int, torch.Tensor] = {}

    def module(self, name: str) -> nn.Module:
        original = self._skeleton.get_submodule(name)
        wanted = {key: p for p in original.parameters() if id(p) not in self._tied for key in self._names[p]}
        memo: dict[int, torch.Tensor] = {}
        for key, parameter in self._loader.read_postponed(wanted).items():
            memo[id(wanted[key])] = parameter.requires_grad_(wanted[key].requires_grad)
            if len(self._names[wanted[key]]) > 1:
                self._tied[id(wanted[key])] = parameter
        return _copy_with(original, memo | self._tied)


def _initialized_copy(skeleton: PreTrainedModel, device: torch.device | str | None, name: str) -> nn.Module:
    """Return a real copy of one module of a model on the meta device, as the model would initialize it."""
    original = skeleton.get_submodule(name)
    with blank_tensors(original.named_modules(prefix=name), torch.device(device or "cpu")) as tensors:
        original.apply(default_initializer(skeleton))
    for parameter in original.parameters():
        tensors[id(parameter)] = nn.Parameter(tensors[id(parameter)], parameter.requires_grad)
    return _copy_with(original, tensors)


def _initialize_modules_without_weights(skeleton: PreTrainedModel) -> None:
    """Compute the buffers of modules such as the rotary embedding, which every stage runs for itself."""
    init = default_initializer(skeleton)
    for module in skeleton.modules():
        if not list(module.parameters()) and any(buffer.is_meta for buffer in module.buffers(recurse=False)):
            with blank_tensors([(type(module).__name__, module)], torch.device("cpu")) as tensors:
                init(module)
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, tensors.get(id(buffer), buffer))


def _copy_with(module: nn.Module, tensors: dict[int, torch.Tensor]) -> nn.Module:
    """Return a copy of the module that shares its configs, and has these tensors in place of those ids'."""
    # `deepcopy` substitutes the objects in its memo, and does not copy them.
    configs = {id(inner.config): inner.config for inner in module.modules() if hasattr(inner, "config")}
    return copy.deepcopy(module, configs | tensors)


def _with_shards(
    model: PreTrainedModel, get_module: Callable[[str], nn.Module], mesh: Any, source: int | None
) -> Callable[[str], nn.Module]:
    """Wrap `get_module` so that it also shards each module, if the mesh has a "tp" dimension."""
    if mesh is None:
        return get_module
    check_mesh(mesh)
    if "tp" not in mesh.mesh_dim_names or mesh["tp"].size() == 1:
        return get_module
    from .tensor_parallel import apply_styles, checked_styles

    styles = checked_styles(model, mesh["tp"])

    def get_sharded(name: str) -> nn.Module:
        apply_styles(module := get_module(name), name, styles, mesh["tp"], source)
        return module

    return get_sharded


def _partition_options(
    model: PreTrainedModel,
    parts: StageSplit,
    split: Sequence[int | str] | None,
    costs: Sequence[float] | None,
) -> dict[str, object]:
    """Convert `split` and `costs`, which count only blocks, to `Pipeline` options that count all modules."""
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
    # A module with zero cost stays on the same stage as its neighbouring block.
    return {"costs": [*[0] * len(parts.front), *costs, *[0] * len(parts.tail)]}
