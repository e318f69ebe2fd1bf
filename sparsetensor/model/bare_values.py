"""FSDP2 support: replacing a packed parameter by a plain parameter that holds only its kept values.

FSDP2 can shard such "bare values" like any other parameter. The parameter keeps its name and its number of
dimensions, with the shape (values, 1, ...), so that weight-decay groups chosen by name or `ndim` stay the
same. A `PackingInfo` holds its mask and its real shape.

The parameter's module gets a subclass with a property of the parameter's name. While FSDP has the values
gathered, the property wraps them as a SparseTensor, through an autograd node that turns the packed gradient
back into a vector. The wrapper shares FSDP's buffer, so resharding frees it. The mask follows the values to
their device in the first forward pass.

Under tensor parallelism the values are those of this rank's shard, padded to the same length on all ranks.
They are then a DTensor too, so that the gradient norm counts every shard.
"""

import hashlib
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..compat.torch_private import AutogradContext, never_compiled, no_torch_function
from ..errors import MaskError
from ..tensor import SparseTensor, raw
from ..tensor.packing import is_packed_as
from ..tensor.parameter import gradient_layout
from ..tensor.pattern import Pattern
from ..tensor.subclass import pack
from .digests import Digest, other_mask_error
from .swapping import make_plain

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

    from .dtensors import ShardSpec

_MODULE_INFOS = "_packed_layouts"
_PARAMETER_INFO = "_packed_layout"
_DIGEST = "_mask_digest"


class PackingInfo(NamedTuple):
    """Everything that is needed to rebuild a packed parameter from its values.

    Under tensor parallelism it describes this rank's shard. `spread` then says how the shards make up the
    whole tensor, and `digest` is a checksum of the masks of all shards.
    """

    name: str | None
    pattern: Pattern
    shape: torch.Size
    stride: tuple[int, ...]
    spread: "ShardSpec | None" = None
    digest: bytes | None = None

    def tensor(self, values: torch.Tensor) -> SparseTensor:
        """Wrap the values without a copy, since FSDP frees their memory and refills it for backward."""
        own = values.data.view(-1)[: self.pattern.slots]
        pattern = self.pattern.to(values.device)
        tensor = raw.assemble(pattern, own, self.shape, self.stride, mask_locked=True, name=self.name)
        # A write to the shards, such as an initialiser's, may have changed the value of pruned entries.
        raw.background(tensor).zero_()
        return tensor


class _Rebuild(torch.autograd.Function):
    """Wraps bare values as a SparseTensor, and turns its packed gradient back into a vector."""

    @staticmethod
    def forward(ctx: AutogradContext, values: torch.Tensor, layout: PackingInfo) -> SparseTensor:
        ctx.layout, ctx.shape = layout, values.shape
        return layout.tensor(values)

    @staticmethod
    @never_compiled
    @torch.autograd.function.once_differentiable
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        with no_torch_function():
            pattern, stride = ctx.layout.pattern, ctx.layout.stride
            if not (is_packed_as(grad, pattern, stride) and raw.is_mask_locked(grad)):
                grad = pack(grad if grad.layout == torch.strided else grad.to_dense(), pattern, stride)
            assert isinstance(grad, SparseTensor)
            values, padding = raw.values(grad), ctx.shape[0] - pattern.slots
            return (F.pad(values, (0, padding)) if padding else values).view(ctx.shape), None


def packing_infos_of(module: nn.Module) -> dict[str, PackingInfo]:
    """Return the `PackingInfo` of each of the module's own parameters that holds bare values, by name."""
    return vars(module).get(_MODULE_INFOS, {})


def is_digest(key: str) -> bool:
    """Return whether a state dict's key names the checksum of a mask, not a tensor of the model."""
    return key.endswith(_DIGEST)


