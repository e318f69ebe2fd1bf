"""The private PyTorch names with which one parameter under FSDP2 gets another size.

FSDP2 fixes the size of a parameter when it shards a module, and has no public way to shard a module again.
It keeps an `FSDPParam` object for each parameter, so the library replaces that object with a new one. The
module's other parameters, its hooks and its settings stay as they are.

`tests/distributed/test_mask_changes.py` fails if PyTorch changes one of these names.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard


def distributed_like(like: DTensor, local: torch.Tensor) -> DTensor:
    """Return a DTensor laid out as `like` is. `from_local` would move an offloaded part to the GPU."""
    spec: Any = like._spec
    spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    return DTensor(local, spec, requires_grad=False)


class FsdpSlot(NamedTuple):
    """The place of one parameter in a group of parameters that FSDP2 gathers together."""

    group: Any
    place: int

    @property
    def _param(self) -> Any:
        return self.group.fsdp_params[self.place]

    @property
    def parameter(self) -> DTensor:
        """The sharded parameter, which the optimizer holds."""
        return self._param.sharded_param  # type: ignore[no-any-return]

    @property
    def dim(self) -> int:
        """The dimension along which FSDP2 shards the parameter."""
        return self._param.fsdp_placement.dim  # type: ignore[no-any-return]

    @property
    def offloads(self) -> bool:
        """Whether the shards stay on the CPU."""
        return self._param.offload_to_cpu  # type: ignore[no-any-return]

    @property
    def is_accumulating(self) -> bool:
        """Whether FSDP2 holds a gradient for the parameter that it has not reduced yet."""
        gathered = getattr(self._param, "_unsharded_param", None)
        return (
            self._param.unsharded_accumulated_grad is not None
            or (gathered is not None and gathered.grad is not None)
            or self.group._partial_reduce_output is not None
        )

    def distributed(self, local: torch.Tensor) -> DTensor:
        """Return a tensor that is sharded like the parameter. `local` stays on its device."""
        return self._param.to_sharded_dtensor(local)  # type: ignore[no-any-return]

    def resize(self, unsharded: torch.Tensor, dim: int, refill: Callable[[], None]) -> None:
        """Make FSDP2 expect a parameter of another size, which remains the same Python object.

        Args:
            unsharded: a tensor on the meta device, with the new size and the dtype.
            dim: the dimension to shard.
            refill: gives the parameter its new contents. It may call `distributed`.
        """
        old = self._param
        old._post_load_hook_handle.remove()
        self.group.fsdp_params[self.place] = new = type(old)(
            nn.Parameter(unsharded, old.sharded_param.requires_grad),
            old._module_info,
            old.mesh_info,
            old.post_forward_mesh_info,
            old.device,
            lambda _: Shard(dim),
            old.mp_policy,
            self.group.offload_policy,
        )
        new._param_fqn, new.sharded_param = old._param_fqn, old.sharded_param
        new.to_sharded()  # This puts the parameter back into its modules.
        refill()
        new.reset_sharded_param()  # This pads the shard, and pins it under CPU offload.
        new.init_dtype_attrs(new.mp_policy)


def fsdp_slots(model: nn.Module) -> Iterator[FsdpSlot]:
    """Yield the slot of each parameter that FSDP2 manages. Whatever a forward pass left gathered is freed."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
            state: Any = module._get_fsdp_state()
            # Before torch 2.12, a module has at most one group.
            has_list = hasattr(state, "_fsdp_param_groups")
            for group in state._fsdp_param_groups if has_list else filter(None, [state._fsdp_param_group]):
                yield from (FsdpSlot(group, place) for place in range(len(group.fsdp_params)))


def is_managed(module: nn.Module) -> bool:
    """Return whether FSDP2 has sharded this module's own parameters, alone or as part of a parent."""
    return getattr(module, "_is_fsdp_managed_module", False)
