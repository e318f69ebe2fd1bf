"""`materialize`, which initializes a model that was built on the meta device, and may be sharded already."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..base import generators
from ..model import sharded
from ..model.initializing import Initializer, blank_tensors, default_initializer
from ..model.stacks import find_stacks
from ..model.swapping import check_model, converting

Model = TypeVar("Model", bound=nn.Module)


def materialize(
    model: Model, init: Initializer | None = None, *, device: torch.device | str | None = None
) -> Model:
    """Initialize the parameters and buffers that are on the meta device, in place, and return the model.

    Call it on every rank, after `fully_shard` and any tensor parallelism. One block at a time is initialized
    whole, and each rank keeps only its shards. The weights depend on the first rank's random number
    generator, and not on the number of ranks or on how the model is sharded.

    Args:
        model: a model that was built under `torch.device("meta")`.
        init: initializes one module's own tensors in place, like a function for `Module.apply`. The default
            is a transformers model's own initializer, or else each module's `reset_parameters`.
        device: the device for the tensors. The default is that of the shards' mesh, or else the CPU.

    Raises:
        ValueError: the initializer leaves a tensor untouched. The blocks before it have been initialized.

    Example:
        >>> with torch.device("meta"):
        ...     model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
        >>> st.distributed.materialize(model)[0].weight.device.type
        'cpu'
    """
    check_model(model)
    init, weights = init or default_initializer(model), sharded.weights_by_id(model)
    shards = [weight for weight in weights.values() if sharded.is_shard(weight.parameter)]
    device = torch.device(device or (shards[0].device if shards else "cpu"))
    seed = torch.randint(2**62, (), device="cpu").to(shards[0].device if shards else "cpu")
    meshes = [shard.parameter.device_mesh for shard in shards]  # type: ignore[attr-defined]
    for group in dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()):
        dist.broadcast(seed, group=group, group_src=0)
    blocks = {block for stack in find_stacks(model, inner=False) for block in stack}
    parts = list(_parts(model, blocks))
    # Each part that has parameters takes the next seed. A pipeline gives each of its layers the next seed,
    # so a model gets the same weights here as in a pipeline whose layers are the parts that have parameters.
    seeds, next_seed = {}, int(seed)
    for part in parts:
        seeds[part[-1]] = next_seed
        next_seed += any(list(module.parameters(recurse=False)) for module in part)
    names = {module: name for name, module in model.named_modules()}

    def initialize(together: Sequence[list[nn.Module]]) -> None:
        modules = [module for part in together for module in part]
        with blank_tensors([(names[module], module) for module in modules], device) as initialized:
            for part in together:
                with generators.seeded(seeds[part[-1]]):
                    for module in part:
                        init(module)
        for module in modules:
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, initialized.get(id(buffer), buffer))
        for identity in [identity for identity in initialized if identity in weights]:
            weights[identity].assign(initialized.pop(identity))

    with converting(model):
        # An outer module may initialize its children, so everything outside the blocks is done together.
        initialize([part for part in parts if part[-1] not in blocks])
        for part in parts:
            if part[-1] in blocks:
                initialize([part])
    return model


def _parts(module: nn.Module, blocks: set[nn.Module]) -> Iterator[list[nn.Module]]:
    """Split the modules into parts, and yield each part as a list, in the order of `Module.apply`.

    A block forms one part with its descendants, and so does any other subtree that contains no block. A
    module that contains blocks is a part by itself, after the parts of its children. In every part, the
    outermost module comes last.
    """
    if module in blocks or blocks.isdisjoint(module.modules()):
        inner: dict[nn.Module, None] = {}
        module.apply(inner.setdefault)
        yield list(inner)
        return
    for child in module.children():
        yield from _parts(child, blocks)
    yield [module]