def strip_shard(parameter: "DTensor", multiple: int) -> None:
    """Replace a packed tensor-parallel parameter by its bare values. Call `strip` on its module afterwards.

    Each rank's values are padded to a multiple of `multiple`. Every rank must call this.
    """
    from . import dtensors

    spread, local = dtensors.ShardSpec.of(parameter), dtensors.local_of(parameter)
    assert isinstance(local, SparseTensor)
    pattern, values = raw.pattern(local), raw.values(local)
    facts = torch.tensor([pattern.slots, *pattern.digest_of_indices()], device="cpu")
    all_facts = torch.stack(list(dtensors.from_each_rank(spread, facts)))
    length = -(-int(all_facts[:, 0].max()) // multiple) * multiple
    bare = F.pad(values, (0, length - len(values))).view(-1, *[1] * (parameter.dim() - 1))
    parameter.grad = None
    make_plain(parameter, spread.stacked(bare))
    digest = hashlib.sha256(repr(all_facts.tolist()).encode()).digest()
    setattr(
        parameter,
        _PARAMETER_INFO,
        PackingInfo(raw.name(local), pattern, local.shape, local.stride(), spread, digest),
    )


def strip(module: nn.Module, name: str) -> None:
    """Replace the module's parameter by its bare values, if it is packed or tied to a stripped parameter."""
    parameter = _registered(module, name)
    if isinstance(parameter, SparseTensor):
        pattern, stride = gradient_layout(parameter)
        layout = PackingInfo(raw.name(parameter), pattern, parameter.shape, stride)
        values = raw.values(pack(parameter, pattern, stride))
        parameter.grad = None
        make_plain(parameter, values.view(-1, *[1] * (parameter.dim() - 1)))
        setattr(parameter, _PARAMETER_INFO, layout)
    if not hasattr(parameter, _PARAMETER_INFO) or name in packing_infos_of(module):
        return
    layout = getattr(parameter, _PARAMETER_INFO)
    if not packing_infos_of(module):
        module.register_load_state_dict_pre_hook(check_checkpoint)
        module.register_state_dict_post_hook(_wrap_digests)
    vars(module).setdefault(_MODULE_INFOS, {})[name] = layout
    module.register_buffer(name + _DIGEST, _digest(layout).to(parameter.device))
    module.__class__ = _with_attribute(type(module), name)  # type: ignore[arg-type]


def _registered(module: nn.Module, name: str) -> torch.Tensor:
    """Return the module's registered parameter, bypassing the property of the same name."""
    return dict(nn.Module.named_parameters(module, recurse=False, remove_duplicate=False))[name]


@cache
def _with_attribute(cls: type[nn.Module], name: str) -> type[nn.Module]:
    """Return a subclass whose attribute of this name is a property that gives the SparseTensor."""
    # Dynamo cannot trace the construction of a packed tensor over FSDP's buffer.
    read = torch.compiler.disable(lambda module: _read(module, name))
    return type(cls.__name__, (cls,), {name: property(read), "__module__": cls.__module__})


def _read(module: nn.Module, name: str) -> torch.Tensor:
    """Return the SparseTensor while FSDP has the values gathered, and otherwise the shard."""
    if name in vars(module):  # Tensor parallelism has put this rank's part there, for one call.
        return vars(module)[name]  # type: ignore[no-any-return]
    values, spread = _registered(module, name), packing_infos_of(module)[name].spread
    if spread is not None and getattr(values, "device_mesh", None) == spread.mesh:
        values = values.to_local()  # type: ignore[attr-defined]
    if type(values) not in (nn.Parameter, torch.Tensor):  # A shard, outside the forward pass.
        return values
    layouts = packing_infos_of(module)
    if layouts[name].pattern.device != values.device:  # FSDP has moved the values, so move the mask too.
        layouts[name] = layouts[name]._replace(pattern=layouts[name].pattern.to(values.device))
    with no_torch_function():
        weight = _Rebuild.apply(values, layouts[name])
    vars(weight)["_is_param"] = True  # Its gradient will be masked, so the shortcuts apply.
    return weight if spread is None else spread.tensor(weight)


def _digest(layout: PackingInfo) -> torch.Tensor:
    return torch.tensor(
        list(layout.digest or layout.pattern.digest_of_indices()), dtype=torch.uint8, device="cpu"
    )


def _wrap_digests(module: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """Put a `Digest` in the state dict for each of the module's checksums."""
    for name in packing_infos_of(module):
        key = prefix + name
        state[key + _DIGEST] = Digest.entry(state[key + _DIGEST].clone(), key)


def check_checkpoint(module: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """Refuse a checkpoint with full-shape weights, or with values saved under another mask.

    Either would load as nonsense. This `load_state_dict` pre-hook also checks the module's descendants, so
    that nothing is loaded if any check fails.
    """
    for path, owner in module.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        for name, layout in packing_infos_of(owner).items():
            key = f"{path}.{name}".removeprefix(".")
            stored = state.get(key + _DIGEST)
            whole = layout.shape if layout.spread is None else layout.spread.shape
            if key in state and state[key].shape == whole != _registered(owner, name).shape:
                raise MaskError(
                    f"the checkpoint holds {key!r} as a whole weight, and the model shards its packed "
                    "values. Load the checkpoint before fully_shard"
                )
            if stored is not None and not torch.equal(stored.cpu(), _digest(layout)):
                raise other_mask_error(key)
