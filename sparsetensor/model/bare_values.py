"""A packed parameter as a plain one that holds only its values, which FSDP2 can shard like any other.

It keeps its name and its number of dimensions, as (values, 1, ...), so that weight-decay groups chosen by
either stay as they were. While it is whole, its module's attribute gives the SparseTensor.

Under tensor parallelism the values are those of this rank's shard, padded to one length on all ranks. They
are then a DTensor too, so that a gradient's norm counts every shard.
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

    from .dtensors import Spread

_LAYOUTS, _LAYOUT, _DIGEST = "_packed_layouts", "_packed_layout", "_mask_digest"


class Layout(NamedTuple):
    """Holds all that a packed parameter is, apart from its values.

    Under tensor parallelism it describes this rank's shard. `spread` then says how the shards make up the
    whole, and `digest` stands for all their masks.
    """

    name: str | None
    pattern: Pattern
    shape: torch.Size
    stride: tuple[int, ...]
    spread: "Spread | None" = None
    digest: bytes | None = None

    def tensor(self, values: torch.Tensor) -> SparseTensor:
        """Wrap the values without a copy, since FSDP frees their memory and refills it for backward."""
        own = values.data.view(-1)[: self.pattern.slots]
        pattern = self.pattern.to(values.device)
        tensor = raw.assemble(pattern, own, self.shape, self.stride, mask_locked=True, name=self.name)
        raw.background(
            tensor
        ).zero_()  # A write to the shards, such as an initialiser's, may have changed it.
        return tensor


class _Rebuild(torch.autograd.Function):
    """Wraps bare values as a SparseTensor, and turns its packed gradient back into a vector."""

    @staticmethod
    def forward(ctx: AutogradContext, values: torch.Tensor, layout: Layout) -> SparseTensor:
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


def layouts_of(module: nn.Module) -> dict[str, Layout]:
    """Return the layout, by name, of each of the module's own parameters that is bare values."""
    return vars(module).get(_LAYOUTS, {})


def is_digest(key: str) -> bool:
    """Return whether a state dict's key names the checksum of a mask, not a tensor of the model."""
    return key.endswith(_DIGEST)


def strip_shard(parameter: "DTensor", multiple: int) -> None:
    """Make a packed parameter under tensor parallelism bare values, for `strip` to find.

    Each rank gets a multiple of this many values. This is a collective.
    """
    from . import dtensors

    spread, local = dtensors.Spread.of(parameter), dtensors.local_of(parameter)
    assert isinstance(local, SparseTensor)
    pattern, values = raw.pattern(local), raw.values(local)
    facts = torch.tensor([pattern.slots, *pattern.digest_of_indices()], device="cpu")
    all_facts = torch.stack(list(dtensors.from_each_rank(spread, facts)))
    length = -(-int(all_facts[:, 0].max()) // multiple) * multiple
    bare = F.pad(values, (0, length - len(values))).view(-1, *[1] * (parameter.dim() - 1))
    parameter.grad = None
    make_plain(parameter, spread.stacked(bare))
    digest = hashlib.sha256(repr(all_facts.tolist()).encode()).digest()
    setattr(parameter, _LAYOUT, Layout(raw.name(local), pattern, local.shape, local.stride(), spread, digest))


def strip(module: nn.Module, name: str) -> None:
    """Make this parameter of the module bare values, if it is packed or is tied to one that was."""
    parameter = _registered(module, name)
    if isinstance(parameter, SparseTensor):
        pattern, stride = gradient_layout(parameter)
        layout = Layout(raw.name(parameter), pattern, parameter.shape, stride)
        values = raw.values(pack(parameter, pattern, stride))
        parameter.grad = None
        make_plain(parameter, values.view(-1, *[1] * (parameter.dim() - 1)))
        setattr(parameter, _LAYOUT, layout)
    if not hasattr(parameter, _LAYOUT) or name in layouts_of(module):
        return
    layout = getattr(parameter, _LAYOUT)
    if not layouts_of(module):
        module.register_load_state_dict_pre_hook(check_checkpoint)
        module.register_state_dict_post_hook(_guard_digests)
    vars(module).setdefault(_LAYOUTS, {})[name] = layout
    module.register_buffer(name + _DIGEST, _digest(layout).to(parameter.device))
    module.__class__ = _with_attribute(type(module), name)  # type: ignore[arg-type]


def _registered(module: nn.Module, name: str) -> torch.Tensor:
    """Return the parameter that the module has registered, whatever its attribute of that name gives."""
    return dict(nn.Module.named_parameters(module, recurse=False, remove_duplicate=False))[name]


@cache
def _with_attribute(cls: type[nn.Module], name: str) -> type[nn.Module]:
    """Return a subclass whose attribute of this name is a property that gives the SparseTensor."""
    # Dynamo cannot trace the making of a packed tensor over FSDP's buffer.
    read = torch.compiler.disable(lambda module: _read(module, name))
    return type(cls.__name__, (cls,), {name: property(read), "__module__": cls.__module__})


def _read(module: nn.Module, name: str) -> torch.Tensor:
    """Return the SparseTensor while FSDP has the values gathered, and otherwise the shard."""
    if name in vars(module):  # Tensor parallelism has put this rank's part there, for one call.
        return vars(module)[name]  # type: ignore[no-any-return]
    values, spread = _registered(module, name), layouts_of(module)[name].spread
    if spread is not None and getattr(values, "device_mesh", None) == spread.mesh:
        values = values.to_local()  # type: ignore[attr-defined]
    if type(values) not in (nn.Parameter, torch.Tensor):  # A shard, outside the forward pass.
        return values
    layouts = layouts_of(module)
    if layouts[name].pattern.device != values.device:  # FSDP has moved the values, and the mask follows once.
        layouts[name] = layouts[name]._replace(pattern=layouts[name].pattern.to(values.device))
    with no_torch_function():
        weight = _Rebuild.apply(values, layouts[name])
    vars(weight)["_is_param"] = True  # Its gradient will be masked, so the shortcuts apply.
    return weight if spread is None else spread.tensor(weight)


def _digest(layout: Layout) -> torch.Tensor:
    return torch.tensor(
        list(layout.digest or layout.pattern.digest_of_indices()), dtype=torch.uint8, device="cpu"
    )


def _guard_digests(module: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """Put a `Digest` in the state dict for each of the module's checksums."""
    for name in layouts_of(module):
        key = prefix + name
        state[key + _DIGEST] = Digest.entry(state[key + _DIGEST].clone(), key)


def check_checkpoint(module: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """Refuse whole weights, and values that were saved under another mask, which would load as nonsense.

    This is a hook for `load_state_dict`. It checks the module's descendants too, so that none is loaded.
    """
    for path, owner in module.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        for name, layout in layouts_of(owner).items():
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
