"""Masks that `torch.nn.utils.prune` or `torch.ao.pruning` is applying to a model on every forward pass."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from ..compat.torch_private import pruned_names


class LiveMask(NamedTuple):
    """A mask that PyTorch's pruning multiplies into a parameter on every forward pass.

    Attributes:
        name: the name that the parameter will have once the pruning is removed.
        parameter: the unmasked parameter. Removing the pruning keeps its identity.
        mask: the mask as PyTorch holds it, not yet checked.
        remove: takes PyTorch's pruning off the module.
        obstacle: why this pruning cannot be taken over, if it cannot.
    """

    name: str
    parameter: torch.Tensor
    mask: object
    remove: Callable[[], object]
    obstacle: str | None = None


def live_masks(model: nn.Module) -> Iterator[LiveMask]:
    """Yield each live mask under every name that its module has. Only the first removes the pruning."""
    seen = set()
    for path, module in model.named_modules(remove_duplicate=False):
        for live in (*_masks_of_prune(module), *_masks_of_torch_ao(module)):
            remove = live.remove if id(module) not in seen else lambda: None
            yield live._replace(name=f"{path}.{live.name}".removeprefix("."), remove=remove)
        seen.add(id(module))


def _masks_of_prune(module: nn.Module) -> Iterator[LiveMask]:
    for name in pruned_names(module):
        # The product from the last forward pass holds the parameter. The next pass computes it again.
        setattr(module, name, getattr(module, name).detach())
        parameter, mask = getattr(module, f"{name}_orig"), getattr(module, f"{name}_mask")
        yield LiveMask(name, parameter, mask, partial(prune.remove, module, name))


def _masks_of_torch_ao(module: nn.Module) -> Iterator[LiveMask]:
    if not parametrize.is_parametrized(module):
        return
    for name, steps in module.get_submodule("parametrizations").named_children():
        if not isinstance(steps, parametrize.ParametrizationList):
            continue
        # The classes are recognised by name, since importing torch.ao is slow.
        kinds = [type(step).__name__ for step in steps]
        if not {"FakeSparsity", "FakeStructuredSparsity"} & set(kinds) or not steps.is_tensor:
            continue
        obstacle = None
        if len(steps) > 1:
            obstacle = (
                f"has several parametrizations ({', '.join(kinds)}): fold them in first, with "
                "torch.nn.utils.parametrize.remove_parametrizations"
            )
        elif kinds != ["FakeSparsity"]:
            obstacle = "is under structured pruning, which shrinks the layer: call the pruner's prune()"
        remove = partial(parametrize.remove_parametrizations, module, name, leave_parametrized=False)
        yield LiveMask(name, steps.original, getattr(steps[0], "mask", None), remove, obstacle)
