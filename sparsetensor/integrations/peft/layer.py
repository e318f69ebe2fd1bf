"""The LoRA layer whose adapters change only the kept entries of a packed weight.

The layer computes with `W + (BA) * mask`. Its autograd node is in `tensor/ops/low_rank.py`. Computing `BA` at
the kept positions is the same sampled product (SDDMM) as a weight's gradient, with the LoRA rank in place of
the number of tokens.

A pickled model names these classes by this module's path, so they must stay importable from here.
"""

import warnings
from typing import Any, NamedTuple, NoReturn, cast

import torch
from peft import LoraConfig
from peft.tuners.lora import Linear
from peft.tuners.lora.layer import LoraVariant
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...compat.torch_private import has_call_hooks
from ...errors import SparsityWarning
from ...masks.zeros import looks_pruned
from ...tensor import SparseTensor, raw
from ...tensor.ops.low_rank import Update, kept_update, low_rank_linear, with_update

_OTHER_MASKS = (
    "this adapter was trained under other masks than the model has: check that it is the right base model"
)
_linear = torch.compiler.disable(low_rank_linear)


class _Rounded(NamedTuple):
    """The original values that unmerging cannot recover because of rounding, and their mask's digest."""

    slots: torch.Tensor
    values: torch.Tensor
    digest: bytes


class SparseLoraLinear(Linear):
    """PEFT's LoRA layer, for a `Linear` or `Conv1D`. On a weight that is not pruned, it is plain LoRA."""

    def __init__(self, base_layer: Any, adapter_name: str, config: LoraConfig, **options: Any) -> None:
        weight, name = base_layer.weight, options.get("target_name", "the layer")
        if type(weight) not in (nn.Parameter, SparseTensor):
            raise ValueError(f"keep_sparse cannot adapt {name!r}, whose weight is a {type(weight).__name__}")
        if not isinstance(weight, SparseTensor) and not weight.is_meta and looks_pruned(weight):
            raise ValueError(
                f"{name!r} is pruned but not packed, so a sparse adapter has no mask to keep: call "
                "sparsetensor.sparsify(model) first"
            )
        config.fan_in_fan_out = is_conv1d = isinstance(base_layer, Conv1D)
        super().__init__(base_layer, adapter_name, config, is_target_conv_1d_layer=is_conv1d, **options)
        self.rounded: dict[str, _Rounded] = {}

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: Any, **options: Any) -> None:
        """Add an adapter. For a loaded adapter, check that the layer has the mask it was trained with."""
        if not getattr(config, "keep_sparse", False):
            raise ValueError("this model's adapters are sparse, so each must be: pass keep_sparse(config)")
        name, weight = options.get("target_name", ""), self.get_base_layer().weight
        stored = config.sparsetensor_masks.get(name)
        if isinstance(weight, SparseTensor):
            config.masks_met[name] = digest = raw.pattern(weight).digest[:8].hex()
            if stored not in (None, digest):
                warnings.warn(_OTHER_MASKS, SparsityWarning, stacklevel=2)
        elif stored is not None:
            raise ValueError(
                f"this adapter was trained on a pruned model, and {name!r} is dense here. Load the pruned "
                "base packed, and give it to PeftModel.from_pretrained: the base that the adapter names may "
                "be the model before pruning"
            )
        super().update_layer(adapter_name, r, lora_alpha, config, **options)

    def resolve_lora_variant(self, *, config: LoraConfig, **unused: object) -> LoraVariant | None:
        """Return the masked variant for a packed weight, and None, which is plain LoRA, for a dense one."""
        return _Masked() if isinstance(self.get_base_layer().weight, SparseTensor) else None

    def packed_weight(self) -> SparseTensor:
        weight = self.get_base_layer().weight
        if not isinstance(weight, SparseTensor) or weight.is_meta:
            raise RuntimeError(
                "a sparse adapter needs its layer's mask, and the weight has been made dense or offloaded. "
                "Call merge_and_unload() before that, or sparsetensor.sparsify(model) now"
            )
        return weight

    def update_of(self, adapter: str) -> Update:
        a, b = (cast(nn.Linear, factors[adapter]).weight for factors in (self.lora_A, self.lora_B))
        return Update(a, b, self.scaling[adapter])

    def get_delta_weight(self, adapter: str) -> torch.Tensor:
        """Return what merging the adapter would add to the weight. It is zero at pruned positions."""
        delta, weight = super().get_delta_weight(adapter), self.get_base_layer().weight
        # `add_weighted_adapter` adds an adapter of zeros, and fills it by an SVD of the others' deltas. The
        # result is masked in use, so the SVD must see the whole products, which have a low rank.
        *_, newest = self.lora_A
        a, b, _ = self.update_of(newest)
        is_being_combined = newest != adapter and not (a.any() or b.any())
        return delta * weight.mask() if isinstance(weight, SparseTensor) and not is_being_combined else delta

    def merge(self, *args: Any, **options: Any) -> None:
        """Add the adapters into the weight, under its mask."""
        self._mask_if_packed()
        super().merge(*args, **options)
        # PEFT writes through `.data`, which a backward pass would not notice.
        torch.autograd.graph.increment_version(list(self.get_base_layer().parameters()))

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Compute the layer, if possible as one product with exactly the weight that merging would give."""
        self._mask_if_packed()
        adapters = [name for name in self.active_adapters if name in self.lora_variant]
        if (
            args
            or kwargs
            or not adapters
            or self.disable_adapters
            or self.merged
            or not self._is_one_product(adapters)
        ):
            return super().forward(x, *args, **kwargs)
        bias = self.base_layer.bias
        for name in adapters:
            if self.lora_bias[name]:
                bias = (bias + self.lora_B[name].bias * self.scaling[name]).to(bias.dtype)
        updates = [self.update_of(name) for name in adapters]
        return _linear(
            x, self.packed_weight(), bias, updates, transposed=self.fan_in_fan_out, with_weight=True
        )

    def _mask_if_packed(self) -> None:
        """Mask the adapters of a weight that has been packed since they were added."""
        if not self.lora_variant and isinstance(self.get_base_layer().weight, SparseTensor):
            self.lora_variant.update({name: _Masked() for name in self.lora_A})

    def _is_one_product(self, adapters: list[str]) -> bool:
        """Return whether the base layer's call can be skipped, and the adapters get the same input as it."""
        base = self.base_layer
        is_stock = getattr(base.forward, "__func__", None) in (nn.Linear.forward, Conv1D.forward)
        return (
            is_stock
            and not has_call_hooks(base)
            and not any(self.lora_bias[name] and base.bias is None for name in adapters)
            and not any(_drops(self.lora_dropout[name]) for name in adapters)
        )


