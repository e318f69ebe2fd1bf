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
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import nn

from ..compat.torch_private import AutogradContext, never_compiled, no_torch_function
from ..errors import MaskError
from ..tensor import SparseTensor, raw
from ..tensor.packing import is_packed_as
from ..tensor.parameter import gradient_layout, observe_gradient
from ..tensor.pattern import Pattern
from ..tensor.subclass import pack
from .digests import Digest, other_mask_error
from .swapping import make_plain

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

    from .dtensors import ShardSpec

_MODULE_INFOS = "_packing_infos"
_PARAMETER_INFO = "_packing_info"
_DIGEST = "_mask_digest"

# The modules that have a parameter with bare values.
modules: WeakSet[nn.Module] = WeakSet()
# The modules on which our `fully_shard` has been called.
sharded_roots: WeakSet[nn.Module] = WeakSet()
# The optimizers that have stepped since a model was sharded. Their state follows any new mask.
optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()


class PackingInfo(NamedTuple):
    """Everything that is needed to rebuild a packed parameter from its values.

    Attributes:
        name, pattern, shape, stride: those of the packed parameter. Under tensor parallelism, they describe
            this rank's shard.
        length: the number of bare values, with any padding.
        spec: how the shards of tensor parallelism make up the whole tensor.
        digest: under tensor parallelism, a checksum of the masks of all shards.
        observer: a function that is called with each dense gradient, before the gradient is masked.
    """

    name: str | None
    pattern: Pattern
    shape: torch.Size
    stride: tuple[int, ...]
    length: int
    spec: "ShardSpec | None" = None
    digest: bytes | None = None
    observer: Callable[[torch.Tensor], None] | None = None

    @staticmethod
    def of(local: SparseTensor, spec: "ShardSpec | None" = None, multiple: int = 1) -> "PackingInfo":
        """Describe a packed tensor that covers its storage.

        With a `spec`, this is a collective, and the ranks agree on one length, a multiple of `multiple`.
        """
        pattern = raw.pattern(local)
        info = PackingInfo(raw.name(local), pattern, local.shape, local.stride(), pattern.slots)
        if spec is None:
            return info
        own = torch.tensor([pattern.slots, *pattern.digest_of_indices()], device="cpu")
        by_rank = torch.stack(spec.from_each_rank(own))
        length = -(-int(by_rank[:, 0].max()) // multiple) * multiple
        digest = hashlib.sha256(repr(by_rank.tolist()).encode()).digest()
        return info._replace(length=length, spec=spec, digest=digest)

    def bare(self, tensor: SparseTensor) -> torch.Tensor:
        """Return the bare values of a tensor that has this mask. They are copied only to pad them."""
        values, padding = raw.values(tensor), self.length - self.pattern.slots
        return (F.pad(values, (0, padding)) if padding else values).view(-1, *[1] * (len(self.shape) - 1))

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
    def forward(ctx: AutogradContext, values: torch.Tensor, info: PackingInfo) -> SparseTensor:
        ctx.info = info
        return info.tensor(values)

    @staticmethod
    @never_compiled
    @torch.autograd.function.once_differentiable
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        with no_torch_function():
            pattern, stride = ctx.info.pattern, ctx.info.stride
            # Under tensor parallelism, `dtensors._Local` has shown the gradient to the observer already.
            if ctx.info.observer is not None and ctx.info.spec is None:
                ctx.info.observer(grad.to_dense())
            if not (is_packed_as(grad, pattern, stride) and raw.is_mask_locked(grad)):
                grad = pack(grad if grad.layout == torch.strided else grad.to_dense(), pattern, stride)
            return ctx.info.bare(grad), None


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

    spec, local = dtensors.ShardSpec.of(parameter), dtensors.local_of(parameter)
    assert isinstance(local, SparseTensor)
    info = PackingInfo.of(local, spec, multiple)
    parameter.grad = None
    make_plain(parameter, spec.stacked(info.bare(local)))
    setattr(parameter, _PARAMETER_INFO, info)


def strip(module: nn.Module, name: str) -> None:
    """Replace the module's parameter by its bare values, if it is packed or tied to a stripped parameter."""
    parameter = _registered(module, name)
    if isinstance(parameter, SparseTensor):
        packed = pack(parameter, *gradient_layout(parameter))
        info = PackingInfo.of(packed)._replace(name=raw.name(parameter))
        parameter.grad = None
        make_plain(parameter, info.bare(packed))
        setattr(parameter, _PARAMETER_INFO, info)
    if hasattr(parameter, _PARAMETER_INFO) and name not in packing_infos_of(module):
        set_packing_info(module, name, getattr(parameter, _PARAMETER_INFO), parameter.device)


def set_packing_info(module: nn.Module, name: str, info: PackingInfo, device: torch.device) -> None:
    """Declare that the module's parameter holds the bare values which `info` describes."""
    if module not in modules:
        modules.add(module)
        module.register_load_state_dict_pre_hook(check_checkpoint)
        module.register_state_dict_post_hook(_wrap_digests)
    if name not in packing_infos_of(module):
        module.__class__ = _with_attribute(type(module), name)  # type: ignore[arg-type]
    vars(module).setdefault(_MODULE_INFOS, {})[name] = info
    module.register_buffer(name + _DIGEST, _digest(info).to(device))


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
    values, spec = _registered(module, name), packing_infos_of(module)[name].spec
    if spec is not None and getattr(values, "device_mesh", None) == spec.mesh:
        values = values.to_local()  # type: ignore[attr-defined]
    if type(values) not in (nn.Parameter, torch.Tensor):  # A shard, outside the forward pass.
        return values
    infos = packing_infos_of(module)
    if infos[name].pattern.device != values.device:  # FSDP has moved the values, so move the mask too.
        infos[name] = infos[name]._replace(pattern=infos[name].pattern.to(values.device))
    with no_torch_function():
        weight = _Rebuild.apply(values, infos[name])
    vars(weight)["_is_param"] = True  # Its gradient will be masked, so the shortcuts apply.
    if infos[name].observer is not None:
        observe_gradient(weight, infos[name].observer)  # Products then compute the gradient dense.
    return weight if spec is None else spec.tensor(weight)


def _digest(info: PackingInfo) -> torch.Tensor:
    return torch.tensor(
        list(info.digest or info.pattern.digest_of_indices()), dtype=torch.uint8, device="cpu"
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
        for name, info in packing_infos_of(owner).items():
            key = f"{path}.{name}".removeprefix(".")
            stored = state.get(key + _DIGEST)
            whole = info.shape if info.spec is None else info.spec.shape
            if key in state and state[key].shape == whole != _registered(owner, name).shape:
                raise MaskError(
                    f"the checkpoint holds {key!r} as a whole weight, and the model shards its packed "
                    "values. Load the checkpoint with sparsetensor.load"
                )
            if stored is not None and not torch.equal(stored.cpu(), _digest(info)):
                raise other_mask_error(key)


def specs_under_fsdp(module: nn.Module) -> dict[str, "ShardSpec | None"]:
    """Return the module's record of the parameters that our `fully_shard` has sharded, by name.

    Each value says how tensor parallelism had cut the parameter before, and is None if it had not.
    """
    return vars(module).setdefault("_specs_under_fsdp", {})  # type: ignore[no-any-return]