def _drops(dropout: nn.Module) -> bool:
    return dropout.training and not isinstance(dropout, nn.Identity)


class _Masked(LoraVariant):
    """The LoRA variant that masks an adapter's update. Each `module` is a `SparseLoraLinear`."""

    def supports_lora_conversion(self) -> bool:
        return False

    @staticmethod
    def init(module: Any, adapter_name: str, **unused: object) -> None:
        """The factors are those of plain LoRA."""

    @staticmethod
    def forward(
        module: Any, active_adapter: str, x: torch.Tensor, result: torch.Tensor, **unused: object
    ) -> torch.Tensor:
        """Add the adapter's own product to the base layer's, as under dropout or in a mixed batch."""
        weight, update = module.packed_weight(), module.update_of(active_adapter)
        x, bias = module.lora_dropout[active_adapter](x).to(weight.dtype), module.lora_B[active_adapter].bias
        bias = None if bias is None else (bias * update.scale).to(weight.dtype)
        return result + _linear(
            x, weight, bias, [update], transposed=module.fan_in_fan_out, with_weight=False
        )

    @staticmethod
    @torch.no_grad()
    def merge_safe(module: Any, active_adapter: str, orig_weight: torch.Tensor) -> torch.Tensor:
        """Return the merged weight, and save the old values that rounding would lose, for `unmerge`."""
        weight = module.packed_weight()
        change = kept_update(weight, module.update_of(active_adapter), transposed=module.fan_in_fan_out)
        old = raw.values(weight)
        merged = with_update(old, change.clone())
        slots = (with_update(merged, change.neg_()) != old).nonzero().flatten()
        module.rounded[active_adapter] = _Rounded(
            slots.to("cpu", raw.pattern(weight).code.dtype), old[slots].cpu(), raw.pattern(weight).digest
        )
        return raw.with_values(weight, merged)

    @staticmethod
    def merge_unsafe(module: Any, active_adapter: str, orig_weight: torch.Tensor) -> None:
        orig_weight.data.copy_(_Masked.merge_safe(module, active_adapter, orig_weight))

    @staticmethod
    @torch.no_grad()
    def unmerge(module: Any, active_adapter: str, orig_weight: torch.Tensor) -> torch.Tensor:
        """Return the weight from before the merge, bit for bit."""
        weight = module.packed_weight()
        change = kept_update(weight, module.update_of(active_adapter), transposed=module.fan_in_fan_out)
        values = with_update(raw.values(weight), change.neg_())
        rounded = module.rounded.pop(active_adapter)
        if rounded.digest == raw.pattern(weight).digest:
            values[rounded.slots.to(values.device)] = rounded.values.to(values)
        return raw.with_values(weight, values)


def refuse_layer(layer: nn.Module, *args: object, **options: object) -> NoReturn:
    """Raise an error. PEFT calls this function to build the adapter of any unsupported layer type."""
    raise ValueError(
        f"keep_sparse supports only Linear and Conv1D layers, and {options.get('target_name')!r} is a "
        f"{type(layer).__name__}: leave it out of target_modules, or train it whole through modules_to_save"
    )
